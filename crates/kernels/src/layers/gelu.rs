//! The GELU activation.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::nn::Gelu;
use burn::tensor::Tensor;

use crate::Tuned;
use crate::fresh::Fresh;
use crate::graph::{Input, record};
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::vector::{exp, polynomial, vectorized};

/// The approximation by `tanh` is burn's.
impl<const D: usize> Tuned<Tensor<D>> for Gelu {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        try_tuned(self, &input).unwrap_or_else(|| self.forward(input))
    }
}

fn try_tuned<const D: usize>(layer: &Gelu, x: &Tensor<D>) -> Option<Tensor<D>> {
    let (input, shape) = (Input::new(x).filter(|_| !layer.approximate)?, x.dims());
    let x = input.values();
    let mut output = Fresh::new(x.len());
    threads::map(output.parts(ELEMENTS_IN_TASK).zip(x.chunks(ELEMENTS_IN_TASK)), |_, (output, x)| {
        vectorized(
            #[inline(always)]
            || output.mapped(x, gelu),
        );
    });
    Some(record([input], (output.into_vec(), shape), move |mut gradient| {
        let tasks = gradient.make_mut().chunks_mut(ELEMENTS_IN_TASK).zip(x.chunks(ELEMENTS_IN_TASK));
        threads::map(tasks, |_, (gradient, x)| {
            vectorized(
                #[inline(always)]
                || {
                    for (gradient, &x) in gradient.iter_mut().zip(x) {
                        let Normal { below, density } = Normal::at(x);
                        *gradient *= x.mul_add(density, below);
                    }
                },
            );
        });
        [Some(gradient)]
    }))
}

#[inline(always)]
fn gelu(x: f32) -> f32 {
    x * Normal::at(x).below
}

/// The standard normal distribution at a point.
struct Normal {
    below: f32,
    density: f32,
}

impl Normal {
    /// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 and shares its exponential with the density.
    #[inline(always)]
    fn at(x: f32) -> Self {
        const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
        let t = 1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
        let bell = exp(-0.5 * x * x);
        let tail = 0.5 * t * polynomial(t, COEFFICIENTS) * bell;
        let density = bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
        Self { below: if x < 0.0 { tail } else { 1.0 - tail }, density }
    }
}
