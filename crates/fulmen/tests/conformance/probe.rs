//! The recorder's probe: it counts batches, notes when validation runs, and logs a scripted score.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::module::Param;
use fulmen::Pass;
use fulmen::prelude::*;

#[derive(Default)]
pub(crate) struct Probe {
    pub(crate) scores: Vec<f64>,
    pub(crate) train_batches: AtomicU64,
    pub(crate) val_batches: AtomicU64,
    pub(crate) validated_at_steps: Vec<u64>,
}

pub(crate) fn loader(items: usize, batch_size: usize) -> DataLoader<()> {
    Source::items(vec![(); items]).collate(|_, _| ()).batch_size(batch_size)
}

impl Task for Probe {
    type Model = Param<Tensor<1>>;
    type Batch = ();

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok(Param::from_data([0.0], device))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(0.01))
    }

    fn training_step(&self, weight: &Self::Model, (): (), _: &mut Step) -> Result<Loss> {
        self.train_batches.fetch_add(1, Relaxed);
        Ok(weight.val().sum().into())
    }

    fn validation_step(&self, _: &Self::Model, (): (), step: &mut Step) -> Result<()> {
        self.val_batches.fetch_add(1, Relaxed);
        if let Some(&score) = self.scores.get(step.progress().epoch() as usize) {
            step.log("score", score);
        }
        Ok(())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Probe {
    fn on_evaluation_start(&mut self, ctx: &mut Context, _: &Pass) -> Result<()> {
        self.validated_at_steps.push(ctx.progress().global_step());
        Ok(())
    }
}
