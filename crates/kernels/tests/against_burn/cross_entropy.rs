//! The last linear map together with its loss.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::log_softmax;
use fulmen_kernels::ops::{self, CrossEntropy};
use proptest::prelude::*;

use crate::harness::{
    Comparison, assert_close, assert_panics, case, cases, device, floats, noise, portable_device,
};
use crate::linear::form;

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn cross_entropy(
        [rows, width, classes] in prop_oneof![19 => [1..40_usize, 1..40, 2..600], 1 => [100..130_usize, 300..310, 290..300]],
        form in form(),
        has_bias: bool,
        ignored in prop_oneof![Just(-100_i64), Just(1)],
        period in 2..60_usize,
        smoothing in prop_oneof![Just(0.0), 0.0..=1.0],
        case in case(),
    ) {
        let target = |row: usize| if row % period == 1 { ignored } else { (row * 7919 % classes) as i64 };
        let count = (0..rows).filter(|&row| target(row) != ignored).count();
        Comparison {
            inputs: &|it| (it.next([rows, width]), form.make(it, [width, classes]), has_bias.then(|| it.next([classes]))),
            op: &|(x, held, bias)| {
                let targets = Tensor::from_data(&Vec::from_iter((0..rows).map(target))[..], &x.device());
                let options = CrossEntropy::default().label_smoothing(smoothing);
                let options = if ignored == -100 { options } else { options.ignore_index(ignored) };
                let loss = ops::linear_cross_entropy(x, held.weight, bias, targets, options);
                assert_eq!(loss.count(), count);
                // Summed, so that the gradients are large enough for the tolerance to mean something.
                loss.mean * count as f64
            },
            reference: &|(x, held, bias)| {
                let share = |row, class| match target(row) {
                    target if target == ignored => 0.0,
                    target => smoothing / classes as f64 + if target == class as i64 { 1.0 - smoothing } else { 0.0 },
                };
                let shares = (0..rows * classes).map(|place| share(place / classes, place % classes)).collect();
                let shares = Tensor::from_data(TensorData::new(shares, [rows, classes]), (&x.device(), DType::F64));
                let logits = bias.into_iter().fold(x.matmul((held.dense)()), |sum, bias| sum + bias.unsqueeze());
                -(log_softmax(logits, 1) * shares).sum()
            },
        }
        .check_with(case, |dtype| if dtype == DType::F64 { dtype } else { DType::F32 });
    }
}

/// The kernel, and the portable path in the same type.
fn devices() -> [Device; 2] {
    [device(), portable_device()]
}

fn leaf<const D: usize>(values: Tensor<D>, device: &Device) -> Tensor<D> {
    Tensor::from_data(values.into_data(), device).require_grad()
}

#[test]
fn many_blocks_of_rows_add_up() {
    let (rows, width, classes) = (260, 5, 22_000);
    let targets = Vec::from_iter((0..rows as i64).map(|row| if row % 7 == 0 { -100 } else { row * 83 }));
    let [kernel, portable] = devices().map(|device| {
        let (x, bias) = (leaf(noise([rows, width], 0), &device), leaf(noise([classes], 1), &device));
        let [table, a, b] =
            [[classes, width], [classes, 2], [2, width]].map(|it| leaf(noise(it, it[0] + it[1]), &device));
        let weight =
            ops::Weight::from(&crate::linear::adapted(table.clone(), Some([a.clone(), b.clone()]), 0.5));
        let (targets, options) = (Tensor::from_data(&targets[..], &device), CrossEntropy::default());
        let mean =
            ops::linear_cross_entropy(x.clone(), weight.transposed(), Some(bias.clone()), targets, options)
                .mean;
        let gradients = (mean.clone() * rows as f64).backward();
        let mut found = Vec::from([x, table, a, b].map(|it| floats(it.grad(&gradients).unwrap())));
        found.extend([floats(bias.grad(&gradients).unwrap()), floats(mean)]);
        found
    });
    kernel
        .iter()
        .zip(&portable)
        .for_each(|(kernel, portable)| assert_close(kernel, portable, 1e-4, "blocks"));
}

#[test]
fn ignored_rows_give_zeros_whatever_they_hold() {
    for device in devices() {
        let x = leaf(noise([2, 3], 0) * f32::NAN, &device);
        let (weight, bias) = (leaf(noise([3, 4], 9), &device), leaf(noise([4], 30), &device));
        let (targets, options) = (Tensor::from_data([-100, -100], &device), CrossEntropy::default());
        let loss = ops::linear_cross_entropy(x.clone(), weight.clone(), Some(bias.clone()), targets, options);
        let gradients = loss.mean.backward();
        assert_eq!((loss.count(), floats(loss.mean)), (0, vec![0.0]));
        assert_eq!(floats(x.grad(&gradients).unwrap()), [0.0; 6]);
        assert_eq!(floats(weight.grad(&gradients).unwrap()), [0.0; 12]);
        assert_eq!(floats(bias.grad(&gradients).unwrap()), [0.0; 4]);
    }
}

#[test]
fn an_empty_batch_has_no_loss() {
    let (weight, targets) = (noise([3, 4], 0).require_grad(), Tensor::empty([0], &device()));
    let loss =
        ops::linear_cross_entropy(noise([0, 3], 0), weight.clone(), None, targets, CrossEntropy::default());
    assert_eq!(floats(weight.grad(&loss.mean.backward()).unwrap()), [0.0; 12]);
    assert_eq!((loss.count(), floats(loss.mean)), (0, vec![0.0]));
}

#[test]
fn a_target_that_is_no_class_is_never_accepted() {
    let [kernel, portable] = devices();
    // The last index is -1 when it is cut to 32 bits.
    for (target, ignored) in [(4, -100), (-1, -100), (-100, 0), (-1, i64::MAX)] {
        let loss = |device: &Device| {
            let (x, weight) = (leaf(noise([2, 3], 0), device), leaf(noise([3, 4], 9), device));
            let targets = Tensor::from_data([1, target], (device, DType::I32));
            ops::linear_cross_entropy(x, weight, None, targets, CrossEntropy::default().ignore_index(ignored))
                .mean
        };
        assert_panics(&["linear_cross_entropy", &format!("target {target} of row 1")], || loss(&kernel));
        assert!(floats(loss(&portable))[0].is_nan());
    }
}

#[test]
fn the_loss_of_a_layer_ignores_no_target() {
    let loss = |device: &Device, target| {
        let layer = Linear { weight: Param::from_tensor(leaf(noise([3, 4], 9), device)), bias: None };
        let targets = Tensor::from_data([1, target], device);
        floats(fulmen_kernels::linear_cross_entropy(&layer, leaf(noise([2, 3], 0), device), targets))
    };
    let [kernel, portable] = devices();
    assert_close(&loss(&portable, 3), &loss(&kernel, 3), 1e-6, "the mean");
    assert_panics(&["target -100"], || loss(&kernel, -100));
    assert!(loss(&portable, -100)[0].is_nan());
}

/// The sum of the exponentials is beyond f16, and its logarithm has more digits than either type.
#[test]
fn the_softmax_of_16_bit_logits_is_in_f32() {
    for dtype in [DType::BF16, DType::F16] {
        let [x, weight] = [[1, 1], [1, 70_000]].map(|shape| Tensor::ones(shape, (&device(), dtype)));
        let loss = ops::linear_cross_entropy(
            x,
            weight,
            None,
            Tensor::from_data([5], &device()),
            CrossEntropy::default(),
        );
        assert_close(&floats(loss.mean), &[70_000_f32.ln()], 1e-6, "the loss");
    }
}
