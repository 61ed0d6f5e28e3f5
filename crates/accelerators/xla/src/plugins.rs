//! Finds the plugin that the `xla` accelerator is to load.

use std::path::PathBuf;

use fulmen_core::Error;

use crate::{PLUGIN_VARIABLE, nvidia};

pub(crate) fn refuse(reason: String) -> Error {
    Error::Config(format!("accelerator = `xla` {reason}"))
}

/// The one that `FULMEN_PJRT_PLUGIN` names, or else the CUDA plugin of Python's packages.
pub(crate) fn plugin_path() -> Result<PathBuf, Error> {
    let Some(path) = std::env::var_os(PLUGIN_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
    else {
        return nvidia::installed_plugin().ok_or_else(|| {
            refuse(format!(
                "needs a PJRT plugin; for NVIDIA's GPUs run `pip install \"jax[cuda13]\"`, or set {PLUGIN_VARIABLE} \
                 to the path of one"
            ))
        });
    };
    let Some(file) = path.canonicalize().ok().filter(|file| file.is_file()) else {
        return Err(refuse(format!(
            "finds no file at {PLUGIN_VARIABLE}={}; give a plugin's path",
            path.display()
        )));
    };
    // On a host with no TPU, libtpu queries a cloud's metadata server.
    if file.file_name().is_some_and(|name| name.to_string_lossy().contains("libtpu")) {
        return Err(refuse(format!(
            "does not load {}; choose `tpu`, which checks for a TPU first",
            path.display()
        )));
    }
    Ok(path)
}
