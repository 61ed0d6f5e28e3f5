//! A workload in burn-train, as one epoch with the loss logged. It prints a line for each step.

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;
use burn::tensor::ExecutionError;
use burn_train::metric::{Adaptor, LossInput, LossMetric};
use burn_train::{InferenceStep, ItemLazy, Learner, SupervisedTraining, TrainOutput, TrainStep};

use crate::data::{Batch, Dataset};
use crate::model::Model;
use crate::{Job, by_hand};

/// burn-train hands a step nothing but the model and the batch.
static JOB: OnceLock<Job> = OnceLock::new();
static LAST_LOSS: Mutex<Option<Tensor<1>>> = Mutex::new(None);

pub(crate) struct Loss(Tensor<1>);

impl ItemLazy for Loss {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl Adaptor<LossInput> for Loss {
    fn adapt(&self) -> LossInput {
        LossInput::new(self.0.clone())
    }
}

impl TrainStep for Model {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, batch: Batch) -> TrainOutput<Loss> {
        let job = JOB.get().expect("it is set before training");
        let loss = self.loss(batch, job.layers);
        let output = TrainOutput::new(self, loss.backward(), Loss(loss.without_autodiff()));
        *LAST_LOSS.lock().expect("nothing panics while it holds the lock") = Some(output.item.0.clone());
        job.end_step();
        output
    }
}

/// burn-train must validate, so it gets one item and does nothing with it.
impl InferenceStep for Model {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, _: Batch) -> Loss {
        Loss(Tensor::zeros([1], &Device::flex()))
    }
}

struct Collate(Arc<Dataset>);

impl Batcher<usize, Batch> for Collate {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Batch {
        self.0.collate(&items, device)
    }
}

/// Returns the last loss.
pub(crate) fn train(job: &Job) -> Result<f64> {
    let (job, root) = (JOB.get_or_init(|| job.clone()), tempfile::tempdir()?);
    let (workload, device) = (job.workload, Device::flex().autodiff());
    let loader = |items: usize| {
        let builder = DataLoaderBuilder::new(Collate(job.data.clone())).batch_size(workload.batch_size());
        builder.shuffle(0).set_device(device.clone()).build(InMemDataset::new((0..items).collect()))
    };
    let model = Model::new(workload, &job.data, &device);
    let outcome = SupervisedTraining::new(root.path(), loader(job.steps * workload.batch_size()), loader(1))
        .metric_train_numeric(LossMetric::new())
        .with_application_logger(None)
        .launch(Learner::new(model, by_hand::optimizer(workload), workload.learning_rate()));
    if let Some(error) = outcome.error {
        bail!("burn-train failed: {error}");
    }
    Ok(LAST_LOSS.lock().expect("training is over").take().context("burn-train ran no step")?.into_scalar())
}
