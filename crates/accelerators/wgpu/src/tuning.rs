//! Spares a software adapter the search for fast kernels, which takes it minutes.

use std::time::Duration;

use anyhow::Result;
use burn::cubecl::ir::{ElemType, FloatKind};
use burn::cubecl::throughput::{MemoryAccess, MemorySpec, ThroughputKey, ThroughputMode, ThroughputValue};
use burn::cubecl::wgpu::WgpuDeviceKind;

/// The autotuner measures a device's peak rates, and then stops at the first kernel that comes near
/// them. Given rates this low in advance, it measures nothing and keeps the first kernel that works.
pub(crate) fn accept_any_software_kernel() -> Result<()> {
    const SLOW: ThroughputValue = ThroughputValue { ops_count: 1, duration: Duration::from_secs(60) };
    let client = burn::cubecl::Device::wgpu(WgpuDeviceKind::Cpu)?.client();
    let arithmetic = [FloatKind::F32, FloatKind::F16]
        .map(|kind| ThroughputMode::ComputeDirect { dtype: ElemType::Float(kind) });
    let copies =
        (0..u64::BITS).map(|power| ThroughputMode::Memory(MemorySpec::new(MemoryAccess::Copy, 1 << power)));
    for mode in copies.chain(arithmetic).chain([ThroughputMode::Launch]) {
        client.measure_throughput(ThroughputKey { mode }, || Ok(SLOW))?;
    }
    Ok(())
}
