//! What accelerators with burn's pooling allocator have in common.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::Device;

use crate::Error;

/// Watches the memory pool of one device, for a [`Processor`](crate::Processor).
#[derive(Default)]
pub struct Allocator {
    /// The pool keeps no peaks, so these are the most that a reading has seen.
    peaks: [AtomicU64; 4],
}

impl Allocator {
    /// The pool's figures and their sampled peaks, under the same names on every accelerator.
    pub fn stats(&self, device: &Device) -> Vec<(String, f64)> {
        let Some(usage) = device.memory_pool_usage() else { return Vec::new() };
        let figures = [
            ("allocations", usage.number_allocs),
            ("used_bytes", usage.bytes_in_use),
            ("reserved_bytes", usage.bytes_reserved),
            ("padding_bytes", usage.bytes_padding),
        ];
        let with_peak = |((name, now), peak): ((&str, u64), &AtomicU64)| {
            let peak = peak.fetch_max(now, Ordering::Relaxed).max(now);
            [(name.to_owned(), now as f64), (format!("sampled_peak_{name}"), peak as f64)]
        };
        figures.into_iter().zip(&self.peaks).flat_map(with_peak).collect()
    }

    /// Whether `error`, or a `fault` that the device has yet to report, tells of a failed allocation.
    /// burn passes those on as text, and one may first show in whatever used the buffer.
    pub fn is_exhausted(error: &Error, fault: Option<anyhow::Error>) -> bool {
        const SIGNS: [&str; 5] =
            ["out of memory", "out-of-memory", "out_of_memory", "out of device memory", "can't allocate"];
        let text =
            format!("{error} {}", fault.map(|fault| format!("{fault:#}")).unwrap_or_default()).to_lowercase();
        SIGNS.iter().any(|sign| text.contains(sign))
    }
}
