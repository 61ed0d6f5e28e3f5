//! Linear layers.

use burn::nn::Linear;
use burn::tensor::Tensor;

use crate::graph::{Input, record};
use crate::matrix::{Matrix, product};
use crate::vector::{self, vectorized};
use crate::{Tuned, threads};

impl<const D: usize> Tuned<Tensor<D>> for Linear {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        try_tuned(self, &input).unwrap_or_else(|| self.forward(input))
    }
}

/// The input, the weight and the bias.
pub(super) fn inputs<const D: usize>(layer: &Linear, x: &Tensor<D>) -> Option<[Input; 3]> {
    let [from, to] = layer.weight.dims();
    let x = Input::new(x).filter(|_| x.dims()[D - 1] == from)?;
    Some([x, Input::new(&layer.weight.val())?, Input::bias(layer.bias.as_ref(), to)?])
}

fn try_tuned<const D: usize>(layer: &Linear, x: &Tensor<D>) -> Option<Tensor<D>> {
    let (inputs, [from, to], mut shape) = (inputs(layer, x)?, layer.weight.dims(), x.dims());
    shape[D - 1] = to;
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let [for_x, for_weight, for_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let output = product(Matrix::new(&x, from), Matrix::new(&weight, to), &bias);
    Some(record(inputs, (output, shape), move |rows| {
        let gradient = Matrix::new(&rows, to);
        [
            for_x.then(|| product(gradient, Matrix::new(&weight, to).transposed(), &[]).into()),
            for_weight.then(|| product(Matrix::new(&x, from).transposed(), gradient, &[]).into()),
            for_bias.then(|| sum_of_rows(&rows, to).into()),
        ]
    }))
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
