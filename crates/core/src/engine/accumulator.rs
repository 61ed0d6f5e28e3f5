//! One phase's replicas of the model, and the sums of gradients that their micro-batches add up to.

use std::sync::Arc;

use anyhow::ensure;
use burn::tensor::{Device, Tensor};
use fulmen_autodiff::internal::Tape;

use super::buffers::{Buffers, Statistics};
use super::overlap::Overlap;
use crate::error::Result;
use crate::model::Model;
use crate::precision::{Precision, widen};
use crate::update_kernels::UpdateKernels;
use crate::{Loss, Parameter, Tensors};

/// The mean loss of a micro-batch that was not skipped, and how much it counts.
#[derive(Clone)]
pub(crate) struct WeightedLoss {
    pub(crate) mean: Tensor<1>,
    pub(crate) weight: f64,
}

impl WeightedLoss {
    /// Checks what the task returned for a micro-batch of so many `items`.
    pub(super) fn of(Loss { mean, count }: Loss, items: usize) -> anyhow::Result<Option<Self>> {
        let Some(mean) = mean else { return Ok(None) };
        let [elements] = mean.dims();
        ensure!(elements == 1, "the loss has {elements} elements; return their mean");
        ensure!(
            mean.is_tracked(),
            "the loss depends on no trainable parameter; unfreeze some, or return `Loss::skip()`"
        );
        Ok(Some(Self { mean: widen(mean), weight: count.unwrap_or(items) as f64 }))
    }

    /// What the backward pass starts from.
    pub(super) fn scaled(self, divisor: f64) -> Tensor<1> {
        if self.weight == divisor { self.mean } else { self.mean.mul_scalar(self.weight / divisor) }
    }
}

/// How losses are scaled before their backward passes.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    /// A guess at the weight of the whole global batch, which is known only after the backward passes. When it is
    /// right, the sum of the gradients is already their mean, and needs no further pass.
    pub(super) expected_weight: f64,
    pub(super) loss_scale: f64,
    /// Whether the global batch is one micro-batch, whose forward pass then gives the exact weight.
    pub(super) is_one_micro_batch: bool,
}

impl Scaling {
    /// Each loss is multiplied by its weight, and divided by this.
    pub(super) fn divisor(self) -> f64 {
        self.expected_weight / self.loss_scale
    }
}

pub(crate) struct Accumulator {
    pub(super) replicas: Vec<Model>,
    /// One for each replica.
    pub(super) sums: Vec<ReplicaSum>,
    pub(super) scaling: Scaling,
    /// One for each replica, unless the model has no buffers.
    buffers: Vec<Buffers>,
    before: Option<BuffersBefore>,
    /// Counting the one that is running.
    pub(super) rounds_left: usize,
    overlap: Option<Arc<Overlap>>,
    /// The replicas without their intercepts, while those can be done without.
    plain: Vec<Model>,
    has_given_up_overlap: bool,
    /// What each forward pass of the round has left for its backward pass.
    pub(super) tapes: Vec<Tape>,
}

pub(super) struct ReplicaSum {
    pub(super) gradients: Tensors,
    pub(super) weight: f64,
}

/// The buffers at the start of the phase.
struct BuffersBefore {
    of_model: Tensors,
    /// The same in the replicas' precision.
    of_replicas: Tensors,
}

/// What a process has accumulated in one phase.
pub(super) struct Accumulated {
    /// One for each replica. The first also holds the weighted changes to the buffers, which are averaged as
    /// gradients are. Averaging the changes, and not the values, keeps an untouched buffer exactly as it was.
    pub(super) sums: Vec<Tensors>,
    pub(super) weight: f64,
    pub(super) scaling: Scaling,
    /// The model's buffers, to which the mean changes are to be added.
    pub(super) buffers: Option<Tensors>,
    pub(super) has_given_up_overlap: bool,
}

impl Accumulator {
    pub(super) fn new(
        model: &Model,
        mut replicas: Vec<Model>,
        counts_norms: bool,
        precision: Precision,
        scaling: Scaling,
    ) -> Self {
        replicas.iter_mut().for_each(Model::intercept_adapters);
        let with_buffers = replicas.iter_mut().filter(|replica| replica.layout().has_buffers());
        let buffers: Vec<_> =
            with_buffers.map(|replica| Buffers::of(replica, model, precision, counts_norms)).collect();
        let before = buffers.first().map(|first| BuffersBefore {
            of_model: model.tensors(Parameter::is_buffer),
            of_replicas: first.values.clone(),
        });
        let empty = |_| ReplicaSum { gradients: Tensors::empty(model.layout().clone()), weight: 0.0 };
        let sums = replicas.iter().map(empty).collect();
        Self {
            sums,
            replicas,
            scaling,
            buffers,
            before,
            rounds_left: 0,
            overlap: None,
            plain: Vec::new(),
            has_given_up_overlap: false,
            tapes: Vec::new(),
        }
    }

    /// Makes the replicas report their gradients. `overlap` is given the parameter of each leaf that does.
    pub(super) fn with_overlap(mut self, overlap: impl FnOnce(Vec<usize>) -> Overlap) -> Self {
        self.plain =
            self.replicas.iter().filter(|replica| replica.part().is_none()).map(Model::shared).collect();
        self.replicas.iter_mut().for_each(Model::intercept);
        let watched = self.replicas[0].intercepted_leaves().into_iter().map(|(_, parameter)| parameter);
        Self { overlap: Some(Arc::new(overlap(watched.collect()))), ..self }
    }

    /// Undoes the round, and takes the intercepts off the replicas, unless they have none or need them.
    pub(super) fn give_up_overlap(&mut self) -> bool {
        if self.plain.is_empty() {
            return false;
        }
        self.replicas
            .iter_mut()
            .zip(self.plain.drain(..))
            .for_each(|(replica, plain)| replica.revert_to(plain));
        (self.overlap, self.has_given_up_overlap) = (None, true);
        self.end_round(|_| false);
        true
    }

    /// There is one if the running round's gradients are summed beside its backward pass. Whole gradients can be
    /// accumulated until the last round, and a sharded model has no room for them.
    pub(super) fn overlap(&self) -> Option<Arc<Overlap>> {
        self.overlap.clone().filter(|_| self.rounds_left == 1 || self.replicas[0].part().is_some())
    }

    pub(crate) fn gradients(&self) -> impl Iterator<Item = &Tensor<1>> {
        self.sums.iter().flat_map(|sum| sum.gradients.iter()).map(|(_, gradient)| gradient)
    }

    pub(super) fn with_kernels(mut self, kernels: &Option<Arc<dyn UpdateKernels>>) -> Self {
        self.sums.iter_mut().for_each(|sum| sum.gradients.use_kernels(kernels.clone()));
        self
    }

    /// For a job's only replica, if that updates the model's own buffers. There is then nothing to average.
    pub(super) fn without_averaging_buffers(self) -> Self {
        Self { before: None, ..self }
    }

    /// Runs the forward passes of a round. They run again if they turn out to read the batch-norm statistics.
    pub(super) fn begin_round<T>(&mut self, mut forward: impl FnMut(&mut [Model]) -> Result<T>) -> Result<T> {
        let mut starting_from = |this: &mut Self, statistics| {
            let pairs = this.buffers.iter_mut().zip(&mut this.replicas);
            pairs.for_each(|(buffers, replica)| buffers.begin_round(replica, statistics));
            forward(&mut this.replicas)
        };
        let outcome = starting_from(self, Statistics::Zero);
        if self.replicas.iter().all(Model::has_only_updated_norms) {
            return outcome;
        }
        drop(outcome);
        self.end_round(|_| false);
        starting_from(self, Statistics::Rounded)
    }

    /// Keeps or undoes what the round did to each replica's buffers.
    pub(super) fn end_round(&mut self, is_kept: impl Fn(usize) -> bool) {
        for (index, (buffers, replica)) in self.buffers.iter_mut().zip(&mut self.replicas).enumerate() {
            if is_kept(index) { buffers.keep_round(replica) } else { buffers.undo_round(replica) }
        }
    }

    /// Drops the replicas, which share the model's storage, so that the update can work in place.
    pub(super) fn finish(self, first_device: &Device) -> Accumulated {
        let Self { sums, scaling, buffers, before, has_given_up_overlap, .. } = self;
        let (mut sums, weights): (Vec<_>, Vec<_>) =
            sums.into_iter().map(|it| (it.gradients, it.weight)).unzip();
        if let Some(before) = &before {
            for (index, (after, &weight)) in buffers.into_iter().zip(&weights).enumerate() {
                let pairs = after.values.into_present().zip(before.of_replicas.clone().into_present());
                for ((buffer, after), (_, before)) in pairs.filter(|_| weight > 0.0) {
                    let after = if index == 0 { after } else { after.to_device(first_device) };
                    sums[0].add(buffer, (after - before).mul_scalar(weight / scaling.divisor()));
                }
            }
        }
        Accumulated {
            sums,
            weight: weights.iter().sum(),
            scaling,
            buffers: before.map(|it| it.of_model),
            has_given_up_overlap,
        }
    }
}
