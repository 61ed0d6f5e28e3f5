//! The schedule that waits for a score to stall.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::rule::{below_one, not_negative};
use super::{Moment, Schedule};
use crate::State;
use crate::metrics::{Metrics, Mode, Monitor};

/// PyTorch's `ReduceLROnPlateau`, with its defaults. It judges each new score once.
#[must_use]
#[doc(alias = "ReduceLROnPlateau")]
pub struct Plateau {
    monitor: Monitor,
    factor: f64,
    patience: u64,
    threshold: f64,
    cooldown: u64,
    floor: f64,
    record: Record,
}

#[derive(Serialize, Deserialize)]
struct Record {
    scale: f64,
    best: Option<f64>,
    bad_scores: u64,
    cooling: u64,
}

impl Plateau {
    /// Watches a metric that should fall.
    pub fn min(name: &str) -> Self {
        Self::new(Monitor::min(name))
    }

    /// Watches a metric that should rise.
    pub fn max(name: &str) -> Self {
        Self::new(Monitor::max(name))
    }

    fn new(monitor: Monitor) -> Self {
        let record = Record { scale: 1.0, best: None, bad_scores: 0, cooling: 0 };
        Self { monitor, factor: 0.1, patience: 10, threshold: 1e-4, cooldown: 0, floor: 0.0, record }
    }

    /// Sets what the rate is multiplied by at each plateau; the default is 0.1.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// Sets how many scores without improvement are tolerated; the default is 10.
    pub fn patience(self, patience: u64) -> Self {
        Self { patience, ..self }
    }

    /// Sets the relative change that counts as an improvement; the default is 1e-4.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }

    /// Sets how many scores after a reduction are not held against the run; the default is 0.
    pub fn cooldown(self, cooldown: u64) -> Self {
        Self { cooldown, ..self }
    }

    /// Sets the least fraction of the original rate that reductions leave; the default is 0.
    pub fn floor(self, floor: f64) -> Self {
        Self { floor, ..self }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        below_one("the plateau's factor", self.factor)?;
        below_one("the plateau's floor", self.floor)?;
        not_negative("the plateau's threshold", self.threshold).map(drop)
    }

    fn improves(&self, score: f64) -> bool {
        let Some(best) = self.record.best else { return score.is_finite() };
        let margin = best.abs() * self.threshold;
        match self.monitor.mode() {
            Mode::Min => score < best - margin,
            Mode::Max => score > best + margin,
        }
    }
}

impl Schedule for Plateau {
    fn factor(&mut self, _moment: &Moment) -> f64 {
        self.record.scale
    }

    fn observe(&mut self, metrics: &Metrics) -> Result<()> {
        let Some(score) = self.monitor.read(metrics)? else { return Ok(()) };
        if self.improves(score) {
            (self.record.best, self.record.bad_scores) = (Some(score), 0);
        } else {
            self.record.bad_scores += 1;
        }
        let record = &mut self.record;
        if record.cooling > 0 {
            (record.cooling, record.bad_scores) = (record.cooling - 1, 0);
        }
        if record.bad_scores > self.patience {
            record.scale = (record.scale * self.factor).max(self.floor);
            (record.cooling, record.bad_scores) = (self.cooldown, 0);
        }
        Ok(())
    }

    /// It names the monitor, so that a resumed run never compares scores of different metrics.
    fn state_key(&self) -> String {
        format!("Plateau({:?} {})", self.monitor.mode(), self.monitor.name())
    }

    fn save(&self) -> Result<Option<State>> {
        State::new(1, &self.record).map(Some)
    }

    fn load(&mut self, state: &State) -> Result<()> {
        let saved: Record = state.read(1)?;
        self.record =
            Record { scale: saved.scale.max(self.floor), cooling: saved.cooling.min(self.cooldown), ..saved };
        Ok(())
    }
}
