//! Layer normalization and RMS normalization, which differ only in whether the mean is taken away.

use burn::tensor::Tensor;

use crate::graph::{Input, record};
use crate::threads;
use crate::uninit::{Part, UninitBuffer, optional_parts};
use crate::vector::{self, dot, sum, vectorized};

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
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let task = (threads::ELEMENTS_IN_TASK / width).max(32) * width;

    let mut output = UninitBuffer::new(x.len());
    threads::map(output.parts(task).zip(x.chunks(task)), |_, (output, x)| {
        let (weight, bias) = (&*weight, &*bias);
        vectorized(
            #[inline(always)]
            || {
                for (output, x) in output.zeroed().chunks_mut(width).zip(x.chunks(width)) {
                    norm.normalize(output, x);
                    for ((output, weight), bias) in output.iter_mut().zip(weight).zip(bias) {
                        *output = *output * weight + bias;
                    }
                }
            },
        );
    });
    Some(record(inputs, (output.into_vec(), shape), move |gradient| {
        let mut for_x = wants_x.then(|| UninitBuffer::new(x.len()));
        let parts = optional_parts(&mut for_x, task, x.len().div_ceil(task));
        let sums = threads::map(
            parts.zip(gradient.chunks(task)).zip(x.chunks(task)),
            |_, ((for_x, gradient), x)| {
                let [mut for_weight, mut for_bias] =
                    [wants_weight, wants_bias].map(|wants| wants.then(|| vec![0.0; width]));
                let found = [for_x.map(Part::zeroed), for_weight.as_deref_mut(), for_bias.as_deref_mut()];
                vectorized(
                    #[inline(always)]
                    || norm.backward(found, gradient, x, &weight),
                );
                (for_weight, for_bias)
            },
        );
        let (for_weight, for_bias) = sums.into_iter().unzip();
        [
            for_x.map(UninitBuffer::into_vec),
            vector::optional_total(for_weight),
            vector::optional_total(for_bias),
        ]
        .map(|found| found.map(Into::into))
    }))
}

impl Norm {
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
    fn backward(self, found: [Option<&mut [f32]>; 3], gradient: &[f32], x: &[f32], weight: &[f32]) {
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
