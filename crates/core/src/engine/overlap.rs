//! Hands buckets of gradients to the coordinator while the backward pass is still running.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::Tensor;
use fulmen_autodiff::internal::{Delivery, Erased, flat};

use crate::comm::Coordinator;
use crate::{Parameter, Tensors};

/// One phase's buckets, for one global batch.
pub(super) struct Overlap {
    coordinator: Arc<Coordinator>,
    /// The parameters of each.
    buckets: Vec<Vec<usize>>,
    bucket_of: BTreeMap<usize, usize>,
    /// The parameter of each leaf that reports its gradient.
    watched: Vec<usize>,
    timing: Timing,
    round: Mutex<Round>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    /// The backward pass goes on while a bucket is summed.
    Beside,
    /// It waits for each.
    InTurn,
    /// All are kept for the sum that follows the pass.
    Afterwards,
}

#[derive(Default)]
struct Round {
    /// For each bucket, the deliveries still to come. There is no count once it has been offered.
    awaited: Vec<Option<usize>>,
    /// By bucket, device and leaf, which is the order that gradients are added in without buckets.
    delivered: BTreeMap<(usize, usize, usize), Tensor<1>>,
    /// During the backward pass, each device's sums of the earlier rounds.
    sums: Vec<Tensors>,
}

/// Buckets of about `most_bytes` in f32. A backward pass mostly meets the parameters in reverse.
pub(super) fn buckets_of(
    parameters: &[Parameter],
    wanted: impl Fn(usize) -> bool,
    most_bytes: usize,
) -> Vec<Vec<usize>> {
    let indices = Vec::from_iter((0..parameters.len()).rev().filter(|&index| wanted(index)));
    let bytes = indices.iter().map(|&index| parameters[index].elements() * size_of::<f32>());
    fulmen_fused::buckets(bytes, most_bytes).into_iter().map(|bucket| indices[bucket].to_vec()).collect()
}

impl Overlap {
    pub(super) fn new(
        coordinator: Arc<Coordinator>,
        mut buckets: Vec<Vec<usize>>,
        watched: Vec<usize>,
        timing: Timing,
    ) -> Self {
        let places = buckets
            .iter()
            .enumerate()
            .flat_map(|(bucket, members)| members.iter().map(move |&it| (it, bucket)));
        let mut bucket_of: BTreeMap<_, _> = places.collect();
        bucket_of = watched
            .iter()
            .filter_map(|index| bucket_of.get_key_value(index))
            .map(|(&a, &b)| (a, b))
            .collect();
        buckets.iter_mut().for_each(|members| members.retain(|index| bucket_of.contains_key(index)));
        Self { coordinator, buckets, bucket_of, watched, timing, round: Mutex::default() }
    }

    fn round(&self) -> MutexGuard<'_, Round> {
        self.round.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn begin_forward(&self) {
        *self.round() = Round { awaited: vec![Some(0); self.buckets.len()], ..Round::default() };
    }

    pub(super) fn expect(self: &Arc<Self>, device: usize, leaf: usize) -> Delivery {
        let (this, bucket) = (self.clone(), self.bucket_of[&self.watched[leaf]]);
        self.round().awaited[bucket].iter_mut().for_each(|count| *count += 1);
        Box::new(move |gradient| this.deliver((bucket, device, leaf), gradient))
    }

    fn deliver(&self, key @ (bucket, ..): (usize, usize, usize), gradient: Option<Erased>) {
        let mut round = self.round();
        if let Some(gradient) = gradient {
            let sum = round.delivered.remove(&key).into_iter().fold(flat(gradient), |new, old| old + new);
            round.delivered.insert(key, sum);
        }
        round.awaited[bucket].iter_mut().for_each(|count| *count -= 1);
        if round.awaited[bucket] == Some(0) && !round.sums.is_empty() {
            self.offer(&mut round, |index, _| index == bucket);
        }
    }

    /// Takes the buckets' parameters out of each device's `sums`.
    pub(super) fn begin_backward<'a>(&self, sums: impl Iterator<Item = &'a mut Tensors>) {
        let (mut round, members) = (self.round(), self.buckets.concat());
        round.sums = sums.map(|sum| sum.split_off(&members)).collect();
        self.offer(&mut round, |_, awaited| awaited == 0);
    }

    /// Offers the buckets that are still open, since the loss need not depend on all that the step has used. It
    /// gives back what has been kept.
    pub(super) fn end_backward(&self) -> Vec<Tensors> {
        let mut round = self.round();
        self.offer(&mut round, |_, _| true);
        std::mem::take(&mut round.sums)
    }

    /// `is_due` takes a bucket and the deliveries that it lacks.
    fn offer(&self, round: &mut Round, is_due: impl Fn(usize, usize) -> bool) {
        let mut offers = Vec::new();
        for (bucket, members) in self.buckets.iter().enumerate() {
            if round.awaited[bucket].take_if(|awaited| is_due(bucket, *awaited)).is_none() {
                continue;
            }
            let mut gradients = vec![Vec::new(); round.sums.len()];
            for ((_, device, leaf), gradient) in
                round.delivered.extract_if((bucket, 0, 0)..(bucket + 1, 0, 0), |_, _| true)
            {
                gradients[device].push((self.watched[leaf], gradient));
            }
            round.sums.iter_mut().zip(gradients).for_each(|(sum, gradients)| sum.add_each(gradients));
            if self.timing != Timing::Afterwards {
                let mut sums: Vec<_> = round.sums.iter_mut().map(|sum| sum.split_off(members)).collect();
                // The coordinator's thread has no cores of its own to widen them with.
                sums.iter_mut().for_each(Tensors::finish_deferred);
                offers.push((bucket, sums));
            }
        }
        if !offers.is_empty() {
            self.coordinator.offer(offers, self.timing == Timing::InTurn);
        }
    }
}
