#!/bin/sh
# rustdoc with its unstable JSON output unlocked. Setting the variable for cargo would rebuild every dependency.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
