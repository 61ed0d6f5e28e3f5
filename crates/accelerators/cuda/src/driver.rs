//! Finds NVIDIA's libraries and GPUs before burn does, which panics on another thread if a library is missing.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use anyhow::Context;
use cudarc::driver::result::{self as driver, DriverError};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;

use crate::cards::Card;

/// The UUID of each GPU, in CUDA's order. The driver itself applies `CUDA_VISIBLE_DEVICES`.
pub(crate) fn gpus() -> &'static [String] {
    static GPUS: LazyLock<Vec<String>> = LazyLock::new(|| {
        // SAFETY: it only loads NVIDIA's driver library, whose initializers are sound to run.
        let has_driver = unsafe { cudarc::driver::sys::is_culib_present() };
        if has_driver { list().unwrap_or_default() } else { Vec::new() }
    });
    &GPUS
}

pub(crate) fn gpu(index: usize) -> anyhow::Result<&'static str> {
    gpus().get(index).map(String::as_str).with_context(|| format!("there is no CUDA device {index}"))
}

fn list() -> Result<Vec<String>, DriverError> {
    driver::init()?;
    let uuid = |index| {
        Ok(uuid_text(driver::device::get_uuid(driver::device::get(index)?)?.bytes.map(|byte| byte as u8)))
    };
    (0..driver::device::get_count()?).map(uuid).collect()
}

/// NVML numbers the cards in another order than CUDA, so they are matched by UUID.
fn uuid_text(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

pub(crate) fn has_kernel_compiler() -> bool {
    // SAFETY: it only loads NVIDIA's NVRTC library, whose initializers are sound to run.
    unsafe { cudarc::nvrtc::sys::is_culib_present() }
}

/// Without NVML, as in some containers, a card has no figures.
pub(crate) fn read_card(uuid: &str) -> Card {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    let Some(card) = NVML.as_ref().and_then(|nvml| nvml.device_by_uuid(uuid).ok()) else {
        return Card::default();
    };
    let (memory, utilization) = (card.memory_info().ok(), card.utilization_rates().ok());
    Card {
        used_bytes: memory.as_ref().map(|memory| memory.used),
        free_bytes: memory.map(|memory| memory.free),
        busy_percent: utilization.as_ref().map(|utilization| utilization.gpu),
        memory_busy_percent: utilization.map(|utilization| utilization.memory),
        fan_percent: card.fan_speed(0).ok(),
        celsius: card.temperature(TemperatureSensor::Gpu).ok(),
    }
}
