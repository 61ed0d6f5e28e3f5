//! Looks for a learning rate by training briefly while the rate rises.

mod plot;
mod sweep;

use fulmen_core::data::Data;
use fulmen_core::internal::refuse;
use fulmen_core::{Callback, Context, Error, StepReport, Task, Trainer};
pub use sweep::{LearningRateSweep, SweepPoint};

/// Smith's range test: it raises the rate exponentially, one step at a time, and records the loss.
///
/// It runs on [`Trainer::trial`] with a model of its own, so it writes nothing and a later `fit` is
/// just what it would have been. With several optimizers all rates rise, and the loss is the first's.
///
/// ```no_run
/// # use fulmen_callbacks::LearningRateFinder;
/// # use fulmen_core::{Error, Task, Trainer, data::Data};
/// # fn find<T: Task>(trainer: &Trainer, task: T, data: &Data<T::Batch>) -> Result<(), Error> {
/// let sweep = LearningRateFinder::new().run(trainer, task, data)?;
/// sweep.save_svg("lr.svg")?;
/// let lr = sweep.suggestion().unwrap_or(1e-3);
/// # Ok(()) }
/// ```
#[doc(alias("lr_find", "Tuner"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct LearningRateFinder {
    lowest: f64,
    highest: f64,
    steps: u64,
}

impl Default for LearningRateFinder {
    fn default() -> Self {
        Self::new()
    }
}

impl LearningRateFinder {
    /// Tries 100 rates from 1e-7 to 10.
    pub fn new() -> Self {
        Self { lowest: 1e-7, highest: 10.0, steps: 100 }
    }

    /// Sets the first rate and the last.
    pub fn range(self, lowest: f64, highest: f64) -> Self {
        Self { lowest, highest, ..self }
    }

    /// Sets the number of rates, at least 10.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps, ..self }
    }

    /// Runs the test with `trainer`'s device, seed and global batch. It ends early if the loss diverges.
    pub fn run<T: Task>(
        &self,
        trainer: &Trainer,
        task: T,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<LearningRateSweep, Error> {
        let Self { lowest, highest, steps } = *self;
        if !(0.0 < lowest && lowest < highest && (highest / lowest).is_finite()) {
            refuse!(
                "LearningRateFinder: the range is {lowest} to {highest}; give two finite rates above 0, \
                 the lower first"
            );
        }
        if steps < 10 {
            refuse!("LearningRateFinder: {steps} steps cannot show a trend; give at least 10");
        }
        let test = RangeTest { finder: self.clone(), sweep: LearningRateSweep::empty() };
        let mut trial = trainer.trial().max_steps(steps).callback(test).build()?;
        trial.fit(task, data)?;
        Ok(trial.callback::<RangeTest>().expect("it was added above").sweep.clone())
    }

    fn rate(&self, step: u64) -> f64 {
        self.lowest * (self.highest / self.lowest).powf(step as f64 / (self.steps - 1) as f64)
    }
}

struct RangeTest {
    finder: LearningRateFinder,
    sweep: LearningRateSweep,
}

impl Callback for RangeTest {
    fn name(&self) -> String {
        "LearningRateFinder".to_owned()
    }

    fn on_train_batch_start(&mut self, ctx: &mut Context) -> anyhow::Result<()> {
        Ok(ctx.set_learning_rate(Some(self.finder.rate(ctx.progress().global_step())))?)
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> anyhow::Result<()> {
        if let Some(loss) = report.read_loss() {
            self.sweep.push(self.finder.rate(report.before().global_step()), loss);
            if self.sweep.has_diverged() {
                ctx.request_stop("the loss diverged");
            }
        }
        Ok(())
    }
}
