//! The allocator's figures.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::MemoryPoolUsage;

/// The allocator keeps no peaks, so these are the most that a reading has seen.
#[derive(Default)]
pub(crate) struct Meter {
    peaks: [AtomicU64; 4],
}

impl Meter {
    pub(crate) fn read(&self, usage: &MemoryPoolUsage) -> Vec<(String, f64)> {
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
}
