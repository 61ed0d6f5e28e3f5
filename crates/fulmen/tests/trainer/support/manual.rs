//! A script that chooses its own updates.

use fulmen::Updates;
use fulmen::prelude::*;

use super::{Batch, Script};

pub(crate) struct Manual<M: Module + 'static> {
    pub(crate) script: Script<M>,
    optimize: fn(&mut Updates<Self>) -> Result<()>,
}

impl<M: Module + 'static> Script<M> {
    pub(crate) fn manual(self, optimize: fn(&mut Updates<Manual<M>>) -> Result<()>) -> Manual<M> {
        Manual { script: self, optimize }
    }
}

impl<M: Module + 'static> Task for Manual<M> {
    type Model = M;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<M> {
        self.script.configure_model(device)
    }

    fn configure_stages(&self, model: &M) -> Option<Stages<M, Batch>> {
        self.script.configure_stages(model)
    }

    fn configure_optimizers(&self, model: &M, plan: &Plan) -> Result<Optimization> {
        self.script.configure_optimizers(model, plan)
    }

    fn optimize(updates: &mut Updates<Self>) -> Result<()> {
        (updates.task().optimize)(updates)
    }

    fn training_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<Loss> {
        self.script.training_step(model, batch, step)
    }

    fn validation_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<()> {
        self.script.validation_step(model, batch, step)
    }
}

/// Each item's successor.
impl<M: Module + 'static> Predict for Manual<M> {
    type Output = usize;

    fn predict_step(&self, _: &M, batch: Batch, step: &mut Step) -> Result<Vec<usize>> {
        step.log("predicted", batch.iter().sum::<usize>() as f64 / batch.len() as f64);
        step.count("rollouts", batch.len() as u64);
        Ok(batch.into_iter().map(|item| item + 1).collect())
    }
}

/// Every kind of call, on a task with one optimizer that logs `train_loss`.
pub(crate) fn varied<M: Module + 'static>(updates: &mut Updates<Manual<M>>) -> Result<()> {
    use fulmen::rand::RngExt;

    let rows = updates.predict()?;
    for _ in 0..updates.rng().random_range(1..3) {
        let items = Source::items(rows.clone()).transform(|item, rng| Ok(item + rng.random_range(0..5)));
        updates.step_on("", items.collate(|items, _| items))?;
    }
    if updates.logged("train_loss")?.is_some_and(|loss| loss > 0.3) {
        updates.step("")?;
    }
    Ok(())
}
