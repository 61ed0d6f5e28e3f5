//! Whether the driver, this build and the CUDA toolkit fit together. burn would find out in a panic, at a kernel.

use std::path::Path;

use crate::driver::Version;

/// A build for this version or a later one times kernels with a function that older drivers lack.
const NEW_FUNCTIONS: Version = Version::from_number(12080);
/// cudarc and cubecl need this much of any driver.
const OLDEST: Version = Version::from_number(12000);
/// The kernels include these.
const HEADERS: [&str; 3] = ["cuda_runtime.h", "cuda_bf16.h", "crt/mma.h"];

pub(crate) struct Toolkit<'a> {
    /// The version that cudarc was built for.
    pub(crate) build: Version,
    pub(crate) nvrtc: Option<Version>,
    pub(crate) folder: Option<&'a Path>,
}

impl Toolkit<'_> {
    /// What keeps it from running on a `driver` of this version, and what to do about it.
    pub(crate) fn obstacle(&self, driver: Version) -> Option<String> {
        let Self { build, nvrtc, folder } = *self;
        if driver < OLDEST {
            return Some(format!(
                "needs a driver for CUDA {OLDEST}, and this one supports only {driver}; update it"
            ));
        }
        if driver < NEW_FUNCTIONS && build >= NEW_FUNCTIONS {
            // cudarc has no bindings for 12.7.
            let number = 12000 + 10 * driver.minor.min(6);
            return Some(format!(
                "was built for CUDA {build}, and the GPU's driver supports only {driver}; update the driver, or build \
                 with CUDARC_CUDA_VERSION={number} in the environment"
            ));
        }
        match nvrtc {
            None => {
                return Some(
                    "finds no libnvrtc; install the CUDA toolkit, or put it on LD_LIBRARY_PATH".to_owned(),
                );
            }
            // The driver compiles NVRTC's output further, and refuses that of a later version.
            Some(nvrtc) if nvrtc > driver => {
                return Some(format!(
                    "has the NVRTC of CUDA {nvrtc}, and the GPU's driver supports only {driver}; update the driver, or \
                     put the toolkit of CUDA {driver} first on LD_LIBRARY_PATH"
                ));
            }
            Some(_) => {}
        }
        let fix = "install the CUDA toolkit, or set CUDA_PATH to it";
        let Some(include) = folder.map(|folder| folder.join("include")) else {
            return Some(format!("finds no CUDA headers; {fix}"));
        };
        let missing = HEADERS.into_iter().find(|header| !include.join(header).is_file())?;
        Some(format!("finds no {missing} in {}; {fix}", include.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_misfit_is_named_with_its_remedy() {
        let folder = tempfile::tempdir().unwrap();
        let obstacle = |[driver, build, nvrtc]: [u32; 3]| {
            let (build, nvrtc) =
                (Version::from_number(build), (nvrtc > 0).then(|| Version::from_number(nvrtc)));
            Toolkit { build, nvrtc, folder: Some(folder.path()) }.obstacle(Version::from_number(driver))
        };
        fs::create_dir_all(folder.path().join("include/crt")).unwrap();
        for header in HEADERS {
            assert!(obstacle([13000; 3]).unwrap().contains(&format!("finds no {header} in")));
            fs::write(folder.path().join("include").join(header), "").unwrap();
        }
        // Drivers 535 and 550, with a build that found no `nvcc`.
        assert!(obstacle([12020, 13040, 12020]).unwrap().contains("CUDARC_CUDA_VERSION=12020"));
        assert!(obstacle([12040, 13040, 12040]).unwrap().contains("CUDARC_CUDA_VERSION=12040"));
        assert!(obstacle([11080, 11080, 11080]).unwrap().contains("supports only 11.8"));
        assert!(obstacle([13000, 13040, 0]).unwrap().contains("no libnvrtc"));
        assert!(obstacle([13000, 13040, 13050]).unwrap().contains("NVRTC of CUDA 13.5"));
        assert_eq!(
            [[12040, 12040, 12020], [12080, 13040, 12080], [13000, 13040, 13000]].map(obstacle),
            [None, None, None]
        );
    }
}
