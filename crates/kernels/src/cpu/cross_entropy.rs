//! Cross-entropy over logits that are a sum of products: one for the weight, and one for its adapter.
//!
//! The forward pass finds the gradients too, while it has each block of logits. The backward pass only scales them.

use std::ops::Range;

use burn::tensor::{DType, Int, Tensor, bf16};

use super::channels::sum_of_rows;
use super::embedding::select_rows;
use super::linear::FactorValues;
use crate::floats::{round, widen};
use crate::graph::{Input, record};
use crate::matrix::{Matrix, Target, add_product, product, ranges};
use crate::ops::{CrossEntropy, Factor};
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;
use crate::vector::{self, softmax, vectorized};

/// The logits that exist at one time, unless a block needs more rows to be fast.
const LOGITS_AT_ONCE: usize = 1 << 21;
/// Each block reads the weight from memory twice and rewrites its gradient, so within these bounds it has as many rows
/// as the weight has inputs. Its logits are then no larger than the weight.
const LEAST_ROWS_AT_ONCE: [usize; 2] = [96, 512];

/// The mean loss, and the number of targets that are not ignored.
pub(crate) fn linear_cross_entropy(
    base: (Tensor<2>, Factor),
    adapter: Option<(Tensor<2>, Factor)>,
    bias: Option<&Tensor<1>>,
    targets: &Tensor<1, Int>,
    options: CrossEntropy,
) -> Option<(Tensor<1>, usize)> {
    let [_, classes] = base.1.dims();
    let pair = |(x, weight): &(Tensor<2>, Factor)| Some([Input::new(x)?, Input::new(&weight.stored)?]);
    let [x, weight] = pair(&base)?;
    let [hidden, up] = adapter.as_ref().map_or_else(|| Some([1, 1].map(Input::zeros)), pair)?;
    let (has_bias, bias) = (bias.is_some(), Input::bias(bias, classes)?);
    let (rows, targets) = real_targets(targets, classes, options.ignore_index);

    let dtype = base.0.dtype();
    let mut terms = vec![Term::new([&x, &weight], &base.1, &rows)];
    terms.extend(adapter.map(|(_, factor)| Term::new([&hidden, &up], &factor, &rows)));
    let mut for_bias = bias.wants_gradient.then(|| vec![0.0; classes]);
    let loss = Loss {
        classes,
        bias: has_bias.then(|| bias.values().to_vec()),
        share: 1.0 / rows.len() as f32,
        smoothing: options.label_smoothing as f32,
    };
    let total = loss.sum(&mut terms, &targets, for_bias.as_deref_mut());

    let mut terms = terms.into_iter().map(|term| term.gradients(&rows));
    let [[for_x, for_weight], [for_hidden, for_up]] = [(); 2].map(|()| terms.next().unwrap_or_default());
    let for_bias = for_bias.map(|sums| Values::rounded(sums, dtype));
    let mean = Values::rounded(vec![(total / rows.len().max(1) as f64) as f32], DType::F32);
    let mean = record([x, weight, hidden, up, bias], (mean, [1]), move |gradient| {
        let factor = gradient.to_vec()[0];
        [for_x, for_weight, for_hidden, for_up, for_bias].map(|found| Some(scaled(found?, factor)))
    });
    Some((mean, rows.len()))
}

/// The rows that are not ignored, and their classes.
fn real_targets(targets: &Tensor<1, Int>, classes: usize, ignored: Option<i64>) -> (Vec<usize>, Vec<usize>) {
    let class = |(row, target): (usize, i64)| match usize::try_from(target) {
        Ok(class) if class < classes => (row, class),
        _ => panic!(
            "linear_cross_entropy: the target {target} of row {row} is not one of the {classes} classes{}",
            ignored.map(|index| format!(", nor the ignored index {index}")).unwrap_or_default()
        ),
    };
    targets.to_data().iter().enumerate().filter(|&(_, target)| Some(target) != ignored).map(class).unzip()
}

/// In place, since a weight's gradient may be the largest buffer of a step.
fn scaled(mut values: Values, factor: f32) -> Values {
    if factor == 1.0 {
        return values;
    }
    if values.dtype() == DType::BF16 {
        threads::map(values.make_mut::<bf16>().chunks_mut(ELEMENTS_IN_TASK), |_, values| {
            vectorized(
                #[inline(always)]
                || {
                    for value in values {
                        *value = round(widen(*value) * factor);
                    }
                },
            );
        });
    } else {
        threads::map(values.make_mut().chunks_mut(ELEMENTS_IN_TASK), |_, values| {
            vector::scale(values, factor)
        });
    }
    values
}

/// One product in the logits, over the rows that are not ignored.
struct Term {
    x: Values,
    all_rows: usize,
    weight: FactorValues,
    shape: [usize; 2],
    is_transposed: bool,
    for_x: Option<Vec<f32>>,
    wants_weight: bool,
    /// In the weight's stored layout. It is f32 if blocks are added up in it.
    for_weight: Option<Values>,
}

impl Term {
    fn new([input, weight]: [&Input; 2], factor: &Factor, rows: &[usize]) -> Self {
        let (x, shape @ [width, _]) = (input.values(), factor.dims());
        let all_rows = x.floats().len() / width;
        Self {
            x: if [0, all_rows].contains(&rows.len()) { x } else { select_rows(x.floats(), width, rows) },
            all_rows,
            weight: FactorValues::new(factor, weight),
            shape,
            is_transposed: factor.is_transposed,
            for_x: input.wants_gradient.then(|| vec![0.0; rows.len() * width]),
            wants_weight: weight.wants_gradient,
            for_weight: None,
        }
    }

    fn input(&self, rows: Range<usize>) -> Matrix<'_> {
        Matrix::new(self.x.floats(), self.shape[0]).rows(rows)
    }

    /// Adds what follows from the gradient of some rows' logits.
    fn add_gradients(&mut self, rows: Range<usize>, for_logits: Matrix, is_only_block: bool) {
        let width = self.shape[0];
        if let Some(for_x) = &mut self.for_x {
            let target = Target::new(&mut for_x[rows.start * width..rows.end * width], width);
            add_product(for_logits, self.weight.matrix().transposed(), target);
        }
        if !self.wants_weight {
            return;
        }
        let (sum, x) = (self.for_weight.take(), self.input(rows));
        let [left, right] =
            if self.is_transposed { [for_logits.transposed(), x] } else { [x.transposed(), for_logits] };
        self.for_weight = Some(match sum {
            Some(mut sum) => {
                add_product(left, right, Target::new(sum.make_mut(), right.shape()[1]));
                sum
            }
            None => {
                product(left, right, None, if is_only_block { self.x.dtype() } else { DType::F32 }).into()
            }
        });
    }

    /// The gradients of the input, with zeros in the ignored rows, and of the weight.
    fn gradients(self, rows: &[usize]) -> [Option<Values>; 2] {
        let Self { all_rows, shape: [width, classes], for_x, wants_weight, for_weight, .. } = self;
        let for_x = for_x.map(|found| {
            if rows.len() == all_rows {
                return found;
            }
            let mut all = vec![0.0; all_rows * width];
            for (row, found) in rows.iter().zip(found.chunks(width)) {
                all[row * width..][..width].copy_from_slice(found);
            }
            all
        });
        let dtype = self.x.dtype();
        let zeros = || wants_weight.then(|| Values::zeros(width * classes, dtype));
        [
            for_x.map(|found| Values::rounded(found, dtype)),
            for_weight.map(|sum| sum.cast(dtype)).or_else(zeros),
        ]
    }
}

struct Loss {
    classes: usize,
    bias: Option<Vec<f32>>,
    /// Each row's weight in the mean.
    share: f32,
    smoothing: f32,
}

impl Loss {
    /// Returns the sum of the rows' losses, and adds up the gradients of their mean.
    fn sum(&self, terms: &mut [Term], targets: &[usize], mut for_bias: Option<&mut [f32]>) -> f64 {
        let (classes, mut total) = (self.classes, 0.0);
        let least_rows = terms[0].shape[0].clamp(LEAST_ROWS_AT_ONCE[0], LEAST_ROWS_AT_ONCE[1]);
        let blocks = targets.len().div_ceil((LOGITS_AT_ONCE / classes).max(least_rows));
        for rows in ranges(targets.len(), targets.len().div_ceil(blocks.max(1)).max(1)) {
            let base = &terms[0];
            let mut logits: Values =
                product(base.input(rows.clone()), base.weight.matrix(), self.bias.as_deref(), DType::F32)
                    .into();
            for term in &terms[1..] {
                add_product(
                    term.input(rows.clone()),
                    term.weight.matrix(),
                    Target::new(logits.make_mut(), classes),
                );
            }
            total += self.score(logits.make_mut(), &targets[rows.clone()]);
            for term in &mut *terms {
                term.add_gradients(rows.clone(), Matrix::new(logits.floats(), classes), blocks == 1);
            }
            if let Some(for_bias) = &mut for_bias {
                vector::add(for_bias, &sum_of_rows(logits.floats(), classes));
            }
        }
        total
    }

    /// Returns the sum of the rows' losses, and replaces their logits by their gradient.
    fn score(&self, logits: &mut [f32], targets: &[usize]) -> f64 {
        let rows = ELEMENTS_IN_TASK.div_ceil(self.classes);
        let tasks = logits.chunks_mut(rows * self.classes).zip(targets.chunks(rows));
        let losses = threads::map(tasks, |_, (logits, targets)| {
            vectorized(
                #[inline(always)]
                || {
                    let mut total = 0.0;
                    for (row, &target) in logits.chunks_mut(self.classes).zip(targets) {
                        total += f64::from(self.score_row(row, target));
                    }
                    total
                },
            )
        });
        losses.into_iter().sum()
    }

    /// Returns the row's loss, and replaces its logits by their gradient.
    #[inline(always)]
    fn score_row(&self, row: &mut [f32], target: usize) -> f32 {
        let (kept, spread) = (1.0 - self.smoothing, self.smoothing / row.len() as f32);
        let mut expected = kept * row[target];
        if self.smoothing > 0.0 {
            expected += spread * vector::sum(row);
        }
        let loss = softmax(row, self.share) - expected;
        row[target] -= kept * self.share;
        if self.smoothing > 0.0 {
            for gradient in row {
                *gradient -= spread * self.share;
            }
        }
        loss
    }
}
