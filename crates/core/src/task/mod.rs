//! What a user writes: how to build the model, and what one step computes.

mod updates;

use std::any::Any;

use anyhow::{Result, bail};
use burn::module::Module;
use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use updates::Updates;
pub(crate) use updates::{Driver, Optimize};

use crate::data::AnyBatch;
use crate::engine::AnyTask;
use crate::model::AnyModule;
use crate::pipeline::{AnyStages, Stages};
use crate::predictions::{Row, Rows};
use crate::{Callback, Companions, Loss, Optimization, Plan, Stage, Step, codec};

/// A training recipe. The model stays a plain burn module that knows nothing of Fulmen.
///
/// A step sees one *micro-batch* of a global batch, and several micro-batches may run at once on different
/// devices, so steps take `&self` and report through their [`Step`].
#[allow(unused_variables)]
#[doc(alias = "LightningModule")]
pub trait Task: Send + Sync + 'static {
    /// The model that is trained and saved.
    type Model: Module + 'static;
    /// What a loader collates a micro-batch's items into.
    #[doc(alias = "micro_batch")]
    type Batch: Send + 'static;

    /// Builds the model. The device is seeded, so the initial weights follow from the `seed` option.
    fn configure_model(&self, device: &Device) -> Result<Self::Model>;

    /// Builds the model for a checkpoint that replaces all of its weights. The default is
    /// [`configure_model`](Self::configure_model); leave out the pretrained weights here, and a resumed run
    /// need not even download them.
    fn configure_architecture(&self, device: &Device) -> Result<Self::Model> {
        self.configure_model(device)
    }

    /// Builds frozen modules that steps need, such as a teacher. It is called for each device, and
    /// the modules are never trained or saved.
    fn configure_companions(&self, device: &Device, companions: &mut Companions) -> Result<()> {
        Ok(())
    }

    /// Describes the forward pass as a sequence of [stages](crate::pipeline), which the `pipeline` strategy
    /// needs. The steps then get its result from [`Step::run_stages`].
    fn configure_stages(&self, model: &Self::Model) -> Option<Stages<Self::Model, Self::Batch>> {
        None
    }

    /// Chooses the optimizer, its parameter groups and its schedules.
    fn configure_optimizers(&self, model: &Self::Model, plan: &Plan) -> Result<Optimization>;

    /// Computes the mean loss of one micro-batch.
    fn training_step(&self, model: &Self::Model, batch: Self::Batch, step: &mut Step) -> Result<Loss>;

    /// Makes the [updates](Updates) of one global batch. The default steps each optimizer once, in order.
    /// Implement it to decide which optimizers step, how often and on what.
    #[doc(alias("automatic_optimization", "manual_optimization", "manual_backward"))]
    fn optimize(updates: &mut Updates<Self>) -> Result<()>
    where
        Self: Sized,
    {
        Ok(updates.step_each_phase()?)
    }

    /// Logs one micro-batch's validation metrics, with dropout and autodiff off.
    fn validation_step(&self, model: &Self::Model, batch: Self::Batch, step: &mut Step) -> Result<()> {
        bail!("the task does not implement `validation_step`; implement it, or give no {} data", step.stage())
    }

    /// Logs one micro-batch's test metrics. The default runs `validation_step` and renames its `val_*`
    /// metrics to `test_*`.
    fn test_step(&self, model: &Self::Model, batch: Self::Batch, step: &mut Step) -> Result<()> {
        self.validation_step(model, batch, step)?;
        step.rename_prefix("val_", "test_");
        Ok(())
    }

    /// The task's own hooks and saved state: implement [`Callback`] and return `Some(self)`. They run
    /// before the trainer's callbacks.
    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        None
    }
}

/// A task that can [`predict`](crate::Trainer::predict).
pub trait Predict: Task {
    /// One row of output. It is serialized to reach other ranks and prediction writers.
    type Output: Serialize + DeserializeOwned + Send + 'static;

    /// Computes one micro-batch's rows, usually one for each item.
    fn predict_step(
        &self,
        model: &Self::Model,
        batch: Self::Batch,
        step: &mut Step,
    ) -> Result<Vec<Self::Output>>;
}

/// A task without its types, as the loop sees it.
pub(crate) trait TaskWithHooks: AnyTask {
    fn hooks(&mut self) -> Option<&mut dyn Callback>;
    fn optimize(&self) -> Optimize;
}

type Predictor<T> = fn(&T, &<T as Task>::Model, <T as Task>::Batch, &mut Step) -> Result<Rows>;

pub(crate) struct Erased<T: Task> {
    pub(crate) task: T,
    predict: Predictor<T>,
    decode: fn(&[u8]) -> Result<Box<dyn Row>>,
}

impl<T: Task> Erased<T> {
    pub(crate) fn new(task: T) -> Self {
        Self {
            task,
            predict: |_, _, _, _| bail!("the task does not predict"),
            decode: |_| bail!("the task has no rows"),
        }
    }

    pub(crate) fn predicting(task: T) -> Self
    where
        T: Predict,
    {
        let mut erased = Self::new(task);
        erased.enable_prediction();
        erased
    }

    fn enable_prediction(&mut self)
    where
        T: Predict,
    {
        self.predict = |task, model, batch, step| {
            Ok(task.predict_step(model, batch, step)?.into_iter().map(|row| Box::new(row) as _).collect())
        };
        self.decode = |bytes| Ok(Box::new(codec::from_bytes::<T::Output>(bytes)?));
    }

    fn typed(model: &dyn AnyModule) -> &T::Model {
        (model as &dyn Any).downcast_ref().expect("the model keeps the task's type")
    }

    fn unbox(batch: AnyBatch) -> T::Batch {
        *batch.downcast().expect("the trainer only accepts loaders of the task's batch type")
    }
}

impl<T: Task> AnyTask for Erased<T> {
    fn model(&self, device: &Device) -> Result<Box<dyn AnyModule>> {
        Ok(Box::new(self.task.configure_model(device)?))
    }

    fn architecture(&self, device: &Device) -> Result<Box<dyn AnyModule>> {
        Ok(Box::new(self.task.configure_architecture(device)?))
    }

    fn companions(&self, device: &Device, companions: &mut Companions) -> Result<()> {
        self.task.configure_companions(device, companions)
    }

    fn stages(&self, model: &dyn AnyModule) -> Option<AnyStages> {
        self.task.configure_stages(Self::typed(model)).map(|stages| stages.erased)
    }

    fn optimization(&self, model: &dyn AnyModule, plan: &Plan) -> Result<Optimization> {
        self.task.configure_optimizers(Self::typed(model), plan)
    }

    fn train(&self, model: &dyn AnyModule, batch: AnyBatch, step: &mut Step) -> Result<Loss> {
        self.task.training_step(Self::typed(model), Self::unbox(batch), step)
    }

    fn evaluate(&self, model: &dyn AnyModule, batch: AnyBatch, step: &mut Step) -> Result<Rows> {
        let (model, batch) = (Self::typed(model), Self::unbox(batch));
        match step.stage() {
            Stage::Predict => return (self.predict)(&self.task, model, batch, step),
            Stage::Test => self.task.test_step(model, batch, step)?,
            _ => self.task.validation_step(model, batch, step)?,
        }
        Ok(Rows::new())
    }

    fn decode_row(&self, bytes: &[u8]) -> Result<Box<dyn Row>> {
        (self.decode)(bytes)
    }
}

impl<T: Task> TaskWithHooks for Erased<T> {
    fn hooks(&mut self) -> Option<&mut dyn Callback> {
        self.task.as_callback()
    }

    fn optimize(&self) -> Optimize {
        |driver| T::optimize(&mut Updates::new(driver))
    }
}
