//! Layer normalization and RMS normalization, which differ only in whether the mean is taken away.

use burn::tensor::{DType, Tensor};

use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::output::{Output, optional_chunks, write_optional};
use crate::threads;
use crate::values::Values;
use crate::vector::{self, dot, sum};

#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) is_centered: bool,
    pub(crate) epsilon: f32,
}

pub(crate) fn norm<const D: usize>(
    x: &Tensor<D>,
    weight: &Tensor<1>,
    bias: Option<&Tensor<1>>,
    norm: Norm,
) -> Option<Tensor<D>> {
    let ([width], shape) = (weight.dims(), x.dims());
    let inputs = [Input::new(x)?, Input::new(weight)?, Input::bias(bias, width)?];
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let (weight, wanted) = (weight.to_vec(), inputs.each_ref().map(|input| input.wants_gradient));
    let output = norm.forward(x.floats(), &weight, &bias.to_vec());
    Some(record(inputs, (output, shape), move |gradient| {
        norm.backward(gradient.floats(), x.floats(), &weight, wanted)
    }))
}

fn elements_in_task(width: usize) -> usize {
    (threads::ELEMENTS_IN_TASK / width).max(32) * width
}

impl Norm {
    fn forward(self, x: Floats, weight: &[f32], bias: &[f32]) -> Values {
        let (width, mut output) = (weight.len(), Output::new(x.len(), x.dtype()));
        let length = elements_in_task(width);
        threads::map(output.chunks(length), |task, block| {
            let x = x.chunk(task, length).widened();
            block.write(
                #[inline(always)]
                |output| {
                    for (output, x) in output.chunks_mut(width).zip(x.chunks(width)) {
                        self.normalize(output, x);
                        for ((output, weight), bias) in output.iter_mut().zip(weight).zip(bias) {
                            *output = *output * weight + bias;
                        }
                    }
                },
            );
        });
        output.into()
    }

    fn backward(self, gradient: Floats, x: Floats, weight: &[f32], wanted: [bool; 3]) -> [Option<Values>; 3] {
        let ([wants_x, wants_weight, wants_bias], length) = (wanted, elements_in_task(weight.len()));
        let mut for_x = wants_x.then(|| Output::new(x.len(), x.dtype()));
        let sums =
            threads::map(optional_chunks(&mut for_x, length, x.len().div_ceil(length)), |task, for_x| {
                let [gradient, x] = [gradient, x].map(|values| values.chunk(task, length).widened());
                let [mut for_weight, mut for_bias] =
                    [wants_weight, wants_bias].map(|wants| wants.then(|| vec![0.0; weight.len()]));
                write_optional(
                    for_x,
                    #[inline(always)]
                    |for_x| {
                        let found = [for_x, for_weight.as_deref_mut(), for_bias.as_deref_mut()];
                        self.backward_rows(found, &gradient, &x, weight);
                    },
                );
                (for_weight, for_bias)
            });
        let (for_weight, for_bias) = sums.into_iter().unzip();
        let total = |sums| Some(Values::rounded(vector::optional_total(sums)?, DType::F32));
        [for_x.map(Into::into), total(for_weight), total(for_bias)]
    }

    #[inline(always)]
    fn mean(self, row: &[f32]) -> f32 {
        if self.is_centered { sum(row) / row.len() as f32 } else { 0.0 }
    }

    /// Returns one over the deviation.
    #[inline(always)]
    fn normalize(self, normal: &mut [f32], x: &[f32]) -> f32 {
        let mean = self.mean(x);
        for (normal, x) in normal.iter_mut().zip(x) {
            *normal = x - mean;
        }
        let factor = (dot(normal, normal) / x.len() as f32 + self.epsilon).sqrt().recip();
        vector::scale(normal, factor);
        factor
    }

    /// Fills in the wanted gradients of the input, the weight and the bias. Normalizing again is cheaper than keeping.
    #[inline(always)]
    fn backward_rows(self, found: [Option<&mut [f32]>; 3], gradient: &[f32], x: &[f32], weight: &[f32]) {
        let ([mut for_x, mut for_weight, mut for_bias], width) = (found, weight.len());
        let mut normal = vec![0.0; width];
        for (row, (gradient, x)) in gradient.chunks(width).zip(x.chunks(width)).enumerate() {
            if let Some(for_bias) = &mut for_bias {
                vector::add(for_bias, gradient);
            }
            if for_x.is_none() && for_weight.is_none() {
                continue;
            }
            let factor = self.normalize(&mut normal, x);
            if let Some(for_weight) = &mut for_weight {
                for ((sum, gradient), normal) in for_weight.iter_mut().zip(gradient).zip(&normal) {
                    *sum += gradient * normal;
                }
            }
            if let Some(for_x) = &mut for_x {
                let for_x = &mut for_x[row * width..][..width];
                for_x.copy_from_slice(gradient);
                vector::multiply(for_x, weight);
                let (mean, slope) = (self.mean(for_x), dot(for_x, &normal) / width as f32);
                for (for_x, normal) in for_x.iter_mut().zip(&normal) {
                    *for_x = (*for_x - mean - slope * normal) * factor;
                }
            }
        }
    }
}
