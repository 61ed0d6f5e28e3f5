//! Manual optimization: a task's handle on the updates of one global batch.

use std::any::Any;
use std::marker::PhantomData;

use super::{Erased, Predict, Task};
use crate::data::{DataLoader, Loader};
use crate::error::Result;
use crate::predictions::{Rows, into_typed};
use crate::{Context, HostRng};

/// [`Task::optimize`] without the task's type.
pub(crate) type Optimize = fn(&mut dyn Driver) -> anyhow::Result<()>;

/// The loop's side of [`Updates`].
pub(crate) trait Driver {
    fn task(&mut self) -> &mut dyn Any;
    fn context(&mut self) -> &mut Context;
    fn rng(&mut self) -> &mut HostRng;
    fn step_each_phase(&mut self) -> Result<()>;
    fn step(&mut self, phase: &str, items: Option<Loader>) -> Result<bool>;
    fn predict(&mut self) -> Result<Rows>;
    fn logged(&mut self, name: &str) -> Result<Option<f64>>;
}

/// Makes the updates of one global batch, in [`Task::optimize`].
///
/// Each update is split into micro-batches, reduced, clipped and scaled like any other, and calls the same hooks.
/// The global batch counts as one step however many it has, so checkpoints and stops come after the last.
///
/// Every rank must make the same calls, and the run fails if they differ. So decide only by what all ranks share:
/// the progress, the task's state, [`rng`](Self::rng), and what these methods return.
pub struct Updates<'a, T> {
    driver: &'a mut dyn Driver,
    task: PhantomData<T>,
}

impl<'a, T: Task> Updates<'a, T> {
    pub(super) fn new(driver: &'a mut dyn Driver) -> Self {
        Self { driver, task: PhantomData }
    }

    pub(super) fn step_each_phase(&mut self) -> Result<()> {
        self.driver.step_each_phase()
    }

    /// Runs `training_step` on the global batch, and steps the optimizer of `phase`, which is `""` if there is only
    /// one. It returns `false` if every micro-batch was skipped, f16 overflowed or a hook skipped the update.
    pub fn step(&mut self, phase: &str) -> Result<bool> {
        self.driver.step(phase, None)
    }

    /// The same on all of `items`, which must be the same on every rank. They are divided among the devices, and
    /// the loader's `batch_size` limits how many a process takes at once.
    pub fn step_on(&mut self, phase: &str, items: DataLoader<T::Batch>) -> Result<bool> {
        self.driver.step(phase, Some(items.erased))
    }

    /// Runs `predict_step` on the global batch with the present weights, as for rollouts. Every rank gets all the
    /// rows, in the data's order. What the step counts is counted, and what it logs or tracks is logged for this
    /// training step alone.
    pub fn predict(&mut self) -> Result<Vec<T::Output>>
    where
        T: Predict,
    {
        self.erased().enable_prediction();
        self.driver.predict().map(into_typed)
    }

    /// The weighted mean over all ranks of what the latest update has logged as `name`, unless it has not, or only
    /// for skipped micro-batches. Tracked metrics have none. It waits for the device.
    pub fn logged(&mut self, name: &str) -> Result<Option<f64>> {
        self.driver.logged(name)
    }

    /// A generator derived from the seed and the step, which draws the same on every rank.
    pub fn rng(&mut self) -> &mut HostRng {
        self.driver.rng()
    }

    /// The task. Whatever it keeps from step to step belongs in its [saved state](Task::as_callback).
    pub fn task(&mut self) -> &mut T {
        &mut self.erased().task
    }

    /// What a hook would see.
    pub fn context(&mut self) -> &mut Context {
        self.driver.context()
    }

    fn erased(&mut self) -> &mut Erased<T> {
        self.driver.task().downcast_mut().expect("the task keeps its type")
    }
}
