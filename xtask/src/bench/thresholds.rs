//! When the benchmark fails.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

const MOST_LOSS: f64 = 1.03;
/// The ratio of two timings on a shared machine moves by a tenth from run to run.
const LEAST_SPEED: f64 = 0.8;
const MOST_MEMORY: f64 = 1.1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Figures {
    pub(super) val_loss: f64,
    pub(super) speed_over_reference: f64,
    pub(super) peak_memory_mib: f64,
}

impl Figures {
    pub(super) fn median(rounds: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| super::median(rounds.iter().map(figure));
        Self {
            val_loss: median(|round| round.val_loss),
            speed_over_reference: median(|round| round.speed_over_reference),
            peak_memory_mib: median(|round| round.peak_memory_mib),
        }
    }

    pub(super) fn check_against(&self, stored: &Self) -> Result<()> {
        let (loss, most) = (self.val_loss, stored.val_loss * MOST_LOSS);
        ensure!(loss <= most, "the loss fell only to {loss:.3}, and must reach {most:.3}");
        let (speed, least) = (self.speed_over_reference, stored.speed_over_reference * LEAST_SPEED);
        ensure!(speed >= least, "the speed is {speed:.2} of the reference loop's, and must be {least:.2}");
        let (memory, most) = (self.peak_memory_mib, stored.peak_memory_mib * MOST_MEMORY);
        ensure!(memory <= most, "the peak memory is {memory:.0} MiB, and may be {most:.0}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_figure_can_fail_the_benchmark() {
        let stored = Figures { val_loss: 5.0, speed_over_reference: 1.0, peak_memory_mib: 100.0 };
        Figures { val_loss: 5.1, speed_over_reference: 0.9, peak_memory_mib: 109.0 }
            .check_against(&stored)
            .unwrap();
        for (measured, word) in [
            (Figures { val_loss: 5.2, ..stored }, "loss"),
            (Figures { val_loss: f64::NAN, ..stored }, "loss"),
            (Figures { speed_over_reference: 0.7, ..stored }, "speed"),
            (Figures { peak_memory_mib: 111.0, ..stored }, "memory"),
        ] {
            assert!(measured.check_against(&stored).unwrap_err().to_string().contains(word));
        }
    }
}
