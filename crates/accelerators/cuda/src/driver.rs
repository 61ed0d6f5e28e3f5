//! Asks NVIDIA's driver for its version and its GPUs. burn and XLA would panic or abort if it were missing.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::fmt;
use std::sync::LazyLock;

use fulmen_core::Error;
use libloading::Library;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const NO_DEVICE: c_int = 100;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;

/// A version of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The 12 of 12.8.
    pub major: u32,
    /// The 8 of 12.8.
    pub minor: u32,
}

impl Version {
    /// From CUDA's own form, such as 12080.
    pub const fn from_number(number: u32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10 }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A driver that has GPUs.
#[derive(Debug)]
pub struct Driver {
    /// The newest CUDA that it supports.
    pub version: Version,
    /// In CUDA's order. The driver itself applies `CUDA_VISIBLE_DEVICES`.
    pub gpus: Vec<Gpu>,
}

/// A GPU, or a MIG slice of one.
#[derive(Debug)]
pub struct Gpu {
    /// The product's name.
    pub name: String,
    /// Its UUID as NVML knows it, which numbers the cards in another order.
    pub uuid: String,
    /// The UUID of the whole card.
    pub card: String,
    /// The major number of its compute capability.
    pub generation: u32,
}

impl Driver {
    /// This machine's, or what is wrong and what to do about it.
    pub fn here() -> Result<&'static Self, &'static str> {
        static HERE: LazyLock<Result<Driver, String>> = LazyLock::new(|| Driver::load(LIBRARY.as_ref()));
        HERE.as_ref().map_err(String::as_str)
    }

    /// The GPU at `index`.
    pub fn gpu(&self, index: usize) -> Result<&Gpu, Error> {
        let missing = || {
            format!("there is no CUDA device {index}, only {} in all; ask for fewer devices", self.gpus.len())
        };
        self.gpus.get(index).ok_or_else(|| Error::Config(missing()))
    }

    fn load(library: &OsStr) -> Result<Self, String> {
        let absent = |_| format!("{} is missing; install the GPU's driver", library.display());
        // SAFETY: NVIDIA's initializers are sound to run. The driver's threads never stop, so it stays loaded.
        let api = Api(Box::leak(Box::new(unsafe { Library::new(library) }.map_err(absent)?)));
        let (mut version, mut count) = (0, 0);
        // SAFETY: these are the functions' signatures.
        unsafe {
            api.check(api.function::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0))?;
            api.check(api.function::<Get>("cuDriverGetVersion")?(&raw mut version))?;
            api.check(api.function::<Get>("cuDeviceGetCount")?(&raw mut count))?;
        }
        api.check(if count == 0 { NO_DEVICE } else { 0 })?;
        let gpus = (0..count).map(|index| api.gpu(index)).collect::<Result<_, _>>()?;
        Ok(Self { version: Version::from_number(version as u32), gpus })
    }
}

type Get = unsafe extern "C" fn(*mut c_int) -> c_int;

struct Api(&'static Library);

impl Api {
    /// # Safety
    /// `F` must be the function's signature.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise.
        let function = unsafe { self.0.get::<F>(name) };
        function.map(|it| *it).map_err(|_| format!("the GPU's driver is too old to have {name}; update it"))
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        match status {
            0 => Ok(()),
            NO_DEVICE => {
                Err("the driver lists no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".to_owned())
            }
            _ => {
                Err(format!("the GPU's driver fails with CUDA error {status}; check that `nvidia-smi` works"))
            }
        }
    }

    fn gpu(&self, index: c_int) -> Result<Gpu, String> {
        type Uuid = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;
        let (mut device, mut generation, mut name, mut own, mut card) = (0, 0, [0_u8; 256], [0; 16], [0; 16]);
        // SAFETY: these are the functions' signatures, and the name's length is its buffer's.
        unsafe {
            let get = self.function::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>("cuDeviceGet")?;
            self.check(get(&raw mut device, index))?;
            let get = self.function::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(
                "cuDeviceGetAttribute",
            )?;
            self.check(get(&raw mut generation, COMPUTE_CAPABILITY_MAJOR, device))?;
            let get =
                self.function::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>("cuDeviceGetName")?;
            self.check(get(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            // For a MIG slice, the first version gives the card's UUID and the second the slice's.
            self.check(self.function::<Uuid>("cuDeviceGetUuid")?(&raw mut card, device))?;
            self.check(self.function::<Uuid>("cuDeviceGetUuid_v2")?(&raw mut own, device))?;
        }
        Ok(Gpu {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            uuid: uuid_text(if own == card { "GPU" } else { "MIG" }, own),
            card: uuid_text("GPU", card),
            generation: generation as u32,
        })
    }
}

fn uuid_text(prefix: &str, bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("{prefix}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    use super::*;

    fn mock(definitions: &[&str]) -> Result<Driver, String> {
        let folder = tempfile::tempdir().unwrap();
        let (source, library) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mock_driver.c"), folder.path().join("libcuda.so"));
        let mut compiler = Command::new("cc");
        assert!(
            compiler
                .args(["-shared", "-fPIC", source, "-o"])
                .arg(&library)
                .args(definitions)
                .status()
                .unwrap()
                .success()
        );
        Driver::load(library.as_os_str())
    }

    #[test]
    fn a_mig_slice_has_its_own_name_and_shares_its_card() {
        let whole = mock(&["-DVERSION=12040"]).unwrap();
        assert_eq!(whole.version.to_string(), "12.4");
        let [first, second] = &whole.gpus[..] else { panic!("{whole:?}") };
        assert_eq!(
            (&*first.uuid, &*first.name, first.generation),
            ("GPU-01000000-0000-0000-0000-000000000000", "Mock H100", 9)
        );
        assert!(first.uuid == first.card && first.card != second.card);

        let sliced = mock(&["-DMIG"]).unwrap();
        let [first, second] = &sliced.gpus[..] else { panic!("{sliced:?}") };
        assert!(first.uuid.starts_with("MIG-") && first.uuid != second.uuid, "{sliced:?}");
        assert!(first.card.starts_with("GPU-") && first.card == second.card, "{sliced:?}");
        assert!(sliced.gpu(2).unwrap_err().to_string().contains("only 2 in all"));
    }

    #[test]
    fn a_missing_idle_or_broken_driver_says_what_to_do() {
        assert!(
            Driver::load("/nowhere/libcuda.so".as_ref()).unwrap_err().contains("install the GPU's driver")
        );
        assert!(mock(&["-DGPUS=0"]).unwrap_err().contains("lists no GPU"));
        assert!(mock(&["-DINIT=803"]).unwrap_err().contains("CUDA error 803"));
    }
}
