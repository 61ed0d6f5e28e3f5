//! A model's last linear layer together with its loss.

use burn::nn::Linear;
use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::{FloatDType, Int, Tensor};

use super::linear;
use crate::fresh::{Fresh, Part};
use crate::graph::{Input, Values, record};
use crate::matrix::{Matrix, Packed, Target, rows_in_task};
use crate::threads;
use crate::vector::{self, softmax, vectorized};

/// The logits that exist at one time, unless a few rows are already more.
const LOGITS_AT_ONCE: usize = 1 << 21;
const LEAST_ROWS_AT_ONCE: usize = 96;
const CLASSES_IN_TASK: usize = 256;

/// The mean cross-entropy of `layer.forward(x)` against the classes in `targets`, in f32.
///
/// On the CPU the logits are never held whole: each block of rows gives its loss and its gradients, and is dropped.
pub fn linear_cross_entropy(layer: &Linear, x: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    try_tuned(layer, &x, &targets).unwrap_or_else(|| {
        CrossEntropyLoss::new(None, &x.device()).forward(layer.forward(x).cast(FloatDType::F32), targets)
    })
}

fn try_tuned(layer: &Linear, x: &Tensor<2>, targets: &Tensor<1, Int>) -> Option<Tensor<1>> {
    let (inputs, [rows, width], [_, classes]) = (linear::inputs(layer, x)?, x.dims(), layer.weight.dims());
    let is_a_class = |target: i64| usize::try_from(target).ok().filter(|&target| target < classes);
    let targets = targets.to_data().iter().map(is_a_class).collect::<Option<Vec<_>>>();
    let targets = targets.filter(|targets| targets.len() == rows)?;
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);

    let weight = Matrix::new(&weight, classes);
    let backward = wants_x.then(|| Packed::new(weight.transposed()));
    let head = Head { forward: Packed::new(weight), backward, bias: &bias, width, share: 1.0 / rows as f32 };
    let block = rows.div_ceil(rows.div_ceil((LOGITS_AT_ONCE / classes).max(LEAST_ROWS_AT_ONCE)));
    let (mut for_x, mut loss) = (vec![0.0; x.len()], 0.0);
    let mut for_layer = (wants_weight || wants_bias).then(|| LayerGradient::new(width, classes));
    for ((x, for_x), targets) in
        x.chunks(block * width).zip(for_x.chunks_mut(block * width)).zip(targets.chunks(block))
    {
        let mut logits = Fresh::new(targets.len() * classes);
        let height = rows_in_task(targets.len(), width * classes);
        let tasks = logits.parts(height * classes).zip(for_x.chunks_mut(height * width));
        let losses = threads::map(tasks, |task, (logits, for_x)| {
            head.score(&x[task * height * width..][..for_x.len()], &targets[task * height..], logits, for_x)
        });
        loss += losses.into_iter().flatten().map(f64::from).sum::<f64>();
        if let Some(for_layer) = &mut for_layer {
            for_layer.add(x, &logits.into_vec());
        }
    }

    Some(record(inputs, (vec![(loss / rows as f64) as f32], [1]), move |gradient| {
        let [for_weight, for_bias] = for_layer.map_or([None, None], |sums| sums.split().map(Some));
        [Some(for_x), for_weight, for_bias].map(|found| {
            let mut found = found?;
            vector::scale(&mut found, gradient[0]);
            Some(Values::from(found))
        })
    }))
}

struct Head<'a> {
    forward: Packed,
    /// The transposed weight, if the input wants a gradient.
    backward: Option<Packed>,
    bias: &'a [f32],
    width: usize,
    /// Each row's weight in the mean.
    share: f32,
}

impl Head<'_> {
    /// Returns each row's loss, and leaves the mean's gradients in `logits` and `for_x`.
    fn score(&self, x: &[f32], targets: &[usize], logits: Part<f32>, for_x: &mut [f32]) -> Vec<f32> {
        let (classes, mut losses) = (self.bias.len(), Vec::new());
        let logits = self.forward.write_product(Matrix::new(x, self.width), self.bias, logits);
        vectorized(
            #[inline(always)]
            || {
                for (row, &target) in logits.chunks_mut(classes).zip(targets) {
                    let chosen = row[target];
                    losses.push(softmax(row, self.share) - chosen);
                    row[target] -= self.share;
                }
            },
        );
        if let Some(backward) = &self.backward {
            backward.add_product(Matrix::new(logits, classes), Target::new(for_x, self.width));
        }
        losses
    }
}

/// The weight's gradient with the bias's as a last row, cut into columns so that each task has its own.
struct LayerGradient {
    parts: Vec<Vec<f32>>,
    width: usize,
    classes: usize,
}

impl LayerGradient {
    fn new(width: usize, classes: usize) -> Self {
        let part = |first: usize| vec![0.0; (width + 1) * CLASSES_IN_TASK.min(classes - first)];
        Self { parts: (0..classes).step_by(CLASSES_IN_TASK).map(part).collect(), width, classes }
    }

    fn add(&mut self, x: &[f32], for_logits: &[f32]) {
        let Self { width, classes, .. } = *self;
        let rows = x.len() / width;
        // The bias is the weight of an input that is always 1.
        let column = |column: usize| x[column..].iter().step_by(width).copied();
        let inputs: Vec<_> = (0..width).flat_map(column).chain(std::iter::repeat_n(1.0, rows)).collect();
        threads::map(self.parts.iter_mut(), |task, part| {
            let (first, count) = (task * CLASSES_IN_TASK, part.len() / (width + 1));
            Packed::new(Matrix::new(for_logits, classes).columns(first..first + count))
                .add_product(Matrix::new(&inputs, rows), Target::new(part, count));
        });
    }

    fn split(self) -> [Vec<f32>; 2] {
        let rows = |rows: std::ops::Range<usize>| {
            let mut whole = Vec::with_capacity(rows.len() * self.classes);
            for (row, part) in rows.flat_map(|row| self.parts.iter().map(move |part| (row, part))) {
                let count = part.len() / (self.width + 1);
                whole.extend_from_slice(&part[row * count..][..count]);
            }
            whole
        };
        [rows(0..self.width), rows(self.width..self.width + 1)]
    }
}
