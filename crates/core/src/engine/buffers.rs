//! Tracks one replica's buffers through the rounds of a step.
//!
//! A skipped micro-batch must not change them. And under a mixed precision, a batch-norm statistic
//! must not be updated in 16 bits, where `0.99 * old + 0.01 * new` is often `old` again. So the replica's
//! statistics start each round at 0 and collect only the new terms, and the old one decays here in f32.

use std::collections::BTreeMap;

use burn::tensor::{FloatDType, Tensor};

use crate::model::Model;
use crate::precision::{Precision, recast, widen};
use crate::{Parameter, Tensors};

/// What a replica's batch-norm statistics are at the start of a round.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Statistics {
    Zero,
    /// Their real values in 16 bits, for a step that reads them.
    Rounded,
}

pub(super) struct Buffers {
    /// Their values after the last round that was kept.
    pub(super) values: Tensors,
    dtype: FloatDType,
    start: Statistics,
}

impl Buffers {
    pub(super) fn of(replica: &mut Model, model: &Model, precision: Precision, counts_norms: bool) -> Self {
        let mut values = replica.tensors(Parameter::is_buffer);
        if counts_norms || precision.compute_dtype() != precision.weight_dtype() {
            replica.count_norm_calls();
            let mut exact = model.tensors(Parameter::is_buffer);
            for index in statistics(replica).into_keys() {
                let pair = exact.values[index].take().zip(values.values[index].take());
                values.values[index] = pair.map(|(exact, rounded)| exact.to_device(&rounded.device()));
            }
        }
        Self { values, dtype: precision.compute_dtype(), start: Statistics::Zero }
    }

    pub(super) fn begin_round(&mut self, replica: &mut Model, start: Statistics) {
        self.start = start;
        let statistics = statistics(replica);
        if statistics.is_empty() {
            return;
        }
        let mut first = Tensors::empty(replica.layout().clone());
        for index in statistics.into_keys() {
            let value = self.value(index);
            first.values[index] = Some(if start == Statistics::Zero { value.zeros_like() } else { value });
        }
        replica.reset_buffers(&first);
    }

    pub(super) fn keep_round(&mut self, replica: &Model) {
        let mut after = replica.tensors(Parameter::is_buffer);
        for (index, decay) in statistics(replica) {
            let old = self.value(index);
            let rest_of_old = match self.start {
                Statistics::Zero => old.mul_scalar(decay),
                Statistics::Rounded => old.clone() - widen(recast(old, self.dtype)),
            };
            after.add(index, rest_of_old);
        }
        self.values = after;
    }

    pub(super) fn undo_round(&self, replica: &mut Model) {
        replica.reset_buffers(&self.values);
    }

    fn value(&self, index: usize) -> Tensor<1> {
        self.values.values[index].clone().expect("a statistic is a buffer")
    }
}

/// The index of each counted batch-norm layer's statistics, with the factor by which this round's calls decay them.
fn statistics(replica: &Model) -> BTreeMap<usize, f64> {
    let of_layers = replica.norm_calls().flat_map(|(norm, calls)| {
        norm.statistics().map(|path| (path, (1.0 - norm.momentum).powi(calls.updates())))
    });
    let layout = replica.layout();
    let indexed = of_layers.filter_map(|(path, decay)| Some((layout.index_of(&path)?, decay)));
    indexed.filter(|(index, _)| layout.parameters[*index].is_buffer()).collect()
}
