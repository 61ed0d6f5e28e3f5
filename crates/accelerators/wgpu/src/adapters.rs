//! Asks the drivers what they offer, without opening anything.

use std::sync::LazyLock;

use burn::tensor::{Device, DeviceKind, DeviceType};

pub(crate) enum Adapters {
    /// At least one, and all of one kind.
    Gpus(Vec<DeviceKind>),
    /// Only a driver that runs shaders on the CPU, such as Mesa's lavapipe.
    Software,
    None,
}

impl Adapters {
    /// Cached, because listing the adapters loads every driver.
    pub(crate) fn here() -> &'static Self {
        static HERE: LazyLock<Adapters> =
            LazyLock::new(|| Adapters::among(&Device::enumerate(DeviceType::Wgpu)));
        &HERE
    }

    fn among(devices: &[Device]) -> Self {
        let is_present = |kind: &DeviceKind| devices.contains(&Device::wgpu(kind.clone()));
        let fastest_first = [DeviceKind::DiscreteGpu, DeviceKind::IntegratedGpu, DeviceKind::VirtualGpu];
        let all_of = |kind| (0..).map(kind).take_while(is_present).collect::<Vec<_>>();
        match fastest_first.into_iter().map(all_of).find(|gpus| !gpus.is_empty()) {
            Some(gpus) => Self::Gpus(gpus),
            None if is_present(&DeviceKind::Cpu) => Self::Software,
            None => Self::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use DeviceKind::{Cpu, DiscreteGpu, IntegratedGpu};

    use super::*;

    fn among<const N: usize>(kinds: [DeviceKind; N]) -> Adapters {
        Adapters::among(&kinds.map(Device::wgpu))
    }

    #[test]
    fn only_the_fastest_kind_of_adapter_counts() {
        let all = among([Cpu, IntegratedGpu(0), DiscreteGpu(0), DiscreteGpu(1)]);
        assert!(matches!(all, Adapters::Gpus(gpus) if gpus == [DiscreteGpu(0), DiscreteGpu(1)]));
        assert!(matches!(among([Cpu, IntegratedGpu(0)]), Adapters::Gpus(gpus) if gpus == [IntegratedGpu(0)]));
        assert!(matches!(among([Cpu]), Adapters::Software));
        assert!(matches!(among([]), Adapters::None));
    }
}
