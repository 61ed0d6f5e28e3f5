//! Stops a run whose score has stalled.

use anyhow::Result;
use fulmen_core::internal::refuse;
use fulmen_core::metrics::{Mode, Monitor};
use fulmen_core::{Callback, Context, Planner, Stage, State, StepReport};
use serde::{Deserialize, Serialize};

use crate::text::number;
use crate::watch::{agreed_score, is_milestone};

/// Stops training when a score stops improving, by Lightning's rules.
///
/// The score is checked after each step that validates or ends an epoch, if that step reported it. The
/// trainer holds the stop until `min_epochs` and `min_steps` are reached.
///
/// ```
/// # use fulmen_callbacks::EarlyStopping;
/// let stopping = EarlyStopping::max("val_acc").patience(5).min_delta(0.001);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EarlyStopping {
    monitor: Monitor,
    patience: u64,
    min_delta: f64,
    stopping_threshold: Option<f64>,
    divergence_threshold: Option<f64>,
    check_finite: bool,
    record: Record,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Record {
    best_score: Option<f64>,
    wait_count: u64,
    stopped_epoch: Option<u64>,
}

impl Default for EarlyStopping {
    /// Watches `val_loss` with a patience of 3.
    fn default() -> Self {
        Self::min("val_loss")
    }
}

impl EarlyStopping {
    /// Watches a metric that should fall.
    pub fn min(name: &str) -> Self {
        Self::watching(Monitor::min(name))
    }

    /// Watches a metric that should rise.
    pub fn max(name: &str) -> Self {
        Self::watching(Monitor::max(name))
    }

    fn watching(monitor: Monitor) -> Self {
        Self {
            monitor,
            patience: 3,
            min_delta: 0.0,
            stopping_threshold: None,
            divergence_threshold: None,
            check_finite: true,
            record: Record::default(),
        }
    }

    /// Stops after this many checks in a row without improvement. The default is 3.
    pub fn patience(self, checks: u64) -> Self {
        Self { patience: checks, ..self }
    }

    /// Counts a score as an improvement only if it beats the best by more than this. The default is 0.
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }

    /// Stops as soon as the score is better than this.
    pub fn stopping_threshold(self, score: f64) -> Self {
        Self { stopping_threshold: Some(score), ..self }
    }

    /// Stops as soon as the score is worse than this.
    pub fn divergence_threshold(self, score: f64) -> Self {
        Self { divergence_threshold: Some(score), ..self }
    }

    /// Whether a NaN or infinite score stops the run at once, which is the default.
    pub fn check_finite(self, check_finite: bool) -> Self {
        Self { check_finite, ..self }
    }

    /// The latest score that counted as an improvement.
    pub fn best_score(&self) -> Option<f64> {
        self.record.best_score
    }

    /// Checks since that score.
    pub fn wait_count(&self) -> u64 {
        self.record.wait_count
    }

    /// The epoch, from 0, in which it first asked to stop.
    pub fn stopped_epoch(&self) -> Option<u64> {
        self.record.stopped_epoch
    }

    /// Takes a score in, and says why training should stop, if it should.
    fn judge(&mut self, score: f64) -> Option<String> {
        let Self { monitor, record, .. } = self;
        let is = |what: &str| format!("`{}` is {}, {what}", monitor.name(), number(score));
        if self.check_finite && !score.is_finite() {
            return Some(is("which is not finite"));
        }
        if let Some(goal) = self.stopping_threshold.filter(|&goal| monitor.prefers(score, goal)) {
            return Some(is(&format!("past the stopping threshold of {goal}")));
        }
        let has_diverged = |&limit: &f64| !score.is_nan() && monitor.prefers(limit, score);
        if let Some(limit) = self.divergence_threshold.filter(has_diverged) {
            return Some(is(&format!("past the divergence threshold of {limit}")));
        }

        let worse = if monitor.mode() == Mode::Min { 1.0 } else { -1.0 };
        let best = record.best_score.unwrap_or(worse * f64::INFINITY);
        if monitor.prefers(score + worse * self.min_delta, best) {
            (record.best_score, record.wait_count) = (Some(score), 0);
            return None;
        }
        record.wait_count += 1;
        (record.wait_count >= self.patience).then(|| {
            let (name, checks) = (monitor.name(), record.wait_count);
            let plural = if checks == 1 { "" } else { "s" };
            format!("`{name}` did not improve on {} in {checks} check{plural}", number(best))
        })
    }
}

impl Callback for EarlyStopping {
    /// It names the monitor, so that a resumed run never compares scores of different metrics.
    fn name(&self) -> String {
        format!("EarlyStopping({:?} {})", self.monitor.mode(), self.monitor.name())
    }

    fn on_plan(&mut self, _: &mut Planner) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&self.min_delta) {
            refuse!("EarlyStopping: min_delta is {}; give a finite number, 0 or more", self.min_delta);
        }
        if [self.stopping_threshold, self.divergence_threshold].into_iter().flatten().any(f64::is_nan) {
            refuse!("EarlyStopping: a threshold is NaN; give a number");
        }
        if let (Some(goal), Some(limit)) = (self.stopping_threshold, self.divergence_threshold)
            && self.monitor.prefers(limit, goal)
        {
            refuse!(
                "EarlyStopping: the divergence threshold {limit} is a better score than the stopping \
                 threshold {goal}, so any score would stop the run; swap them"
            );
        }
        Ok(())
    }

    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if ctx.stage() == Stage::Fit {
            self.record = Record::default();
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        self.record = state.read(1)?;
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        if is_milestone(report)
            && let Some(score) = agreed_score(ctx, &self.monitor)?
            && let Some(reason) = self.judge(score)
        {
            self.record.stopped_epoch.get_or_insert(report.before().epoch());
            ctx.request_stop(reason);
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &self.record).map(Some)
    }
}
