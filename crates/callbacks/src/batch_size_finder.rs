//! Looks for the largest batch that a device's memory holds.

use fulmen_core::data::Data;
use fulmen_core::internal::refuse;
use fulmen_core::{Callback, Context, Error, StepReport, Task, Trainer};

/// Doubles the batch until the device runs out of memory, and then bisects.
///
/// Each size trains a model of its own for a few steps on [`Trainer::trial`], so it writes nothing and
/// a later `fit` is just what it would have been. The CPU cannot report a lack of memory, because the
/// system ends the process instead: there, set [`largest`](Self::largest).
///
/// ```no_run
/// # use fulmen_callbacks::BatchSizeFinder;
/// # use fulmen_core::{Error, Task, Trainer, data::Data};
/// # fn find<T: Task + Clone>(trainer: &Trainer, task: T, data: &Data<T::Batch>) -> Result<(), Error> {
/// let batch_size = BatchSizeFinder::new().run(trainer, || task.clone(), data)?;
/// # Ok(()) }
/// ```
#[doc(alias("scale_batch_size", "Tuner"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchSizeFinder {
    largest: usize,
    steps: u64,
}

impl Default for BatchSizeFinder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchSizeFinder {
    /// Tries sizes up to 65,536, for 3 steps each.
    pub fn new() -> Self {
        Self { largest: 1 << 16, steps: 3 }
    }

    /// Sets the largest size to try. A size beyond an epoch's items is never tried.
    pub fn largest(self, largest: usize) -> Self {
        Self { largest, ..self }
    }

    /// Sets the steps that each size must last, at least 2: the first has no optimizer state to hold.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps, ..self }
    }

    /// The most training items that one of `trainer`'s devices takes at once. `task` is called for each
    /// size. If not even one item fits, the error is [`Error::OutOfMemory`].
    pub fn run<T: Task>(
        &self,
        trainer: &Trainer,
        mut task: impl FnMut() -> T,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<usize, Error> {
        let Self { largest, steps } = *self;
        if largest == 0 {
            refuse!("BatchSizeFinder: largest = 0 leaves no size to try; give at least 1");
        }
        if steps < 2 {
            refuse!("BatchSizeFinder: steps = {steps} misses the optimizer's state; give at least 2");
        }
        let data = data.into();
        let mut options = trainer.trial().build()?.options().clone();
        (options.global_batch_size, options.accumulate_grad_batches) = (None, 1);
        let trial = |size| {
            let builder = trainer.trial().options(options.clone());
            builder.batch_size(size).max_steps(steps).callback(MemoryCheck).build()
        };
        let items = trial(1)?.plan(&data)?.batches_in_epoch();
        let largest = items.map_or(largest, |items| largest.min(items as usize));

        trial(1)?.fit(task(), &data)?;
        let (mut fits, mut too_large) = (1, None);
        while fits + 1 < too_large.unwrap_or(largest.saturating_add(1)) {
            let size = too_large.map_or((2 * fits).min(largest), |too_large| fits.midpoint(too_large));
            match trial(size)?.fit(task(), &data) {
                Ok(_) => fits = size,
                Err(Error::OutOfMemory { .. }) => too_large = Some(size),
                Err(other) => return Err(other),
            }
        }
        Ok(fits)
    }
}

struct MemoryCheck;

impl Callback for MemoryCheck {
    fn name(&self) -> String {
        "BatchSizeFinder".to_owned()
    }

    /// Frees the memory that the allocator still holds from the previous size.
    fn on_fit_start(&mut self, ctx: &mut Context) -> anyhow::Result<()> {
        ctx.device().memory_cleanup();
        Ok(())
    }

    /// Reads results back, because an asynchronous device reports a failed allocation only on a read.
    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> anyhow::Result<()> {
        report.read_loss();
        if let Some(norm) = ctx.norm(&ctx.weight_shards())? {
            norm.try_into_data()?;
        }
        Ok(())
    }
}
