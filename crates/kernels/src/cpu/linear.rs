//! Linear maps.

use burn::tensor::Tensor;

use super::channels::sum_of_rows;
use crate::graph::{Input, record};
use crate::matrix::{Matrix, product};
use crate::ops::Factor;
use crate::values::Values;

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
    let (bias, dtype) = (bias.map(|_| inputs[2].values().to_vec()), x.dtype());
    let output = product(Matrix::new(x.floats(), from), weight.matrix(), bias.as_deref(), dtype);
    // The input is saved only for the weight's gradient, and the weight only for the input's.
    let read = move |stored: &Input| FactorValues::of_shape([from, to], is_transposed, stored);
    let (x, weight) = (wants_weight.then_some(x), wants_x.then_some(inputs[1].save(weight, read)));
    Some(record(inputs, (output.into(), shape), move |rows| {
        let gradient = Matrix::new(rows.floats(), to);
        let for_weight = x.map(|x| match (Matrix::new(x.floats(), from), is_transposed) {
            (x, true) => product(gradient.transposed(), x, None, dtype).into(),
            (x, false) => product(x.transposed(), gradient, None, dtype).into(),
        });
        let for_x =
            weight.map(|weight| product(gradient, weight().matrix().transposed(), None, dtype).into());
        [for_x, for_weight, wants_bias.then(|| Values::rounded(sum_of_rows(rows.floats(), to), dtype))]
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
        Self::of_shape(factor.dims(), factor.is_transposed, stored)
    }

    fn of_shape(shape: [usize; 2], is_transposed: bool, stored: &Input) -> Self {
        let by_column = stored.values_by_column();
        let is_by_column = by_column.is_some() != is_transposed;
        Self { values: by_column.unwrap_or_else(|| stored.values()), shape, is_by_column }
    }

    /// `[inputs, outputs]`.
    pub(super) fn matrix(&self) -> Matrix<'_> {
        match self.is_by_column {
            true => Matrix::new(self.values.floats(), self.shape[0]).transposed(),
            false => Matrix::new(self.values.floats(), self.shape[1]),
        }
    }
}
