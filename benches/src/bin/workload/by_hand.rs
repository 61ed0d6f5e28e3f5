//! A workload in a hand-written burn loop, which reuses one batch and logs nothing.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{AdamConfig, AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;

use crate::model::Model;
use crate::{Job, Workload};

/// burn's own, with PyTorch's settings.
pub(crate) fn optimizer(workload: Workload) -> ModuleOptimizer {
    let clipping = Some(GradientClippingConfig::Value(Workload::CLIP as f32));
    match workload {
        Workload::Overhead => SgdConfig::new().init(),
        Workload::Fairscale => AdamConfig::new().with_epsilon(1e-8).with_grad_clipping(clipping).init(),
        _ => AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01).init(),
    }
}

/// Returns the last loss.
pub(crate) fn train(job: &Job) -> f64 {
    let device = Device::flex().autodiff();
    let batch = job.data.collate(&Vec::from_iter(0..job.workload.batch_size()), &device);
    let (mut model, mut optimizer) = (Model::new(job.workload, &job.data, &device), optimizer(job.workload));
    let mut loss = Tensor::zeros([1], &device);
    for _ in 0..job.steps {
        loss = model.loss(batch.clone(), job.layers);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(job.workload.learning_rate(), model, gradients);
        job.end_step();
    }
    loss.into_scalar()
}
