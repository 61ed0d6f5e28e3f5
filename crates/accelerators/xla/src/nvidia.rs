//! What XLA's CUDA plugin needs. It is checked first, because the plugin ends the process over a missing library.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use fulmen_core::Error;
use fulmen_cuda::internal::{Driver, Version, load_library, python_paths};

use crate::hlo::Target;
use crate::pjrt::{Setting, Settings};
use crate::plugins::refuse;

/// `off` gives the plain lowering.
const ATTENTION_VARIABLE: &str = "FULMEN_CUDNN_ATTENTION";

/// The versions of CUDA that JAX has a plugin for, the newest first.
const MAJOR_VERSIONS: [u32; 2] = [13, 12];

/// The settings that only NVIDIA's GPUs have.
#[derive(Clone, Copy)]
pub(crate) struct Gpus {
    pub(crate) memory_fraction: f32,
    pub(crate) preallocates: bool,
    pub(crate) allows_tf32: bool,
}

impl Default for Gpus {
    fn default() -> Self {
        Self { memory_fraction: 0.9, preallocates: false, allows_tf32: false }
    }
}

/// The GPU of a process's first client, unless that has all, and its settings. XLA gives each later client the same
/// GPUs, whichever it asks for, so a process makes only one.
#[derive(Default)]
pub(crate) struct FirstClient(OnceLock<(Option<usize>, Settings)>);

impl FirstClient {
    pub(crate) fn of_process() -> &'static Self {
        static FIRST: FirstClient = FirstClient(OnceLock::new());
        &FIRST
    }

    /// The settings of the client that serves the GPU at `index`, or all, and the index of its first GPU.
    pub(crate) fn serving(&self, index: Option<usize>, gpus: Gpus) -> Result<(Settings, usize), Error> {
        let wanted = gpus.client_settings(index)?;
        let (opened, settings) = self.0.get_or_init(|| (index, wanted));
        if let Some(only) = opened.filter(|_| *opened != index) {
            return Err(refuse(format!(
                "has opened GPU {only} alone in this process, and XLA cannot open another later; \
                 give each run the same `devices`, or begin with a run on several"
            )));
        }
        if *settings != gpus.client_settings(*opened)? {
            tracing::warn!(
                "`memory_fraction` and `preallocate` stay as this process's first run on `xla` set them"
            );
        }
        Ok((settings.clone(), opened.unwrap_or(0)))
    }
}

impl Gpus {
    /// For a client of the GPU at `index`, or of all.
    fn client_settings(self, index: Option<usize>) -> Result<Settings, Error> {
        let fraction = self.memory_fraction;
        if !(fraction > 0.0 && fraction <= 1.0) {
            return Err(Error::Config(format!(
                "memory_fraction = {fraction} is out of range; give more than 0, up to 1"
            )));
        }
        let mut settings = vec![
            ("memory_fraction", Setting::Float(fraction)),
            ("preallocate", Setting::Flag(self.preallocates)),
        ];
        settings.extend(index.map(|index| ("visible_devices", Setting::Integers(vec![index as i64]))));
        Ok(settings)
    }

    /// For GPUs of this major compute capability.
    pub(crate) fn target(self, generation: u32) -> Result<Target, Error> {
        let is_off = match std::env::var_os(ATTENTION_VARIABLE).unwrap_or_default() {
            value if value.is_empty() || value == "on" => false,
            value if value == "off" => true,
            value => {
                return Err(Error::Config(format!(
                    "{ATTENTION_VARIABLE}={} is unknown; give `on` or `off`",
                    value.display()
                )));
            }
        };
        let largest_cudnn_head = match generation {
            _ if is_off || generation < 8 => 0,
            9 => 256,
            _ => 128,
        };
        Ok(Target::Nvidia { allows_tf32: self.allows_tf32, largest_cudnn_head })
    }
}

/// Of two plugins, the newest that the driver runs.
pub(crate) fn installed_plugin() -> Option<PathBuf> {
    let file = |major| format!("jax_plugins/xla_cuda{major}/xla_cuda_plugin.so");
    let find =
        |major| Some((major, python_paths().iter().map(|it| it.join(file(major))).find(|it| it.is_file())?));
    let installed = Vec::from_iter(MAJOR_VERSIONS.into_iter().filter_map(find));
    let runs = |(major, _): &&(u32, _)| Driver::here().is_ok_and(|driver| driver.version.major >= *major);
    installed.iter().find(runs).or(installed.first()).map(|(_, path)| path.clone())
}

/// Checks the driver, and loads the libraries of the `plugin`, which was built for this version of CUDA.
pub(crate) fn prepare(plugin: &Path, cuda: Version) -> Result<&'static Driver, Error> {
    let driver = Driver::here()
        .map_err(|cause| refuse(format!("has the CUDA plugin {}, but {cause}", plugin.display())))?;
    let (major, supported) = (cuda.major, driver.version);
    if supported.major < major {
        return Err(refuse(format!(
            "has a plugin for CUDA {cuda}, and the GPU's driver supports only CUDA {supported}; update the driver, or \
             run `pip install \"jax[cuda12]\"`"
        )));
    }
    let folders = package_folders(plugin);
    let of_cuda = |name: &str| format!("lib{name}.so.{major}");
    // cuDNN compiles its attention with NVRTC.
    for name in
        ["cudart", "cublasLt", "cublas", "nvrtc"].map(of_cuda).into_iter().chain(["libcudnn.so.9".to_owned()])
    {
        load_library(&name, &folders).map_err(|cause| {
            refuse(format!("cannot load {name}: {cause}; run `pip install \"jax[cuda{major}]\"`, or put it on LD_LIBRARY_PATH"))
        })?;
    }
    // Only a profile needs it, and then names it.
    drop(load_library(&of_cuda("cupti"), &folders));
    Ok(driver)
}

/// The plugin sums over several GPUs through NCCL.
pub(crate) fn load_nccl(plugin: &Path) -> Result<(), Error> {
    load_library("libnccl.so.2", &package_folders(plugin)).map_err(|cause| {
        refuse(format!(
            "cannot load libnccl.so.2, which several GPUs need: {cause}; install NCCL, or set devices = 1"
        ))
    })
}

/// A wheel has the plugin three levels below its folder of packages.
fn package_folders(plugin: &Path) -> Vec<PathBuf> {
    plugin
        .ancestors()
        .nth(3)
        .into_iter()
        .chain(python_paths().iter().map(PathBuf::as_path))
        .map(Path::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_of_one_gpu_serves_no_other() {
        let (client, gpus) = (FirstClient::default(), Gpus::default());
        let first = client.serving(Some(1), gpus).unwrap();
        assert_eq!((first.0.last(), first.1), (Some(&("visible_devices", Setting::Integers(vec![1]))), 1));
        assert_eq!(client.serving(Some(1), Gpus { preallocates: true, ..gpus }).unwrap(), first);
        for other in [Some(0), None] {
            assert!(client.serving(other, gpus).unwrap_err().to_string().contains("GPU 1 alone"));
        }
    }

    #[test]
    fn a_client_of_all_gpus_serves_each() {
        let (client, gpus) = (FirstClient::default(), Gpus::default());
        let first = client.serving(None, gpus).unwrap();
        assert_eq!(client.serving(Some(1), gpus).unwrap(), (first.0, 0));
    }
}
