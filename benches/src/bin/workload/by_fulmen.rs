//! A workload through `fit`.

use fulmen::StepReport;
use fulmen::options::ClipAlgorithm;
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;

use crate::data::Batch;
use crate::model::Model;
use crate::{Arguments, Job, WARMUP, Workload};

struct Timed {
    job: Job,
    is_first_rank: bool,
}

impl Task for Timed {
    type Model = Model;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Model> {
        Ok(Model::new(self.job.workload, &self.job.data, device))
    }

    fn configure_optimizers(&self, _: &Model, _: &Plan) -> Result<Optimization> {
        let optimizer = match self.job.workload {
            Workload::Overhead => Optimization::sgd,
            Workload::Fairscale => Optimization::adam,
            _ => Optimization::adamw,
        };
        Ok(optimizer(self.job.workload.learning_rate()))
    }

    fn training_step(&self, model: &Model, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = model.loss(batch, self.job.layers);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Timed {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        // A device may run behind the host.
        if [WARMUP, self.job.steps].contains(&(ctx.progress().global_step() as usize)) {
            ctx.device().sync()?;
        }
        self.job.end_step();
        self.is_first_rank = ctx.is_global_zero();
        Ok(())
    }
}

/// The first rank gets the last loss.
pub(crate) fn train(job: &Job, arguments: &Arguments) -> Result<Option<f64>> {
    let (root, data) = (tempfile::tempdir()?, job.data.clone());
    let items = Source::from_fn(data.len() * usize::from(arguments.repeat_data), Ok);
    let loader = items.collate(move |items, device| data.collate(&items, device)).shuffle().drop_last(true);
    let mut builder = timed_trainer(root.path())
        .accelerator(&arguments.accelerator)
        .strategy(&arguments.strategy)
        .devices(arguments.devices)
        .global_batch_size(job.workload.batch_size())
        .max_steps(job.steps as u64);
    if job.workload == Workload::Fairscale {
        builder = builder.gradient_clip_val(Workload::CLIP).gradient_clip_algorithm(ClipAlgorithm::Value);
    }
    let fitted = builder.build()?.fit(Timed { job: job.clone(), is_first_rank: false }, loader)?;
    Ok(fitted.task.is_first_rank.then(|| fitted.metrics["train_loss"]))
}
