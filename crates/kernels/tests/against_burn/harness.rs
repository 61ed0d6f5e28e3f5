//! Inputs, and the comparison of an operation with a reference on every path.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::prelude::*;
use burn::tensor::{DType, Gradients};
use fulmen_kernels::internal::DECLINES_CHECKPOINTED;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub(crate) fn cases(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(5);
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 50,
        ..ProptestConfig::default()
    }
}

pub(crate) fn device() -> Device {
    Device::flex().autodiff()
}

/// From now on, this thread's operations on that device are composed of burn's.
pub(crate) fn portable_device() -> Device {
    DECLINES_CHECKPOINTED.set(true);
    device().gradient_checkpointing()
}

/// burn has one generator in a process, so tests that draw from it take turns.
pub(crate) fn generator() -> MutexGuard<'static, ()> {
    static GENERATOR: Mutex<()> = Mutex::new(());
    GENERATOR.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

/// Values between -1 and 1 with no pattern, which burn's generator cannot give while tests run side by side.
pub(crate) fn noise<const D: usize>(shape: [usize; D], salt: usize) -> Tensor<D> {
    let value = |index: usize| ((index + salt) as f64 * 12.9898).sin().mul_add(43_758.5, 1e5).fract() as f32;
    let values = (0..shape.iter().product()).map(|index| 2.0 * value(index) - 1.0).collect();
    Tensor::from_data(TensorData::new(values, shape), &device())
}

/// The same values in the layout that the convolution gives.
pub(crate) fn channels_last(x: Tensor<4>) -> Tensor<4> {
    let permuted = x.permute([0, 2, 3, 1]);
    let shape = permuted.dims();
    permuted.flatten::<1>(0, 3).reshape(shape).permute([0, 3, 1, 2])
}

/// Noise that is transposed, reversed and a part of a larger buffer, if it `is_strided`.
pub(crate) fn input<const D: usize>(shape: [usize; D], is_strided: bool) -> Tensor<D> {
    laid_out(shape, is_strided, |shape| noise(shape, 1))
}

fn laid_out<const D: usize>(
    mut shape: [usize; D],
    is_strided: bool,
    make: impl FnOnce([usize; D]) -> Tensor<D>,
) -> Tensor<D> {
    if !is_strided {
        return make(shape);
    }
    let last = shape[D - 1];
    shape[D - 1] += 2;
    shape.swap(0, D - 1);
    make(shape).swap_dims(0, D - 1).narrow(D - 1, 1, last).flip([0])
}

pub(crate) fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// The `tolerance` is relative to the largest expected value, or to 1 if that is larger.
#[track_caller]
pub(crate) fn assert_close<T: Copy + Into<f64>>(found: &[T], expected: &[T], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1.0, |most, &value| value.into().abs().max(most));
    for (found, expected) in found.iter().zip(expected).map(|(&one, &other)| (one.into(), other.into())) {
        assert!(
            (found - expected).abs() <= tolerance * scale,
            "{what}: {found} is not {expected}, of {scale}"
        );
    }
}

#[track_caller]
pub(crate) fn assert_panics<T>(parts: &[&str], work: impl FnOnce() -> T) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { panic!("no panic with {parts:?}") };
    let message = panic.downcast::<String>().unwrap();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// What every property varies besides its shapes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    /// A bit for each input, in the order in which they are made.
    pub(crate) frozen: u8,
    pub(crate) is_strided: bool,
}

pub(crate) const PLAIN: Case = Case { frozen: 0, is_strided: false };

pub(crate) fn case() -> impl Strategy<Value = Case> {
    (prop_oneof![1 => Just(0), 3 => any::<u8>()], any::<bool>())
        .prop_map(|(frozen, is_strided)| Case { frozen, is_strided })
}

type GradientOf = Box<dyn Fn(&Gradients) -> Option<Vec<f64>>>;

/// Makes an operation's inputs, with the same values for the reference.
pub(crate) struct Inputs {
    pub(crate) device: Device,
    /// The type under test, to which the values are rounded.
    pub(crate) precision: DType,
    pub(crate) dtype: DType,
    case: Case,
    gradients: Vec<GradientOf>,
}

impl Inputs {
    pub(crate) fn next<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.next_with(shape, |noise| noise)
    }

    pub(crate) fn next_with<const D: usize>(
        &mut self,
        shape: [usize; D],
        change: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Tensor<D> {
        let index = self.gradients.len();
        let values =
            laid_out(shape, self.case.is_strided, |shape| self.constant(change(noise(shape, 1000 * index))));
        let is_trained = self.device.is_autodiff() && self.case.frozen >> index & 1 == 0;
        let leaf = if is_trained { values.detach().require_grad() } else { values };
        let kept = leaf.clone();
        self.gradients.push(Box::new(move |gradients| kept.grad(gradients).map(doubles)));
        leaf
    }

    pub(crate) fn constant<const D: usize>(&self, values: Tensor<D>) -> Tensor<D> {
        Tensor::from_data(values.cast(self.precision).into_data(), (&self.device, self.dtype))
    }
}

fn doubles<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.try_into_vec_as().unwrap()
}

#[derive(PartialEq)]
struct Passes {
    shape: Vec<usize>,
    dtype: DType,
    output: Vec<f64>,
    gradients: Vec<Option<Vec<f64>>>,
}

/// An operation on some inputs, and its reference in burn's operations.
pub(crate) struct Comparison<'a, I, const D: usize> {
    pub(crate) inputs: &'a (dyn Fn(&mut Inputs) -> I + Sync),
    pub(crate) op: &'a (dyn Fn(I) -> Tensor<D> + Sync),
    /// It runs in f64.
    pub(crate) reference: &'a (dyn Fn(I) -> Tensor<D> + Sync),
}

impl<I, const D: usize> Comparison<'_, I, D> {
    /// Holds that the result has the inputs' type, and the reference's values and gradients on every path.
    pub(crate) fn check(&self, case: Case) {
        self.check_with(case, |dtype| dtype);
    }

    pub(crate) fn check_with(&self, case: Case, result_type: impl Fn(DType) -> DType) {
        let _turn = generator();
        let paths = [
            ("the kernel", device(), DType::F32, 1e-4),
            ("the kernel without autodiff", Device::flex(), DType::F32, 1e-4),
            ("checkpointing", device().gradient_checkpointing(), DType::F32, 1e-4),
            ("portable", portable_device(), DType::F32, 1e-4),
            ("f64", device(), DType::F64, 1e-6),
            // Four units in the last place.
            ("bf16", device(), DType::BF16, 4.0 / 128.0),
            ("portable in bf16", portable_device(), DType::BF16, 4.0 / 128.0),
            ("f16", device(), DType::F16, 4.0 / 1024.0),
        ];
        for (path, device, dtype, tolerance) in paths {
            DECLINES_CHECKPOINTED.set(path != "checkpointing");
            let plain = if device.is_autodiff() { self::device() } else { Device::flex() };
            let expected = self.run(self.reference, case, &plain, [dtype, DType::F64]);
            let run = || self.run(self.op, case, &device, [dtype; 2]);
            let found = run();
            assert_eq!((&found.shape, found.dtype), (&expected.shape, result_type(dtype)), "{path}");
            assert_close(&found.output, &expected.output, tolerance, path);
            for (index, (found, expected)) in found.gradients.iter().zip(&expected.gradients).enumerate() {
                let what = format!("{path}, gradient {index}");
                assert_eq!(found.is_some(), expected.is_some(), "{what}");
                assert_close(
                    found.as_deref().unwrap_or(&[]),
                    expected.as_deref().unwrap_or(&[]),
                    tolerance,
                    &what,
                );
            }
            if ["the kernel", "bf16"].contains(&path) {
                assert!(
                    [1, 3].into_iter().all(|threads| on_threads(threads, run) == found),
                    "threads change a bit"
                );
            }
        }
    }

    fn run(
        &self,
        op: &dyn Fn(I) -> Tensor<D>,
        case: Case,
        device: &Device,
        [precision, dtype]: [DType; 2],
    ) -> Passes {
        let mut inputs = Inputs { device: device.clone(), precision, dtype, case, gradients: Vec::new() };
        let arguments = (self.inputs)(&mut inputs);
        device.seed(7);
        let output = op(arguments);
        assert_eq!(
            output.device().gradient_checkpointing_strategy(),
            device.gradient_checkpointing_strategy()
        );
        let seed =
            laid_out(output.dims(), true, |shape| inputs.constant(noise(shape, 7))).cast(output.dtype());
        let found = output.is_tracked().then(|| (output.clone() * seed).sum().backward());
        let gradients = inputs.gradients.iter().map(|gradient| gradient(found.as_ref()?)).collect();
        Passes { shape: output.dims().into(), dtype: output.dtype(), output: doubles(output), gradients }
    }
}
