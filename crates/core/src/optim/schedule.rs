//! Learning-rate schedules.

use std::f64::consts::PI;

use anyhow::Result;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;

use super::rule::not_negative;
use crate::error::short_type_name;
use crate::metrics::Metrics;
use crate::{Progress, Span, State};

/// A factor on an optimizer's learning rates. A closure `|moment: &Moment| -> f64` is one.
#[allow(unused_variables)]
#[doc(alias = "LRScheduler")]
pub trait Schedule: Send + 'static {
    /// The factor for the coming update. It may be asked more than once for one moment.
    fn factor(&mut self, moment: &Moment) -> f64;

    /// Sees the metrics after each step that validated or ended an epoch.
    fn observe(&mut self, metrics: &Metrics) -> Result<()> {
        Ok(())
    }

    /// The key of the saved state, by default the type's name. Schedules that share one are told apart by
    /// their order.
    fn state_key(&self) -> String {
        short_type_name::<Self>().to_owned()
    }

    /// Whatever the factor depends on besides the moment.
    fn save(&self) -> Result<Option<State>> {
        Ok(None)
    }

    /// Takes back the state from [`save`](Self::save).
    fn load(&mut self, state: &State) -> Result<()> {
        Ok(())
    }
}

/// The point in training for which a schedule is asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Moment<'a> {
    /// Updates that this optimizer has applied. A skipped step applies none.
    pub updates: u64,
    /// The length of the optimizer's warm-up, which is applied on top of every schedule.
    pub warmup: u64,
    /// Where training stands.
    pub progress: &'a Progress,
    pub(super) epoch_length: Option<u64>,
}

impl Moment<'_> {
    fn since_warmup(&self) -> u64 {
        self.updates.saturating_sub(self.warmup)
    }

    /// How long training has lasted in the unit of `span`, with the part of an epoch that is under way.
    fn elapsed_in(&self, span: &Span) -> f64 {
        let length = self.epoch_length.filter(|_| matches!(span, Span::Epochs(_)));
        let part = length.map_or(0.0, |length| (self.progress.position as f64 / length as f64).min(1.0));
        self.progress.measured_in(span) as f64 + part
    }
}

impl<F: FnMut(&Moment) -> f64 + Send + 'static> Schedule for F {
    fn factor(&mut self, moment: &Moment) -> f64 {
        self(moment)
    }
}

/// Goes from `from` to `to` along a half cosine as `part` goes from 0 to `whole`, and stays there.
fn anneal(from: f64, to: f64, part: f64, whole: f64) -> f64 {
    let fraction = if part < whole { part / whole } else { 1.0 };
    to + (from - to) * (1.0 + (PI * fraction).cos()) / 2.0
}

pub(super) enum Cosine {
    Updates(u64),
    Budget(Span),
}

impl Schedule for Cosine {
    fn factor(&mut self, moment: &Moment) -> f64 {
        match self {
            Self::Updates(_) if moment.updates < moment.warmup => 1.0,
            Self::Updates(total) => {
                anneal(1.0, 0.0, moment.since_warmup() as f64, total.saturating_sub(moment.warmup) as f64)
            }
            Self::Budget(budget) => anneal(1.0, 0.0, moment.elapsed_in(budget), budget.amount() as f64),
        }
    }
}

pub(super) struct LinearDecay {
    pub(super) total: u64,
}

impl Schedule for LinearDecay {
    fn factor(&mut self, moment: &Moment) -> f64 {
        if moment.updates < moment.warmup {
            return 1.0;
        }
        self.total.saturating_sub(moment.updates) as f64
            / self.total.saturating_sub(moment.warmup).max(1) as f64
    }
}

pub(super) struct StepDecay {
    pub(super) step_size: u64,
    pub(super) gamma: f64,
}

impl StepDecay {
    pub(super) fn check(step_size: u64, gamma: f64) -> Result<(), String> {
        not_negative("gamma", gamma)?;
        (step_size > 0)
            .then_some(())
            .ok_or_else(|| "step_size = 0 is out of range; give at least 1".to_owned())
    }
}

impl Schedule for StepDecay {
    fn factor(&mut self, moment: &Moment) -> f64 {
        self.gamma.powf((moment.since_warmup() / self.step_size) as f64)
    }
}

pub(super) struct OneCycle {
    pub(super) total: u64,
}

impl Schedule for OneCycle {
    fn factor(&mut self, moment: &Moment) -> f64 {
        const START: f64 = 1.0 / 25.0;
        const END: f64 = START / 1e4;
        let (now, last) = (moment.updates as f64, self.total as f64 - 1.0);
        let peak = 0.3 * self.total as f64 - 1.0;
        if now <= peak { anneal(START, 1.0, now, peak) } else { anneal(1.0, END, now - peak, last - peak) }
    }
}

/// A burn scheduler counts its own steps, so a resumed run replays them and needs no saved state.
pub(super) struct FromBurn {
    scheduler: ModuleLrScheduler,
    main_rate: f64,
    steps: u64,
    rate: f64,
}

impl FromBurn {
    pub(super) fn new(scheduler: ModuleLrScheduler, main_rate: f64) -> Result<Self, String> {
        if main_rate == 0.0 {
            return Err("lr = 0 leaves a burn scheduler nothing to scale; give its initial rate".to_owned());
        }
        Ok(Self { scheduler, main_rate, steps: 0, rate: main_rate })
    }
}

impl Schedule for FromBurn {
    fn factor(&mut self, moment: &Moment) -> f64 {
        while self.steps <= moment.updates {
            self.rate = self.scheduler.step().base();
            self.steps += 1;
        }
        self.rate / self.main_rate
    }
}
