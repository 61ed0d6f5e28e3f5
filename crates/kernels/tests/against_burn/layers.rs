//! Each tuned layer against burn's own.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::nn::activation::ActivationConfig;
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::nn::conv::Conv2dConfig;
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{
    BatchNorm, BatchNormConfig, Gelu, LayerNormConfig, LinearConfig, LinearLayout, PaddingConfig2d,
    RmsNormConfig, SwiGluConfig,
};
use burn::prelude::*;
use burn::tensor::{FloatDType, Gradients};
use fulmen_kernels::{Sequences, Tuned, linear_cross_entropy, ops};
use proptest::prelude::*;

use crate::harness::{
    assert_close, cases, channels_last, device, floats, generator, input, noise, on_threads, portable_device,
};

/// Gives every parameter values of its own, also those that burn starts at 0 or 1.
struct Scramble(usize);

impl ModuleMapper for Scramble {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1000;
        parameter.map(|old| (noise(old.dims(), self.0) * 0.3).detach().require_grad())
    }
}

struct Collect<'a>(&'a Gradients, Vec<Vec<f32>>);

impl ModuleVisitor for Collect<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        self.1.push(floats(parameter.val().grad(self.0).expect("every parameter has a gradient")));
    }
}

/// Holds that the output and all gradients are burn's, and that threads and autodiff change no bit.
fn check<M: Module + Sync, const D: usize, const E: usize>(
    layer: impl FnOnce() -> M,
    x: Tensor<D>,
    burns: impl Fn(&M, Tensor<D>) -> Tensor<E>,
    tuned: impl Fn(&M, Tensor<D>) -> Tensor<E> + Sync,
) {
    let _turn = generator();
    let layer = layer().map(&mut Scramble(0));
    let both_passes = |forward: &dyn Fn(&M, Tensor<D>) -> Tensor<E>| {
        device().seed(7);
        let x = x.clone().detach().require_grad();
        let output = forward(&layer, x.clone());
        let gradients = (output.clone() * input(output.dims(), true)).sum().backward();
        let shape = output.dims().map(|size| size as f32).into();
        let mut found = Collect(&gradients, vec![shape, floats(output), floats(x.grad(&gradients).unwrap())]);
        layer.visit(&mut found);
        found.1
    };
    let (expected, found) = (both_passes(&burns), on_threads(3, || both_passes(&tuned)));
    assert_eq!(found[0], expected[0]);
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let scale = expected.iter().fold(1.0, |most, value| value.abs().max(most));
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            assert!((found - expected).abs() <= 1e-4 * scale, "tensor {index}: {found} is not {expected}");
        }
    }
    assert!(on_threads(1, || both_passes(&tuned)) == found);

    let (layer, x) = (layer.valid(), x.without_autodiff());
    let output = tuned(&layer, x.clone());
    assert!(!output.device().is_autodiff() && output.all_close(burns(&layer, x), Some(1e-4), Some(1e-3)));
}

fn padding() -> impl Strategy<Value = PaddingConfig2d> {
    let explicit =
        [0..3_usize, 0..3, 0..3, 0..3].prop_map(|[a, b, c, d]| PaddingConfig2d::Explicit(a, b, c, d));
    prop_oneof![Just(PaddingConfig2d::Valid), Just(PaddingConfig2d::Same), explicit]
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn linear(
        [items, rows, from, to] in prop_oneof![[1..4_usize, 1..9, 1..40, 1..40], [1..4_usize, 60..150, 200..700, 20..300]],
        [has_bias, is_strided, is_by_column] in any::<[bool; 3]>(),
    ) {
        let layout = if is_by_column { LinearLayout::Col } else { LinearLayout::Row };
        let layer = || LinearConfig::new(from, to).with_bias(has_bias).with_layout(layout).init(&device());
        check(layer, input([items, rows, from], is_strided), |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn gelu(shape in [1..300_usize, 1..300], spread in 0.1..15_f32, is_strided: bool, approximate: bool) {
        check(|| Gelu { approximate }, input(shape, is_strided) * spread, |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn layer_norm(
        shape in [1..5_usize, 1..90, 3..300],
        epsilon in 1e-6..0.5,
        [has_bias, is_strided] in any::<[bool; 2]>(),
    ) {
        let layer = || LayerNormConfig::new(shape[2]).with_epsilon(epsilon).with_bias(has_bias).init(&device());
        check(layer, input(shape, is_strided) + 3.0, |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn rms_norm(shape in [1..5_usize, 1..90, 3..300], epsilon in 1e-6..0.5, is_strided: bool) {
        let layer = || RmsNormConfig::new(shape[2]).with_epsilon(epsilon).init(&device());
        check(layer, input(shape, is_strided), |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn swiglu([rows, from, to] in [1..30_usize, 1..40, 1..40], [has_bias, is_strided] in any::<[bool; 2]>()) {
        let layer = || SwiGluConfig::new(from, to).with_bias(has_bias).init(&device());
        check(layer, input([rows, from], is_strided), |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn convolution(
        mut shape in [1..20_usize, 1..24, 7..15, 7..15],
        filters in 1..20_usize,
        groups in prop_oneof![3 => Just(1), 1 => 2..4_usize],
        [kernel, stride, dilation] in ([1..5_usize, 1..5], [1..4_usize, 1..4], [1..3_usize, 1..3]).prop_map(<[_; 3]>::from),
        padding in padding(),
        [has_bias, is_strided] in any::<[bool; 2]>(),
    ) {
        shape[1] *= groups;
        let config = Conv2dConfig::new([shape[1], filters * groups], kernel).with_stride(stride).with_dilation(dilation);
        let layer = || config.with_groups(groups).with_padding(padding).with_bias(has_bias).init(&device());
        check(layer, input(shape, is_strided), |it, x| it.forward(x), |it, x| it.tuned(x));
    }

    #[test]
    fn max_pooling(
        shape in [1..8_usize, 1..40, 7..30, 7..30],
        [kernel, stride, dilation] in ([2..5_usize, 2..5], [1..4_usize, 1..4], [1..3_usize, 1..3]).prop_map(<[_; 3]>::from),
        padding in prop_oneof![Just(PaddingConfig2d::Same), (0..2_usize).prop_map(|n| PaddingConfig2d::Explicit(n, 1, 0, n))],
        [has_ties, is_strided, is_channels_last] in any::<[bool; 3]>(),
    ) {
        let layer = || MaxPool2dConfig::new(kernel).with_strides(stride).with_dilation(dilation).with_padding(padding).init();
        let x = input(shape, is_strided);
        let laid_out = |x| if is_channels_last { channels_last(x) } else { x };
        check(layer, if has_ties { x.round() } else { x }, |it, x| it.forward(x), |it, x| it.tuned(laid_out(x)));
    }

    #[test]
    fn cross_entropy(
        [rows, width, classes] in prop_oneof![9 => [1..70_usize, 1..60, 2..700], 1 => [200..300_usize, 1..9, 11_000..12_000]],
        [has_bias, is_strided] in any::<[bool; 2]>(),
    ) {
        let targets = |x: &Tensor<2>| Tensor::<1, Int>::arange(0..rows as i64, &x.device()) * 7919 % classes as i64;
        check(
            || LinearConfig::new(width, classes).with_bias(has_bias).init(&device()),
            input([rows, width], is_strided) * 3.0,
            // Summed, so that the gradients are large enough for the tolerance to mean something.
            |it, x| CrossEntropyLoss::new(None, &x.device()).forward(it.forward(x.clone()), targets(&x)) * rows as f64,
            |it, x| linear_cross_entropy(it, x.clone(), targets(&x)) * rows as f64,
        );
    }

    #[test]
    fn transformer_encoder(
        [sequences, length, heads, features, hidden] in [1..4_usize, 1..110, 1..4, 3..20, 1..40],
        dropout in prop_oneof![Just(0.0), 0.1..0.5],
        [is_causal, is_padded, norm_first, is_gelu, is_strided] in any::<[bool; 5]>(),
    ) {
        let config = TransformerEncoderConfig::new(heads * features, hidden, heads, 1)
            .with_activation(if is_gelu { ActivationConfig::Gelu } else { ActivationConfig::Tanh })
            .with_norm_first(norm_first)
            .with_dropout(dropout);
        let padding = |x: &Tensor<3>| {
            let mask = noise([sequences, length], 9).greater_scalar(0.3).into_data();
            is_padded.then(|| Tensor::<2, Bool>::from_data(mask, &x.device()))
        };
        check(
            || config.init(&device()),
            input([sequences, length, heads * features], is_strided),
            |it, x| {
                let future = is_causal.then(|| generate_autoregressive_mask(sequences, length, &x.device()));
                let input = padding(&x).into_iter().fold(TransformerEncoderInput::new(x), TransformerEncoderInput::mask_pad);
                it.forward(future.into_iter().fold(input, TransformerEncoderInput::mask_attn))
            },
            |it, x| {
                let input = padding(&x).into_iter().fold(Sequences::new(x), Sequences::padded);
                it.tuned(if is_causal { input.causal() } else { input })
            },
        );
    }
}

#[test]
fn a_nan_is_never_lost() {
    let _turn = generator();
    for place in 0..4 {
        let mut values = [1.0, 4.0, 2.0, 3.0];
        values[place] = f32::NAN;
        let x = Tensor::<1>::from_floats(values, &device());
        let has_nan = |tensor: Tensor<1>| floats(tensor).into_iter().any(f32::is_nan);
        assert!(has_nan(
            MaxPool2dConfig::new([2, 2]).init().tuned(x.clone().reshape([1, 1, 2, 2])).flatten(0, 3)
        ));
        let channels = channels_last(x.clone().reshape([1, 1, 2, 2]).expand([1, 16, 2, 2]));
        assert!(floats(MaxPool2dConfig::new([2, 2]).init().tuned(channels)).into_iter().all(f32::is_nan));
        assert!(has_nan(ops::relu(x.clone())));
        assert!(has_nan(ops::dropout(x.clone(), 0.9)));
        let [ones, zeros] = [1.0, 0.0].map(|value| Tensor::full([1], value, &device()));
        let (shortcut, images) = (x.clone().reshape([4, 1]), noise([4, 1], 0));
        assert!(has_nan(
            ops::batch_norm_relu(images, Some(shortcut), ones, zeros, None, 1e-5).0.flatten(0, 1)
        ));
        assert!(has_nan(Gelu::new().tuned(x.clone())));
        assert!(has_nan(Gelu::new_approximate().tuned(x.clone())));
        assert!(has_nan(ops::swiglu(x.clone(), x.ones_like())));
        let head = burn::nn::Linear {
            weight: Param::from_tensor(noise([1, 4], 0)),
            bias: Some(Param::from_tensor(x)),
        };
        assert!(has_nan(linear_cross_entropy(&head, noise([1, 1], 0), Tensor::from_data([0], &device()))));
    }
}

#[test]
fn what_the_kernels_do_not_take_gets_burns_own_bits() {
    let same = |tuned: Tensor<2>, burns: Tensor<2>| {
        assert!(tuned.dtype() == burns.dtype() && floats(tuned) == floats(burns))
    };
    let x = noise([9, 50], 0) * 3.0;
    assert!(floats(Gelu::new().tuned(x.clone())) != floats(Gelu::new().forward(x.clone())));
    let declined = Tensor::from_data(x.to_data(), &portable_device());
    for x in [x.clone().cast(FloatDType::F16), x.clone().cast(FloatDType::F64), x.slice(s![..0]), declined] {
        same(Gelu::new().tuned(x.clone()), Gelu::new().forward(x));
    }
}

#[test]
fn frozen_parts_and_plain_inputs_get_no_gradient_and_stop_none() {
    let [first, frozen] =
        [(); 2].map(|()| burn::nn::Linear { weight: Param::from_tensor(noise([5, 5], 3)), bias: None });
    let (frozen, x) = (frozen.freeze(), noise([4, 5], 0).without_autodiff());
    let targets = Tensor::<1, Int>::from_data([0, 1, 2, 4], &device());
    let tuned =
        linear_cross_entropy(&frozen, frozen.tuned(first.tuned(x.clone())), targets.clone()).backward();
    let logits = frozen.forward(frozen.forward(first.forward(x)));
    let burns = CrossEntropyLoss::new(None, &device()).forward(logits, targets).backward();
    assert!(frozen.weight.grad(&tuned).is_none());
    assert!(first.weight.grad(&tuned).unwrap().all_close(
        first.weight.grad(&burns).unwrap(),
        Some(1e-4),
        Some(1e-6)
    ));
}

#[test]
fn batch_norm_keeps_burns_running_statistics_and_freezes_like_it() {
    let steps = |forward: fn(&BatchNorm, Tensor<3>) -> Tensor<3>, device: &Device| {
        let x = |step| Tensor::from_data((noise([4, 3, 7], step) * 3.0 + step as f64).into_data(), device);
        let layer = BatchNormConfig::new(3).with_momentum(0.3).with_epsilon(0.01).init(device);
        let mut found = Vec::from_iter((0..3).flat_map(|step| floats(forward(&layer, x(step)))));
        let layer = layer.freeze();
        for _ in 0..2 {
            found.extend(
                [&layer.running_mean, &layer.running_var].into_iter().flat_map(|it| floats(it.value_sync())),
            );
            found.extend(floats(forward(&layer, x(3))));
        }
        found.extend(floats(forward(&layer.valid(), x(4).without_autodiff())));
        found
    };
    for device in [device(), portable_device()] {
        assert_close(
            &steps(|it, x| it.tuned(x), &device),
            &steps(|it, x| it.forward(x), &device),
            1e-5,
            "BatchNorm",
        );
    }
}

#[test]
fn attention_keeps_burns_dropout_and_hidden_score_on_both_paths() {
    let _turn = generator();
    for device in [device(), portable_device()] {
        let layer = MultiHeadAttentionConfig::new(6, 2).with_dropout(0.4).with_min_float(-2.0).init(&device);
        let x = Tensor::<3>::from_data(noise([2, 3, 6], 0).into_data(), &device);
        let padding = Tensor::<2, Bool>::from_data([[true, false, false], [true; 3]], &device);
        // Drawing the weights would move the generator.
        layer.forward(MhaInput::self_attn(x.clone()));
        for layer in [layer.clone(), layer.freeze()] {
            let input = MhaInput::self_attn(x.clone()).mask_pad(padding.clone());
            device.seed(3);
            let burns = layer.forward(input.mask_attn(generate_autoregressive_mask(2, 3, &device))).context;
            device.seed(3);
            let tuned = layer.tuned(Sequences::new(x.clone()).causal().padded(padding.clone()));
            assert_close(&floats(tuned), &floats(burns), 1e-5, "MultiHeadAttention");
        }
    }
}
