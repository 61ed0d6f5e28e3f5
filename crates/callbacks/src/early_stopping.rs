//! Stops a run whose score has stalled.

use std::collections::VecDeque;

use anyhow::Result;
use fulmen_core::internal::refuse;
use fulmen_core::metrics::{Mode, Monitor};
use fulmen_core::{Callback, Context, Planner, Stage, State, StepReport};
use serde::{Deserialize, Serialize};

use crate::monitoring::{broadcast_score, validates_or_ends_epoch};
use crate::text::number;

/// A resume with other rules replays this many scores. The limit keeps checkpoints from growing.
const REMEMBERED_SCORES: usize = 32;

/// Stops training when a score stops improving, by Lightning's rules.
///
/// The score is checked after each step that validates or ends an epoch, if that step reported it. The
/// trainer holds the stop until `min_epochs` and `min_steps` are reached. A run that is resumed with other
/// settings has its recent scores judged by those, and so trains on if they give no reason to stop.
///
/// ```
/// # use fulmen_callbacks::EarlyStopping;
/// let stopping = EarlyStopping::max("val_acc").patience(5).min_delta(0.001);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EarlyStopping {
    monitor: Monitor,
    rules: Rules,
    record: Counters,
    history: History,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Rules {
    patience: u64,
    min_delta: f64,
    stopping_threshold: Option<f64>,
    divergence_threshold: Option<f64>,
    check_finite: bool,
    withdraws: bool,
}

/// The latest scores, and the counters as they stood before those scores.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct History {
    before: Counters,
    scores: VecDeque<f64>,
}

/// The first release saved only `record`, so the other fields are optional.
#[derive(Serialize, Deserialize)]
struct SavedState {
    #[serde(flatten)]
    record: Counters,
    rules: Option<Rules>,
    history: Option<History>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Counters {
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
        let rules = Rules {
            patience: 3,
            min_delta: 0.0,
            stopping_threshold: None,
            divergence_threshold: None,
            check_finite: true,
            withdraws: false,
        };
        Self { monitor, rules, record: Counters::default(), history: History::default() }
    }

    /// Stops after this many checks in a row without improvement. The default is 3.
    pub fn patience(mut self, checks: u64) -> Self {
        self.rules.patience = checks;
        self
    }

    /// Counts a score as an improvement only if it beats the best by more than this. The default is 0.
    pub fn min_delta(mut self, min_delta: f64) -> Self {
        self.rules.min_delta = min_delta;
        self
    }

    /// Stops as soon as the score is better than this.
    pub fn stopping_threshold(mut self, score: f64) -> Self {
        self.rules.stopping_threshold = Some(score);
        self
    }

    /// Stops as soon as the score is worse than this.
    pub fn divergence_threshold(mut self, score: f64) -> Self {
        self.rules.divergence_threshold = Some(score);
        self
    }

    /// Whether a NaN or infinite score stops the run at once, which is the default.
    pub fn check_finite(mut self, check_finite: bool) -> Self {
        self.rules.check_finite = check_finite;
        self
    }

    /// Whether a stop that waits for `min_epochs` or `min_steps` is withdrawn when a later score gives no
    /// reason for it. By default it stands, as in Lightning.
    pub fn withdraw_on_recovery(mut self, withdraws: bool) -> Self {
        self.rules.withdraws = withdraws;
        self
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

    /// Replays the recent scores under this run's rules, and returns the reason to stop, if there is one.
    fn replay(&mut self, saved: History) -> Option<String> {
        self.record = Counters { stopped_epoch: self.record.stopped_epoch, ..saved.before.clone() };
        let reasons =
            saved.scores.iter().map(|&score| self.rules.evaluate(&self.monitor, &mut self.record, score));
        let reason = reasons.fold(None, |_, latest| latest);
        self.history = saved;
        reason
    }

    /// Like `replay`, for a state of the first release. Its only score is the last one, in the metrics.
    fn replay_last(&self, ctx: &Context) -> Option<String> {
        let mut before =
            Counters { wait_count: self.record.wait_count.saturating_sub(1), ..self.record.clone() };
        let score = ctx.metrics().get(self.monitor.name())?;
        match self.record.wait_count {
            0 => self.rules.check_bounds(&self.monitor, score),
            _ => self.rules.evaluate(&self.monitor, &mut before, score),
        }
    }

    fn check(&mut self, score: f64) -> Option<String> {
        let History { before, scores } = &mut self.history;
        scores.push_back(score);
        if scores.len() > REMEMBERED_SCORES {
            self.rules.evaluate(&self.monitor, before, scores.pop_front()?);
        }
        self.rules.evaluate(&self.monitor, &mut self.record, score)
    }
}

impl Rules {
    fn check_bounds(&self, monitor: &Monitor, score: f64) -> Option<String> {
        let is = |what: &str| format!("`{}` is {}, {what}", monitor.name(), number(score));
        if self.check_finite && !score.is_finite() {
            return Some(is("which is not finite"));
        }
        if let Some(goal) = self.stopping_threshold.filter(|&goal| monitor.prefers(score, goal)) {
            return Some(is(&format!("past the stopping threshold of {goal}")));
        }
        let has_diverged = |&limit: &f64| !score.is_nan() && monitor.prefers(limit, score);
        let limit = self.divergence_threshold.filter(has_diverged)?;
        Some(is(&format!("past the divergence threshold of {limit}")))
    }

    /// Updates `record` with a score, and returns the reason to stop, if there is one.
    fn evaluate(&self, monitor: &Monitor, record: &mut Counters, score: f64) -> Option<String> {
        if let Some(reason) = self.check_bounds(monitor, score) {
            return Some(reason);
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
    /// The name includes the monitor, so that a resumed run never compares scores of different metrics.
    fn name(&self) -> String {
        format!("EarlyStopping({:?} {})", self.monitor.mode(), self.monitor.name())
    }

    fn on_plan(&mut self, _: &mut Planner) -> Result<()> {
        let Rules { min_delta, stopping_threshold, divergence_threshold, .. } = self.rules;
        if !(0.0..f64::INFINITY).contains(&min_delta) {
            refuse!("EarlyStopping: min_delta is {min_delta}; give a finite number, 0 or more");
        }
        if [stopping_threshold, divergence_threshold].into_iter().flatten().any(f64::is_nan) {
            refuse!("EarlyStopping: a threshold is NaN; give a number");
        }
        if let (Some(goal), Some(limit)) = (stopping_threshold, divergence_threshold)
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
            (self.record, self.history) = Default::default();
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        let SavedState { record, rules, history } = state.read(1)?;
        let had_asked = record.stopped_epoch.is_some();
        self.record = record;
        let reason = match history {
            Some(history) if rules.as_ref() == Some(&self.rules) => {
                self.history = history;
                return Ok(());
            }
            Some(history) if !history.scores.is_empty() => self.replay(history),
            _ => {
                self.history.before = self.record.clone();
                self.replay_last(ctx)
            }
        };
        if had_asked {
            ctx.withdraw_stop();
        }
        let epoch = self.record.stopped_epoch.unwrap_or(ctx.progress().epoch().saturating_sub(1));
        self.record.stopped_epoch = reason.is_some().then_some(epoch);
        reason.into_iter().for_each(|reason| ctx.request_stop(reason));
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        // The score of `validate_at_end` is ignored, because an unbroken run would not have seen it.
        if !validates_or_ends_epoch(report) || ctx.stop_reason().is_some() {
            return Ok(());
        }
        match broadcast_score(ctx, &self.monitor)?.map(|score| self.check(score)) {
            Some(Some(reason)) => {
                self.record.stopped_epoch.get_or_insert(report.before().epoch());
                ctx.request_stop(reason);
            }
            Some(None) if self.rules.withdraws && self.record.stopped_epoch.take().is_some() => {
                ctx.withdraw_stop()
            }
            _ => {}
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        let Self { record, rules, history, .. } = self.clone();
        State::new(1, &SavedState { record, rules: Some(rules), history: Some(history) }).map(Some)
    }
}
