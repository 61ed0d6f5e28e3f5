//! Linear maps, with every form of weight.

use burn::backend::Flex;
use burn::module::{LoraAdapter, Param, Reparameterization, Reparameterizer};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::{QuantScheme, QuantValue};
use fulmen_kernels::ops::{self, CrossEntropy, Weight};
use proptest::prelude::*;

use crate::harness::{Comparison, Inputs, assert_close, case, cases, device, floats, noise};

/// How a weight is held.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    is_transposed: bool,
    /// As `LinearLayout::Col` holds it.
    is_by_column: bool,
    is_quantized: bool,
    rank: Option<usize>,
}

pub(crate) fn form() -> impl Strategy<Value = Form> {
    (any::<[bool; 2]>(), prop::bool::weighted(0.25), prop::option::of(1..6_usize)).prop_map(
        |([is_transposed, is_by_column], is_quantized, rank)| Form {
            is_transposed,
            is_by_column,
            is_quantized,
            rank,
        },
    )
}

/// One weight, for the operation and as a dense `[inputs, outputs]` matrix for the reference.
pub(crate) struct Held {
    pub(crate) weight: Weight,
    pub(crate) dense: Box<dyn FnOnce() -> Tensor<2>>,
}

impl Form {
    pub(crate) fn make(self, inputs: &mut Inputs, [from, to]: [usize; 2]) -> Held {
        let [rows, columns] = if self.is_transposed { [to, from] } else { [from, to] };
        let shrink = |noise: Tensor<2>| noise / (from as f64).sqrt();
        let base = match (self.is_quantized, self.is_by_column) {
            (true, _) => {
                quantize(Tensor::from_data(shrink(noise([rows, columns], 5)).into_data(), &inputs.device))
            }
            (_, true) => inputs.next_with([columns, rows], shrink).transpose(),
            _ => inputs.next_with([rows, columns], shrink),
        };
        let factors =
            self.rank.map(|rank| [inputs.next_with([rows, rank], shrink), inputs.next([rank, columns])]);
        let weight = Weight::from(&adapted(base.clone(), factors.clone(), 0.375));
        let (precision, dtype) = (inputs.precision, inputs.dtype);
        let dense = move || {
            let base = if self.is_quantized { base.dequantize().cast(precision).cast(dtype) } else { base };
            let dense = factors.into_iter().fold(base, |base, [a, b]| base + a.matmul(b) * 0.375);
            if self.is_transposed { dense.transpose() } else { dense }
        };
        Held { weight: if self.is_transposed { weight.transposed() } else { weight }, dense: Box::new(dense) }
    }
}

pub(crate) fn quantize(tensor: Tensor<2>) -> Tensor<2> {
    let scheme: QuantScheme = tensor.device().settings().quantization.scheme;
    tensor.quantize_dynamic(&scheme.with_value(QuantValue::Q8S))
}

struct Attach<R>(Option<R>);

impl<R: Reparameterization> Reparameterizer for Attach<R> {
    type Reparam = R;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        base: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<R>) {
        (base, self.0.take())
    }
}

/// It leaves the tensor frozen or trained, as it is.
fn parameter<const D: usize>(tensor: Tensor<D>) -> Param<Tensor<D>> {
    Param::initialized(Default::default(), tensor)
}

pub(crate) fn adapted(base: Tensor<2>, factors: Option<[Tensor<2>; 2]>, scale: f64) -> Param<Tensor<2>> {
    let adapter = factors.map(|[a, b]| LoraAdapter { a: parameter(a), b: parameter(b), scale });
    parameter(base).apply_reparameterization(Attach(adapter))
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn linear(
        [items, rows, from, to] in prop_oneof![7 => [1..4_usize, 1..9, 1..40, 1..40], 1 => [1..3_usize, 30..70, 280..400, 20..320]],
        form in form(),
        has_bias: bool,
        case in case(),
    ) {
        Comparison {
            inputs: &|it| (it.next([items, rows, from]), form.make(it, [from, to]), has_bias.then(|| it.next([to]))),
            op: &|(x, held, bias)| ops::linear(x, held.weight, bias),
            reference: &|(x, held, bias)| {
                bias.into_iter().fold(x.matmul((held.dense)().unsqueeze()), |sum, bias| sum + bias.unsqueeze())
            },
        }
        .check(case);
    }
}

#[test]
fn a_vector_and_an_empty_batch_keep_their_ranks() {
    let (x, weight) = (noise([4], 0), noise([4, 3], 9));
    let expected = x.clone().unsqueeze().matmul(weight.clone());
    assert_close(&floats(ops::linear(x, weight.clone(), None)), &floats(expected), 1e-6, "a vector");
    assert_eq!(ops::linear(noise([0, 4], 0), weight.clone(), None).dims(), [0, 3]);
    assert_eq!(ops::linear(noise([2, 0, 4], 0), weight, None).dims(), [2, 0, 3]);
}

#[test]
fn a_small_lora_update_survives_bf16() {
    let half = |tensor: Tensor<2>| tensor.cast(DType::BF16);
    let base = half(Tensor::from_floats([[1.0], [-1.0]], &device()));
    // The factors are f32, and each element of the dense sum would round back to the base's.
    let factors = [Tensor::ones([2, 1], &device()), Tensor::ones([1, 1], &device())];
    let weight = adapted(base, Some(factors), 1.0 / 1024.0);
    assert_eq!(floats(ops::linear(half(Tensor::ones([1, 2], &device())), &weight, None)), [2.0 / 1024.0]);
}

#[test]
fn another_reparameterization_is_applied() {
    #[derive(Module, Debug)]
    struct Shift {
        by: Param<Tensor<1>>,
    }
    impl Reparameterization for Shift {
        const NAME: &'static str = "shift";

        fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
            base + self.by.val().unsqueeze()
        }
    }
    let (x, base, by) = (noise([2, 4], 0), noise([4, 3], 9), noise([3], 30));
    let weight =
        parameter(base.clone()).apply_reparameterization(Attach(Some(Shift { by: parameter(by.clone()) })));
    let expected = x.clone().matmul(base + by.unsqueeze());
    assert_close(&floats(ops::linear(x, &weight, None)), &floats(expected), 1e-6, "a shifted weight");
}

#[test]
fn a_transposed_weights_gradient_is_contiguous() {
    let (x, table) = (noise([3, 5], 0), noise([7, 5], 20).require_grad());
    let weight = Weight::from(table.clone()).transposed();
    let targets = Tensor::from_data([0, 6, 2], &device());
    let loss = ops::linear_cross_entropy(x.clone(), weight.clone(), None, targets, CrossEntropy::default());
    for loss in [ops::linear(x, weight, None).sum(), loss.mean] {
        let gradient = table.grad(&loss.backward()).unwrap();
        assert_eq!(gradient.dims(), [7, 5]);
        assert!(gradient.try_into_primitive::<Flex>().unwrap().is_contiguous());
    }
}
