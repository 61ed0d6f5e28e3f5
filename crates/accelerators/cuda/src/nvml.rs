//! Reads a card's sensors.

use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;

use crate::cards::Card;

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
