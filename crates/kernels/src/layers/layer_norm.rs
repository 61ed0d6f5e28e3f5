//! Layer normalization.

use burn::module::{Content, DisplaySettings, ModuleDisplay};
use burn::nn::LayerNorm;
use burn::tensor::Tensor;

use crate::fresh::Fresh;
use crate::graph::{Input, record};
use crate::vector::{self, dot, sum, vectorized};
use crate::{Tuned, threads};

impl<const D: usize> Tuned<Tensor<D>> for LayerNorm {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        try_tuned(self, &input).unwrap_or_else(|| self.forward(input))
    }
}

/// The field is private, and the layer's description is the only place where burn tells it.
fn epsilon(layer: &LayerNorm) -> Option<f32> {
    let description = layer.custom_content(Content::new(DisplaySettings::new()))?;
    description.attributes.iter().find(|attribute| attribute.name == "epsilon")?.value.parse().ok()
}

fn try_tuned<const D: usize>(layer: &LayerNorm, x: &Tensor<D>) -> Option<Tensor<D>> {
    let ([width], shape) = (layer.gamma.dims(), x.dims());
    let x = Input::new(x).filter(|_| shape[D - 1] == width)?;
    let inputs = [x, Input::new(&layer.gamma.val())?, Input::bias(layer.beta.as_ref(), width)?];
    let ([x, gamma, beta], epsilon) = (inputs.each_ref().map(Input::values), epsilon(layer)?);
    let task = (threads::ELEMENTS_IN_TASK / width).max(32) * width;

    let mut output = Fresh::new(x.len());
    threads::map(output.parts(task).zip(x.chunks(task)), |_, (output, x)| {
        let (gamma, beta) = (&*gamma, &*beta);
        vectorized(
            #[inline(always)]
            || {
                for (output, x) in output.zeroed().chunks_mut(width).zip(x.chunks(width)) {
                    normalize(output, x, epsilon);
                    for ((output, gamma), beta) in output.iter_mut().zip(gamma).zip(beta) {
                        *output = *output * gamma + beta;
                    }
                }
            },
        );
    });
    Some(record(inputs, (output.into_vec(), shape), move |gradient| {
        let mut for_x = Fresh::new(x.len());
        let tasks = for_x.parts(task).zip(gradient.chunks(task)).zip(x.chunks(task));
        let mut for_gamma = vector::total(threads::map(tasks, |_, ((for_x, gradient), x)| {
            vectorized(
                #[inline(always)]
                || backward(for_x.zeroed(), gradient, x, &gamma, epsilon),
            )
        }));
        let for_beta = for_gamma.split_off(width);
        [for_x.into_vec(), for_gamma, for_beta].map(|gradient| Some(gradient.into()))
    }))
}

/// Returns one over the deviation.
#[inline(always)]
fn normalize(normal: &mut [f32], x: &[f32], epsilon: f32) -> f32 {
    let mean = sum(x) / x.len() as f32;
    for (normal, x) in normal.iter_mut().zip(x) {
        *normal = x - mean;
    }
    let factor = (dot(normal, normal) / x.len() as f32 + epsilon).sqrt().recip();
    vector::scale(normal, factor);
    factor
}

/// Returns these rows' gradients for gamma, and then those for beta. Normalizing again is cheaper than keeping.
#[inline(always)]
fn backward(for_x: &mut [f32], gradient: &[f32], x: &[f32], gamma: &[f32], epsilon: f32) -> Vec<f32> {
    let width = gamma.len();
    let (mut sums, mut normal) = (vec![0.0; 2 * width], vec![0.0; width]);
    let (for_gamma, for_beta) = sums.split_at_mut(width);
    for ((for_x, gradient), x) in for_x.chunks_mut(width).zip(gradient.chunks(width)).zip(x.chunks(width)) {
        let factor = normalize(&mut normal, x, epsilon);
        vector::add(for_beta, gradient);
        for ((sum, gradient), normal) in for_gamma.iter_mut().zip(gradient).zip(&normal) {
            *sum += gradient * normal;
        }
        for_x.copy_from_slice(gradient);
        vector::multiply(for_x, gamma);
        let (mean, slope) = (sum(for_x) / width as f32, dot(for_x, &normal) / width as f32);
        for (for_x, normal) in for_x.iter_mut().zip(&normal) {
            *for_x = (*for_x - mean - slope * normal) * factor;
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use burn::nn::LayerNormConfig;
    use burn::tensor::Device;

    /// Without it every layer would quietly be burn's.
    #[test]
    fn burn_tells_the_epsilon() {
        let layer = LayerNormConfig::new(3).with_epsilon(1.25e-12).init(&Device::flex());
        assert_eq!(super::epsilon(&layer), Some(1.25e-12));
    }
}
