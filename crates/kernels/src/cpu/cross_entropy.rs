//! Cross-entropy over logits that are a sum of products: one for the weight, and one for its adapter.
//!
//! The forward pass finds the gradients too, while it has each block of logits. The backward pass only scales them.

use std::borrow::Cow;

use burn::tensor::{Int, Tensor};

use super::linear::FactorValues;
use crate::graph::{Input, Values, record};
use crate::matrix::{self, Matrix, Packed, Target, rows_in_task};
use crate::ops::{CrossEntropy, Factor};
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::uninit::{self, Part, UninitBuffer};
use crate::vector::{self, softmax, vectorized};

/// The logits that exist at one time, unless a few rows are already more.
const LOGITS_AT_ONCE: usize = 1 << 21;
const LEAST_ROWS_AT_ONCE: usize = 96;
const CLASSES_IN_TASK: usize = 256;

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
    let bias = Input::bias(bias, classes)?;
    let (rows, targets) = real_targets(targets, classes, options.ignore_index);

    let values = [&x, &hidden, &bias].map(Input::values);
    let mut terms = vec![Term::new([&x, &weight], &values[0], &base.1, &rows)];
    terms.extend(adapter.map(|(_, factor)| Term::new([&hidden, &up], &values[1], &factor, &rows)));
    let mut for_bias = bias.wants_gradient.then(|| vec![0.0; classes]);
    let loss =
        Loss { bias: &values[2], share: 1.0 / rows.len() as f32, smoothing: options.label_smoothing as f32 };
    let total = loss.sum(&mut terms, &targets, for_bias.as_deref_mut());

    let mut terms = terms.into_iter().map(|term| term.gradients(&rows));
    let [[for_x, for_weight], [for_hidden, for_up]] = [(); 2].map(|()| terms.next().unwrap_or_default());
    let mean = (vec![(total / rows.len().max(1) as f64) as f32], [1]);
    let mean = record([x, weight, hidden, up, bias], mean, move |gradient| {
        [for_x, for_weight, for_hidden, for_up, for_bias].map(|found| Some(scaled(found?, gradient[0])))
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

fn scaled(mut values: Vec<f32>, factor: f32) -> Values {
    if factor != 1.0 {
        threads::map(values.chunks_mut(4 * ELEMENTS_IN_TASK), |_, values| vector::scale(values, factor));
    }
    values.into()
}

/// One product in the logits, over the rows that are not ignored.
struct Term<'a> {
    product: Product<'a>,
    all_rows: usize,
    for_x: Option<Vec<f32>>,
    for_weight: Option<WeightGradient>,
}

struct Product<'a> {
    x: Cow<'a, [f32]>,
    width: usize,
    weight: Packed,
    /// The transposed weight, if `x` wants a gradient.
    transposed: Option<Packed>,
}

impl<'a> Term<'a> {
    fn new([input, weight]: [&Input; 2], x: &'a [f32], factor: &Factor, rows: &[usize]) -> Self {
        let (values, [width, _]) = (FactorValues::new(factor, weight), factor.dims());
        let all_rows = x.len() / width;
        let x: Cow<_> = match rows.len() == all_rows {
            true => x.into(),
            false => Vec::from_iter(rows.iter().map(|row| &x[row * width..][..width])).concat().into(),
        };
        let transposed = input.wants_gradient.then(|| Packed::new(values.matrix().transposed()));
        Self {
            all_rows,
            for_x: input.wants_gradient.then(|| vec![0.0; x.len()]),
            for_weight: weight.wants_gradient.then(|| WeightGradient::new(factor)),
            product: Product { x, width, weight: Packed::new(values.matrix()), transposed },
        }
    }

    /// The gradients of the input, with zeros in the ignored rows, and of the weight.
    fn gradients(self, rows: &[usize]) -> [Option<Vec<f32>>; 2] {
        let Self { product, all_rows, for_x, for_weight } = self;
        let width = product.width;
        // The packed weights are as large as the gradient that is about to be joined.
        drop(product);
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
        [for_x, for_weight.map(|gradient| gradient.into_vec(width))]
    }
}

impl Product<'_> {
    fn rows(&self, first: usize, count: usize) -> Matrix<'_> {
        Matrix::new(&self.x, self.width).rows(first..first + count)
    }
}

struct Loss<'a> {
    bias: &'a [f32],
    /// Each row's weight in the mean.
    share: f32,
    smoothing: f32,
}

impl Loss<'_> {
    /// Returns the sum of the rows' losses, and adds up the gradients of their mean.
    fn sum(&self, terms: &mut [Term], targets: &[usize], mut for_bias: Option<&mut [f32]>) -> f64 {
        let (rows, classes, mut total) = (targets.len(), self.bias.len(), 0.0);
        let blocks = rows.div_ceil((LOGITS_AT_ONCE / classes).max(LEAST_ROWS_AT_ONCE));
        let block = rows.div_ceil(blocks.max(1)).max(1);
        for (first, targets) in (0..).step_by(block).zip(targets.chunks(block)) {
            let (losses, for_logits) = self.score_block(terms, first, targets);
            total += losses.into_iter().map(f64::from).sum::<f64>();
            for Term { product, for_weight, .. } in &mut *terms {
                if let Some(for_weight) = for_weight {
                    let x = &product.x[first * product.width..][..targets.len() * product.width];
                    for_weight.add(x, product.width, Matrix::new(&for_logits, classes));
                }
            }
            if let Some(for_bias) = &mut for_bias {
                add_rows(for_bias, &for_logits);
            }
        }
        total
    }

    /// Returns each row's loss and the gradient of the logits, and adds up the gradients of the inputs.
    fn score_block(&self, terms: &mut [Term], first: usize, targets: &[usize]) -> (Vec<f32>, Vec<f32>) {
        let classes = self.bias.len();
        let height = rows_in_task(targets.len(), terms[0].product.width * classes);
        let mut tasks: Vec<_> = targets.chunks(height).map(|targets| (targets, Vec::new())).collect();
        for Term { product, for_x, .. } in terms {
            let width = product.width;
            let mut parts = for_x.as_mut().map(|for_x| for_x[first * width..].chunks_mut(height * width));
            for (_, products) in &mut tasks {
                products.push((&*product, parts.as_mut().and_then(Iterator::next)));
            }
        }
        let mut logits = UninitBuffer::new(targets.len() * classes);
        let losses =
            threads::map(logits.parts(height * classes).zip(tasks), |task, (logits, (targets, products))| {
                self.score(products, first + task * height, targets, logits)
            });
        (losses.concat(), logits.into_vec())
    }

    /// One task of a block. Each product comes with the rows of its input's gradient.
    fn score(
        &self,
        products: Vec<(&Product, Option<&mut [f32]>)>,
        first: usize,
        targets: &[usize],
        logits: Part<f32>,
    ) -> Vec<f32> {
        let (classes, base, mut losses) = (self.bias.len(), products[0].0, Vec::new());
        let logits = base.weight.write_product(base.rows(first, targets.len()), self.bias, logits);
        for (product, _) in &products[1..] {
            product.weight.add_product(product.rows(first, targets.len()), Target::new(logits, classes));
        }
        vectorized(
            #[inline(always)]
            || {
                for (row, &target) in logits.chunks_mut(classes).zip(targets) {
                    losses.push(self.score_row(row, target));
                }
            },
        );
        for (product, for_x) in products {
            if let (Some(transposed), Some(for_x)) = (&product.transposed, for_x) {
                transposed.add_product(Matrix::new(logits, classes), Target::new(for_x, product.width));
            }
        }
        losses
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

fn add_rows(sums: &mut [f32], rows: &[f32]) {
    let classes = sums.len();
    threads::map(sums.chunks_mut(4 * CLASSES_IN_TASK), |task, sums| {
        vectorized(
            #[inline(always)]
            || {
                for row in rows.chunks(classes) {
                    vector::add(sums, &row[task * 4 * CLASSES_IN_TASK..]);
                }
            },
        );
    });
}

/// A weight's gradient in its stored layout. Each task adds to its own classes.
enum WeightGradient {
    /// `[classes, width]`.
    Transposed(Vec<f32>),
    /// `[width, classes]`, cut into blocks of columns.
    Columns(Vec<Vec<f32>>),
}

impl WeightGradient {
    fn new(weight: &Factor) -> Self {
        let [width, classes] = weight.dims();
        if weight.is_transposed {
            return Self::Transposed(uninit::zeros(classes * width));
        }
        let block = |first: usize| vec![0.0; width * CLASSES_IN_TASK.min(classes - first)];
        Self::Columns((0..classes).step_by(CLASSES_IN_TASK).map(block).collect())
    }

    fn add(&mut self, x: &[f32], width: usize, for_logits: Matrix) {
        let of_task = |task: usize, sums: &[f32]| {
            for_logits.columns(task * CLASSES_IN_TASK..task * CLASSES_IN_TASK + sums.len() / width)
        };
        match self {
            Self::Transposed(sums) => {
                let x = Packed::new(Matrix::new(x, width));
                threads::map(sums.chunks_mut(CLASSES_IN_TASK * width), |task, sums| {
                    x.add_product(of_task(task, sums).transposed(), Target::new(sums, width));
                });
            }
            Self::Columns(blocks) => {
                let (rows, columns) = (x.len() / width, matrix::transpose(x, width));
                threads::map(blocks.iter_mut(), |task, sums| {
                    let classes = sums.len() / width;
                    Packed::new(of_task(task, sums))
                        .add_product(Matrix::new(&columns, rows), Target::new(sums, classes));
                });
            }
        }
    }

    fn into_vec(self, width: usize) -> Vec<f32> {
        match self {
            Self::Transposed(sums) => sums,
            Self::Columns(blocks) => matrix::join(&blocks, blocks.len(), width),
        }
    }
}
