//! The drawn task as a plain loop over tensors in f32, which uses nothing of the trainer.

use std::collections::BTreeMap;

use fulmen::prelude::*;

use super::plain_loop::{Case, EPOCHS, ITEMS};
use crate::support::drawn::{LORA_SCALE, RATE, Recipe, WIDTH};

pub(super) type Values = BTreeMap<String, Vec<f32>>;
type Weights = BTreeMap<String, Tensor<1>>;

const STATISTICS: [&str; 2] = ["norm.running_mean", "norm.running_var"];

/// How far a tensor has moved, which bounds what rounding can have done to it.
#[derive(Default)]
pub(super) struct Path {
    /// The sum of the largest term of each change, before any cancelled.
    pub(super) length: f32,
    pub(super) changes: usize,
}

pub(super) struct Trained {
    pub(super) values: Values,
    pub(super) paths: BTreeMap<String, Path>,
}

struct Loop<'a> {
    case: &'a Case,
    weights: Weights,
    paths: BTreeMap<String, Path>,
    epoch: u64,
}

pub(super) fn train(case: &Case, initial: &Values) -> Trained {
    let tensor = |values: &Vec<f32>| Tensor::from_floats(values.as_slice(), &Device::flex());
    let weights = initial.iter().map(|(path, values)| (path.clone(), tensor(values))).collect();
    let paths = initial.keys().map(|path| (path.clone(), Path::default())).collect();
    let (mut run, mut average) = (Loop { case, weights, paths, epoch: 0 }, None::<Weights>);
    let items: Vec<_> = (0..ITEMS).collect();
    for epoch in 0..EPOCHS {
        run.epoch = epoch;
        for window in items.chunks(case.batch_size * case.processes * case.accumulation) {
            if let (true, Some(decay)) = (run.step(window), case.average_decay) {
                let old = average.take().unwrap_or_else(|| run.weights.clone());
                let blend = |(path, old): (String, Tensor<1>)| {
                    let new = old * decay + run.weights[&path].clone() * (1.0 - decay);
                    (path, new)
                };
                average = Some(old.into_iter().map(blend).collect());
            }
        }
    }
    let values =
        average.unwrap_or(run.weights).into_iter().map(|(path, it)| (path, it.try_into_vec_as().unwrap()));
    Trained { values: values.collect(), paths: run.paths }
}

/// `count` runs whose lengths differ by at most one, longest first.
fn parts(mut items: &[usize], count: usize) -> Vec<&[usize]> {
    (1..=count).rev().map(|left| items.split_off(..items.len().div_ceil(left)).unwrap()).collect()
}

fn largest(tensor: &Tensor<1>) -> f32 {
    tensor.clone().abs().max().into_scalar()
}

impl Loop<'_> {
    /// The micro-batches of each replica, in order. A pipeline's chunks share one.
    fn replicas<'w>(&self, window: &'w [usize]) -> BTreeMap<(usize, usize), Vec<&'w [usize]>> {
        let (case, mut replicas) = (self.case, BTreeMap::<_, Vec<_>>::new());
        for batch in window.chunks(case.batch_size * case.processes) {
            for (rank, share) in parts(batch, case.processes).into_iter().enumerate() {
                for (index, slice) in
                    parts(share, case.slices).into_iter().filter(|it| !it.is_empty()).enumerate()
                {
                    let device = if case.strategy == "pipeline" { 0 } else { index };
                    replicas.entry((rank, device)).or_default().push(slice);
                }
            }
        }
        replicas
    }

    fn is_late(&self, path: &str) -> bool {
        self.epoch == 0 && self.case.late_part.is_some_and(|part| path.starts_with(part))
    }

    fn trains(&self, path: &str) -> bool {
        let recipe = &self.case.recipe;
        let is_frozen =
            (recipe.is_frozen && path == "input.weight") || (recipe.has_lora && path == "head.weight");
        !is_frozen && !self.is_late(path) && !STATISTICS.contains(&path)
    }

    /// Returns whether any micro-batch counted.
    fn step(&mut self, window: &[usize]) -> bool {
        let weigh = |slice: &[usize]| self.case.recipe.weight(slice).map(|weight| weight as f64);
        let replicas = self.replicas(window);
        let total: f64 = replicas.values().flatten().filter_map(|slice| weigh(slice)).sum();
        let mut sums = Weights::new();
        let mut add = |path: &str, term: Tensor<1>| {
            let sum = sums.remove(path).into_iter().fold(term, |term, sum| term + sum);
            sums.insert(path.to_owned(), sum);
        };
        for slices in replicas.values() {
            let (mut own, mut own_share) = (self.weights.clone(), 0.0);
            for (slice, share) in slices.iter().filter_map(|slice| Some((slice, weigh(slice)? / total))) {
                for (path, gradient) in self.gradients(slice, &mut own) {
                    // A gradient is itself a sum of terms that are about as large as the loss's own.
                    self.paths.get_mut(&path).unwrap().length +=
                        (RATE * share) as f32 * largest(&gradient).max(0.25);
                    add(&path, gradient * share);
                }
                own_share += share;
            }
            STATISTICS
                .iter()
                .for_each(|&path| add(path, (own[path].clone() - self.weights[path].clone()) * own_share));
        }
        if total == 0.0 {
            return false;
        }
        for (path, change) in STATISTICS.map(|path| sums.remove_entry(path).unwrap()) {
            self.weights.insert(path.clone(), self.weights[&path].clone() + change);
        }
        let norm =
            sums.values().map(|sum| sum.clone().square().sum().into_scalar::<f64>()).sum::<f64>().sqrt();
        let rate = RATE * self.case.clip.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0));
        for (path, gradient) in sums {
            self.paths.get_mut(&path).unwrap().changes += 1;
            self.weights.insert(path.clone(), self.weights[&path].clone() - gradient * rate);
        }
        true
    }

    /// One forward and backward pass, which updates the statistics in `replica`.
    fn gradients(&mut self, slice: &[usize], replica: &mut Weights) -> Weights {
        let (recipe, device) = (self.case.recipe, Device::flex().autodiff());
        let leaf = |(path, value): (&String, &Tensor<1>)| {
            (path.clone(), value.clone().autodiff().set_require_grad(self.trains(path)))
        };
        let leaves: Weights = replica.iter().map(leaf).collect();
        let matrix = |path: &str, rows: usize| leaves[path].clone().reshape([rows as i32, -1]);

        let mut x = recipe.inputs(slice, &device);
        if let Some(momentum) = recipe.momentum {
            let mut statistics = STATISTICS.map(|path| matrix(path, 1));
            if !self.is_late("norm") {
                statistics =
                    [x.clone().mean_dim(0), (x.clone() - x.clone().mean_dim(0)).square().mean_dim(0)];
                for (path, batch) in STATISTICS.into_iter().zip(&statistics) {
                    let term = batch.clone().without_autodiff().reshape([WIDTH]) * momentum;
                    let moved = self.paths.get_mut(path).unwrap();
                    (moved.length, moved.changes) = (moved.length + largest(&term), moved.changes + 1);
                    replica.insert(path.to_owned(), replica[path].clone() * (1.0 - momentum) + term);
                }
            }
            let [mean, variance] = statistics;
            x = (x - mean) / (variance + 1e-5).sqrt() * matrix("norm.gamma", 1) + matrix("norm.beta", 1);
        }
        let hidden = matrix(if recipe.is_tied { "input.weight" } else { "hidden.weight" }, WIDTH);
        let mut head = matrix("head.weight", WIDTH);
        if recipe.has_lora {
            head = head
                + matrix("head.weight.lora.a", WIDTH).matmul(matrix("head.weight.lora.b", 2)) * LORA_SCALE;
        }
        let output = x.matmul(matrix("input.weight", WIDTH)).tanh().matmul(hidden).tanh().matmul(head);
        let found = Recipe::loss(output, slice).backward();
        leaves.iter().filter_map(|(path, leaf)| Some((path.clone(), leaf.grad(&found)?))).collect()
    }
}
