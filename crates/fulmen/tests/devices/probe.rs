//! Runs the same tensor code on a device and on Flex, and compares every result and gradient.

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::FloatDType;
use fulmen::rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Seeded shapes and values, and the results so far.
pub(crate) struct Probe {
    pub(crate) device: Device,
    rng: ChaCha8Rng,
    dtype: FloatDType,
    leaves: Vec<Tensor<1>>,
    results: Vec<(String, Vec<usize>, Tensor<1>)>,
}

/// Notes each expression's value, under its own text. Every mention of a listed variable is a clone.
macro_rules! see {
    ($probe:ident, $variables:tt; $($expression:expr),* $(,)?) => {
        $(see!(@one $probe, $variables, $expression);)*
    };
    (@one $probe:ident, [$($variable:ident),*], $expression:expr) => {{
        $(#[allow(unused_variables)] let $variable = $variable.clone();)*
        let result = $expression;
        $probe.note(stringify!($expression), result);
    }};
}
pub(crate) use see;

impl Probe {
    pub(crate) fn between(&mut self, least: usize, most: usize) -> usize {
        self.rng.random_range(least..=most)
    }

    pub(crate) fn sizes<const D: usize>(&mut self, least: usize, most: usize) -> [usize; D] {
        std::array::from_fn(|_| self.between(least, most))
    }

    pub(crate) fn coin(&mut self) -> bool {
        self.rng.random()
    }

    /// Values between -1 and 1, whose gradient is compared too.
    pub(crate) fn floats<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| self.rng.random_range(-0.95..0.95)).collect();
        let leaf = Tensor::<1>::from_floats(&values[..], &self.device).cast(self.dtype);
        self.leaves.push_mut(leaf.detach().set_require_grad(self.device.is_autodiff())).clone().reshape(shape)
    }

    pub(crate) fn integers<const D: usize>(&mut self, shape: [usize; D], below: usize) -> Tensor<D, Int> {
        let values: Vec<i32> =
            (0..shape.iter().product()).map(|_| self.rng.random_range(0..below as i32)).collect();
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    pub(crate) fn mask<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D, Bool> {
        self.integers(shape, 3).equal_scalar(0)
    }

    pub(crate) fn note<const D: usize>(&mut self, name: &str, result: impl Numbers<D>) {
        let result = result.into_floats();
        let shape = result.dims().to_vec();
        self.results.push((name.to_owned(), shape, result.cast(FloatDType::F32).reshape([-1])));
    }

    fn finish(mut self) -> Vec<(String, Vec<usize>, Vec<f32>)> {
        let tracked: Vec<_> =
            self.results.iter().map(|(.., result)| result.clone()).filter(Tensor::is_tracked).collect();
        if !tracked.is_empty() {
            let all = Tensor::cat(tracked, 0);
            let weights = self.floats(all.dims()).detach().set_require_grad(false).cast(FloatDType::F32);
            let gradients = (all * weights).sum().backward();
            for (index, leaf) in std::mem::take(&mut self.leaves).into_iter().enumerate() {
                if let Some(gradient) = leaf.grad(&gradients) {
                    self.note(&format!("the gradient of input {index}"), gradient);
                }
            }
        }
        let read =
            |(name, shape, result): (_, _, Tensor<1>)| (name, shape, result.try_into_vec_as().unwrap());
        self.results.into_iter().map(read).collect()
    }
}

impl ModuleMapper for Probe {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        parameter.map(|old| self.floats(old.dims()) * 0.5 + 0.6)
    }
}

pub(crate) trait Numbers<const D: usize> {
    fn into_floats(self) -> Tensor<D>;
}

impl<const D: usize> Numbers<D> for Tensor<D> {
    fn into_floats(self) -> Self {
        self
    }
}

impl<const D: usize> Numbers<D> for Tensor<D, Int> {
    fn into_floats(self) -> Tensor<D> {
        self.float()
    }
}

impl<const D: usize> Numbers<D> for Tensor<D, Bool> {
    fn into_floats(self) -> Tensor<D> {
        self.float()
    }
}

/// How far a result may be from Flex's, as a share of its largest value or of 1.
pub(crate) fn tolerance(dtype: FloatDType) -> f32 {
    if dtype == FloatDType::F32 { 1e-4 } else { 4e-2 }
}

/// What to run on both devices.
#[derive(Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) cases: u64,
    pub(crate) dtype: FloatDType,
    /// Autodiff turns some operations into others, so half of the cases run without it even so.
    pub(crate) has_gradients: bool,
    pub(crate) operations: fn(&mut Probe),
}

impl Comparison {
    pub(crate) fn assert_on(self, device: &Device) {
        let (mut wrong, mut largest) = (Vec::new(), 0.0);
        for seed in 0..self.cases {
            let [found, expected] = [device.clone(), Device::flex()].map(|device| {
                let device = if self.has_gradients && seed % 2 == 0 { device.autodiff() } else { device };
                let (rng, dtype) = (ChaCha8Rng::seed_from_u64(seed), self.dtype);
                let mut probe = Probe { device, rng, dtype, leaves: Vec::new(), results: Vec::new() };
                (self.operations)(&mut probe);
                probe.finish()
            });
            assert!(!found.is_empty() && found.len() == expected.len());
            for ((name, shape, found), (_, expected_shape, expected)) in found.into_iter().zip(expected) {
                assert_eq!(shape, expected_shape, "`{name}` with seed {seed}");
                let error = error(&found, &expected);
                largest = error.max(largest);
                if error > tolerance(self.dtype) {
                    wrong.push(format!("`{name}` of {shape:?} with seed {seed} is off by {error:.1e}"));
                }
            }
        }
        println!("within {largest:.1e}");
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    }
}

/// The largest difference, in the unit of [`tolerance`]. A NaN makes it infinite.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    let scale =
        expected.iter().filter(|value| value.is_finite()).fold(1.0, |most, value| value.abs().max(most));
    let differences = found.iter().zip(expected).filter(|(a, b)| a != b).map(|(a, b)| (a - b).abs());
    differences.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap / scale }).fold(0.0, f32::max)
}
