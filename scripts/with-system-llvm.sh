#!/usr/bin/env bash
# Runs a cargo command that builds the `cuda` feature, with no download.
#
#   scripts/with-system-llvm.sh cargo build --features cuda ...
#
# burn's CUDA backend fetches its own LLVM in a build script. Fulmen compiles kernels through NVRTC, so that LLVM is
# linked and never used, and Debian's (llvm-22-dev, libpolly-22-dev, libzstd-dev) can stand in for it. Without
# Debian's, the command runs as it is and downloads.
set -euo pipefail

if llvm_config=$(command -v llvm-config-22); then
  stand_in=${XDG_CACHE_HOME:-$HOME/.cache}/fulmen/llvm
  bundle=$stand_in/tracel/tracel-llvm-23.1.0-4
  mkdir -p "$bundle/bin" "$stand_in/lib"
  ln -sf "$llvm_config" "$bundle/bin/llvm-config"
  # A newer marker would build burn again.
  [[ -e $bundle/.tracel-llvm-installed ]] || touch "$bundle/.tracel-llvm-installed"
  # The build script turns Debian's libz3.so into `-llibz3`.
  ln -sf "$(cc -print-file-name=libz3.so)" "$stand_in/lib/liblibz3.so"
  export XDG_DATA_HOME=$stand_in LIBRARY_PATH=$stand_in/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
fi
exec "$@"
