//! Linear maps.

use burn::tensor::Tensor;

use crate::graph::{Input, Values, record};
use crate::matrix::{Matrix, product};
use crate::ops::Factor;
use crate::threads;
use crate::vector::{self, vectorized};

pub(crate) fn linear<const D: usize>(
    x: &Tensor<D>,
    factor: &Factor,
    bias: Option<&Tensor<1>>,
) -> Option<Tensor<D>> {
    let (mut shape, [from, to], is_transposed) = (x.dims(), factor.dims(), factor.is_transposed);
    shape[D - 1] = to;
    let inputs = [Input::new(x)?, Input::new(&factor.stored)?, Input::bias(bias, to)?];
    let (x, weight) = (inputs[0].values(), FactorValues::new(factor, &inputs[1]));
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let output = product(Matrix::new(&x, from), weight.matrix(), &inputs[2].values());
    // The input is saved only for the weight's gradient, and the weight only for the input's.
    let (x, weight) = (wants_weight.then_some(x), wants_x.then_some(weight));
    Some(record(inputs, (output, shape), move |rows| {
        let gradient = Matrix::new(&rows, to);
        let for_weight = |x: Values| match is_transposed {
            true => product(gradient.transposed(), Matrix::new(&x, from), &[]),
            false => product(Matrix::new(&x, from).transposed(), gradient, &[]),
        };
        [
            weight.map(|weight| product(gradient, weight.matrix().transposed(), &[]).into()),
            x.map(|x| for_weight(x).into()),
            wants_bias.then(|| sum_of_rows(&rows, to).into()),
        ]
    }))
}

/// A weight as it lies in memory, by rows or by columns.
pub(super) struct FactorValues {
    values: Values,
    shape: [usize; 2],
    is_by_column: bool,
}

impl FactorValues {
    pub(super) fn new(factor: &Factor, stored: &Input) -> Self {
        let by_column = stored.values_by_column();
        let is_by_column = by_column.is_some() != factor.is_transposed;
        Self { values: by_column.unwrap_or_else(|| stored.values()), shape: factor.dims(), is_by_column }
    }

    /// `[inputs, outputs]`.
    pub(super) fn matrix(&self) -> Matrix<'_> {
        match self.is_by_column {
            true => Matrix::new(&self.values, self.shape[0]).transposed(),
            false => Matrix::new(&self.values, self.shape[1]),
        }
    }
}

fn sum_of_rows(rows: &[f32], width: usize) -> Vec<f32> {
    let rows_in_task = (4 * threads::ELEMENTS_IN_TASK / width).max(64);
    vector::total(threads::map(rows.chunks(rows_in_task * width), |_, rows| {
        let mut sums = vec![0.0; width];
        vectorized(
            #[inline(always)]
            || {
                for row in rows.chunks(width) {
                    vector::add(&mut sums, row);
                }
            },
        );
        sums
    }))
}
