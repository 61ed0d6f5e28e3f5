//! Keeps a running average of the weights.

use anyhow::Result;
use fulmen_core::internal::{check_weights_name, refuse};
use fulmen_core::{Callback, Context, Parameter, Planner, Span, Stage, State, StepReport, Tensors};

use crate::monitoring::check_interval;

/// Averages the weights as they train. Validation sees the average, `fit` returns it, and `validate`,
/// `test` and `predict` take it from a checkpoint if their trainer has this callback. Training itself
/// goes on with the plain weights, which are what `last` gives to other readers. `best` gives them the
/// average that earned its score.
///
/// Batch-norm statistics are averaged like weights, unless
/// [`average_buffers`](Self::average_buffers) is off. They are never measured anew on the data.
///
/// ```
/// # use fulmen_callbacks::WeightAveraging;
/// # use fulmen_core::Span;
/// let ema = WeightAveraging::ema(0.999);
/// let swa = WeightAveraging::swa().start_after(Span::Epochs(75));
/// ```
#[doc(alias("AveragedModel", "StochasticWeightAveraging"))]
#[derive(Clone)]
#[must_use]
pub struct WeightAveraging {
    /// `None` gives all samples the same weight.
    decay: Option<f64>,
    every: Option<Span>,
    start_after: Span,
    average_buffers: bool,
    save_as: Option<String>,
    average: Option<Tensors>,
    samples: u64,
}

impl WeightAveraging {
    /// An exponential moving average. It starts as a copy of the weights, and after each update becomes
    /// `decay * average + (1 - decay) * weights`.
    pub fn ema(decay: f64) -> Self {
        Self { decay: Some(decay), every: None, ..Self::swa() }
    }

    /// Stochastic weight averaging: the plain mean of the weights at the end of each epoch. It leaves
    /// the learning rate alone.
    pub fn swa() -> Self {
        Self {
            decay: None,
            every: Some(Span::Epochs(1)),
            start_after: Span::Steps(0),
            average_buffers: true,
            save_as: None,
            average: None,
            samples: 0,
        }
    }

    /// Takes a sample after each such interval instead.
    pub fn every(self, interval: impl Into<Span>) -> Self {
        Self { every: Some(interval.into()), ..self }
    }

    /// Takes no sample during this much training. Until the first, evaluation sees the plain weights.
    #[doc(alias = "swa_epoch_start")]
    pub fn start_after(self, span: impl Into<Span>) -> Self {
        Self { start_after: span.into(), ..self }
    }

    /// Whether buffers are averaged, which is the default, or copied from the latest sample.
    #[doc(alias = "use_buffers")]
    pub fn average_buffers(self, average_buffers: bool) -> Self {
        Self { average_buffers, ..self }
    }

    /// Saves the weights that `fit` returns as `checkpoints/name`, for a reader that has no trainer.
    pub fn save_as(self, name: &str) -> Self {
        Self { save_as: Some(name.to_owned()), ..self }
    }

    /// How many samples the average holds.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    fn take_sample(&mut self, ctx: &mut Context) {
        self.samples += 1;
        let share = self.decay.map_or(1.0 / self.samples as f64, |decay| 1.0 - decay);
        let mut blend = ctx.weight_shards();
        if let Some(average) = self.average.take() {
            blend.update(|parameter, sample| match average.get(parameter.path()) {
                // This form of the formula keeps the exact value of a weight that never changes.
                Some(old) if self.average_buffers || !parameter.is_buffer() => {
                    // A pipeline may have moved the weight since.
                    let old = old.clone().to_device(&sample.device());
                    (sample - old.clone()).mul_scalar(share) + old
                }
                _ => sample,
            });
        }
        self.set_average(ctx, blend);
    }

    fn set_average(&mut self, ctx: &mut Context, average: Tensors) {
        ctx.evaluate_with(Some(average.clone()));
        self.average = Some(average);
    }
}

impl Callback for WeightAveraging {
    fn on_plan(&mut self, _: &mut Planner) -> Result<()> {
        if let Some(decay) = self.decay.filter(|decay| !(0.0..1.0).contains(decay)) {
            refuse!("WeightAveraging: the decay is {decay}; give at least 0 and less than 1, such as 0.999");
        }
        self.save_as.as_deref().map_or(Ok(()), check_weights_name)?;
        check_interval("WeightAveraging", self.every.as_ref())
    }

    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        // An earlier run's average must not replace the weights of this run's model.
        self.average = None;
        if ctx.stage() == Stage::Fit {
            self.samples = 0;
        }
        Ok(())
    }

    fn loads_for_evaluation(&self) -> bool {
        true
    }

    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        let (samples, omitted): (u64, Vec<String>) =
            if state.version() == 1 { (state.read(1)?, Vec::new()) } else { state.read(2)? };
        // A resumed run may have a later `start_after`. The samples from before it are then discarded.
        let is_premature = ctx.stage() == Stage::Fit && !ctx.progress().reached(&self.start_after);
        let samples = if is_premature { 0 } else { samples };
        if samples > 0 {
            let weights = ctx.weight_shards();
            let mut average = weights.clone();
            // The average of a weight that has never changed is that weight, and need not have been saved.
            for (parameter, _) in
                weights.iter().filter(|(it, _)| !omitted.iter().any(|path| path == it.path()))
            {
                average.set(parameter.path(), state.tensor(parameter.path(), ctx.device())?)?;
            }
            self.set_average(ctx, average);
        }
        if ctx.stage() == Stage::Fit {
            self.samples = samples;
        }
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        let has_started = report.follows(ctx, &self.start_after)?;
        let is_due = match &self.every {
            Some(interval) => report.ends_interval(ctx, interval)?,
            None => report.updated(),
        };
        if is_due && has_started {
            self.take_sample(ctx);
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, ctx: &mut Context) -> Result<Option<State>> {
        let averaged = self.average.iter().flat_map(Tensors::iter).map(|(parameter, _)| parameter);
        let omitted: Vec<_> = averaged.filter(|it| ctx.checkpoint_omits(it)).map(Parameter::path).collect();
        let mut state = if omitted.is_empty() {
            State::new(1, &self.samples)?
        } else {
            State::new(2, &(self.samples, omitted))?
        };
        if let Some(mut saved) = self.average.clone() {
            saved.retain(|parameter| !ctx.checkpoint_omits(parameter));
            state.insert_tensors(&saved);
        }
        Ok(Some(state))
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        match self.average.take() {
            Some(average) => ctx.set_weights(&average),
            None if ctx.is_global_zero() => {
                tracing::warn!("WeightAveraging took no sample, so `fit` returns the plain weights");
            }
            None => {}
        }
        Ok(self.save_as.iter().try_for_each(|name| ctx.save_weights(name))?)
    }
}
