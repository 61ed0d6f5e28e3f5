//! How the IPUs are set up.

use fulmen_core::Error;

/// As many as Graphcore's largest rack.
pub(crate) const MOST_IPUS: usize = 64;

/// The settings of [`IpuSim`](crate::IpuSim). Start from `default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IpuConfig {
    /// How many IPUs are selected: `devices = "auto"` takes them all, and more is an error. Without it `auto`
    /// is one, and `devices` may ask for up to 64.
    pub auto_select: Option<usize>,
    /// Steps that the IPUs take for each time that the host starts them. It changes no result, and a step
    /// that reads a value starts them early.
    pub device_iterations: usize,
    /// Rounds every f16 result up or down at random, without bias. The trainer's `stochastic_rounding`
    /// option turns it on too.
    pub stochastic_rounding: bool,
    /// The seed of that rounding, which is mixed with the trainer's.
    pub seed: u64,
    /// What a result beyond f16's range becomes.
    pub overflow: Overflow,
    /// The bytes that each IPU holds. The default is a GC200's 900 MB.
    pub on_chip_bytes: u64,
    /// Keeps the optimizer's state off the chip, and streams the update through it.
    pub remote_buffers: bool,
}

/// What a finite result that is too large for f16 becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// NaN, which loss scaling notices.
    Nan,
    /// The largest f16 of its sign. Loss scaling then never lowers its scale.
    Saturate,
}

impl Default for IpuConfig {
    fn default() -> Self {
        Self {
            auto_select: None,
            device_iterations: 1,
            stochastic_rounding: false,
            seed: 0,
            overflow: Overflow::Nan,
            on_chip_bytes: 900_000_000,
            remote_buffers: false,
        }
    }
}

impl IpuConfig {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let mistake = match *self {
            Self { auto_select: Some(count), .. } if !(1..=MOST_IPUS).contains(&count) => {
                format!("auto_select = {count} is out of range; give 1 to {MOST_IPUS}")
            }
            Self { device_iterations: 0, .. } => {
                "device_iterations = 0 would never run; give 1 or more".to_owned()
            }
            Self { on_chip_bytes: 0, .. } => "on_chip_bytes = 0 holds nothing; give more".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::Config(mistake))
    }
}
