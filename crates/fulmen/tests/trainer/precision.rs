//! Training in 16 bits.

use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::tensor::{DType, FloatDType};
use fulmen::options::Precision::{Mixed16, MixedBf16, True16, True32, TrueBf16};
use fulmen::prelude::*;
use fulmen::{Fitted, TrainerBuilder};

use crate::resume::{assert_resumes_exactly, continuing};
use crate::support::noisy::{self, values};
use crate::support::process::{leave, part, pick_up, run_part};
use crate::support::*;

#[derive(Module, Debug)]
struct StockLayers {
    convolution: Conv2d,
    norm: BatchNorm,
    encoder: TransformerEncoder,
    output: Linear,
}

impl StockLayers {
    fn new(device: &Device) -> Self {
        Self {
            convolution: Conv2dConfig::new([1, 8], [3, 3]).with_bias(false).init(device),
            norm: BatchNormConfig::new(8).init(device),
            encoder: TransformerEncoderConfig::new(8, 16, 2, 1).with_dropout(0.0).init(device),
            output: LinearConfig::new(8, 1).init(device),
        }
    }

    /// Regresses a wave's amplitude from a 4×4 picture of it.
    fn loss(&self, batch: &Batch, step: &Step) -> Tensor<1> {
        assert_eq!(self.output.weight.dtype(), step.dtype().into());
        let amplitudes = noisy::features(batch, step.device()).1;
        let wave = Tensor::<1, Int>::arange(0..16, step.device()).float().cos().unsqueeze::<2>();
        let pictures = (amplitudes.clone() * wave).reshape([-1, 1, 4, 4]).cast(step.dtype());
        let places = self.norm.forward(self.convolution.forward(pictures)).flatten::<3>(2, 3).swap_dims(1, 2);
        let guesses =
            self.output.forward(self.encoder.forward(TransformerEncoderInput::new(places))).mean_dim(1);
        (guesses.squeeze_dim::<2>(1).cast(FloatDType::F32) - amplitudes).square().mean()
    }
}

fn fit_stock_layers(builder: TrainerBuilder) -> Result<Fitted<Script<StockLayers>>> {
    let task = Script::new(StockLayers::new, |net, batch, step| Ok(net.loss(&batch, step).into()));
    let task = task.optimized(|| Optimization::adam(0.01).cosine(60)).validated(|net, batch, step| {
        step.log("val_loss", net.loss(&batch, step));
        Ok(())
    });
    let loader = numbers(32).batch_size(32);
    Ok(builder.max_epochs(60).check_val_every_n_epoch(60).build()?.fit(task, (loader.clone(), loader))?)
}

#[test]
fn convolution_batch_norm_and_a_transformer_learn_in_every_precision() -> Result<()> {
    let precisions = [
        (True32, DType::F32),
        (Mixed16, DType::F32),
        (MixedBf16, DType::F32),
        (True16, DType::F16),
        (TrueBf16, DType::BF16),
    ];
    for (precision, kept_as) in precisions {
        let fitted = fit_stock_layers(quiet().precision(precision))?;
        // Guessing 0 scores a half, and validation needs the running statistics to be right.
        assert!(fitted.metrics["val_loss"] < 0.02, "{precision}: {}", fitted.metrics["val_loss"]);
        assert_eq!(
            [fitted.model.output.weight.dtype(), fitted.model.norm.running_var.value().dtype()],
            [kept_as; 2]
        );
    }
    Ok(())
}

#[test]
fn an_overflow_moves_neither_weights_nor_moments_nor_the_schedule() -> Result<()> {
    let run = |slopes: &'static [f32]| -> Result<_> {
        let task = script(|pair, batch, _| Ok(pair.slope(slopes[batch[0]]).into()));
        let scales = each_step(|ctx, report| Ok((report.updated(), ctx.loss_scale().unwrap())));
        let mut trainer = quiet().precision(Mixed16).max_epochs(1).callback(scales).build()?;
        let fitted = trainer
            .fit(task.optimized(|| Optimization::adam(0.1).step_decay(1, 0.5)), numbers(slopes.len()))?;
        Ok((fitted.model.values(), notes::<(bool, f64)>(&trainer)))
    };
    let (weights, steps) = run(&[1.0, 0.5, 1e4, -1.0, 0.25])?;
    assert_eq!(steps, [(true, 32768.0), (true, 32768.0), (false, 16384.0), (true, 16384.0), (true, 16384.0)]);
    assert_eq!(weights, run(&[1.0, 0.5, -1.0, 0.25])?.0);
    Ok(())
}

#[test]
fn loss_scaling_keeps_a_gradient_below_the_range_of_f16() -> Result<()> {
    let tiny = script(|pair, _, _| Ok((pair.a.val().cast(FloatDType::F32) * 2_f32.powi(-30)).into()));
    assert_eq!(
        quiet().precision(Mixed16).max_steps(1).build()?.fit(tiny, numbers(1))?.model.values()[0],
        -(2_f32.powi(-30))
    );
    Ok(())
}

#[test]
fn a_zero_gradient_leaves_adams_weights_finite_and_unchanged() -> Result<()> {
    for precision in [Mixed16, True16] {
        let flat = script(|pair, _, _| Ok(pair.slope(0.0).into())).optimized(|| Optimization::adam(0.1));
        let mut trainer = quiet()
            .precision(precision)
            .max_steps(3)
            .callback(each_step(|_, report| Ok(report.updated())))
            .build()?;
        assert_eq!(trainer.fit(flat, numbers(1))?.model.values(), [0.0, 0.0]);
        assert_eq!(notes::<bool>(&trainer), [true; 3]);
    }
    Ok(())
}

#[test]
fn a_gradient_that_no_scale_can_save_ends_the_run() -> Result<()> {
    let broken = script(|pair, _, _| Ok(pair.slope(f32::NAN).into()));
    assert_fails(
        quiet().precision(Mixed16).build()?.fit(broken, numbers(1)),
        &["least loss scale", "`a`", "step 30"],
    );
    Ok(())
}

#[test]
fn only_stochastic_rounding_lets_small_updates_move_a_16_bit_weight() {
    creep::assert_only_stochastic_rounding_creeps(|rounds, seed| {
        quiet().stochastic_rounding(rounds).seed(seed)
    });
}

#[test]
fn a_16_bit_run_resumes_to_the_same_bits() -> Result<()> {
    assert_resumes_exactly(tempfile::tempdir()?.path(), |builder| builder.precision(Mixed16), noisy::data())?;
    let clipping = |builder: TrainerBuilder| builder.precision(MixedBf16).gradient_clip_val(0.5);
    assert_resumes_exactly(tempfile::tempdir()?.path(), clipping, noisy::data())?;
    let rounding = |builder: TrainerBuilder| {
        builder.precision(TrueBf16).stochastic_rounding(true).strategy("dp").devices(2)
    };
    assert_resumes_exactly(tempfile::tempdir()?.path(), rounding, noisy::data())
}

#[test]
fn a_checkpoint_keeps_its_loss_scale_and_resumes_in_another_precision() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |precision, steps: u64| -> Result<_> {
        let mut trainer = continuing(dir.path()).precision(precision).max_steps(steps).build()?;
        let model = trainer.fit(script(|pair, _, _| Ok(pair.slope(4.0).into())), numbers(1))?.model;
        Ok((model.values()[0], model.a.dtype()))
    };
    // The first two steps overflow, and after a resume none may.
    assert_eq!(
        [run(True16, 3)?, run(True16, 4)?, run(True32, 5)?],
        [(-4.0, DType::F16), (-8.0, DType::F16), (-12.0, DType::F32)]
    );
    Ok(())
}

#[test]
fn an_input_that_was_not_cast_is_explained() -> Result<()> {
    let forward = |layer: &Linear, _, step: &mut Step| {
        Ok(layer.forward(Tensor::<2>::ones([2, 2], step.device())).mean().into())
    };
    let task = Script::new(|device| LinearConfig::new(2, 2).init(device), forward);
    assert_fails(
        quiet().precision(MixedBf16).build()?.fit(task, numbers(1)),
        &["`bf16-mixed`", "`step.dtype()`"],
    );
    Ok(())
}

#[test]
fn activation_checkpointing_changes_no_weight() -> Result<()> {
    let [plain, recomputed] =
        [false, true].map(|is_on| fit_stock_layers(quiet().activation_checkpointing(is_on)));
    noisy::assert_close(&values(&recomputed?.model.output), &values(&plain?.model.output));
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn activation_checkpointing_holds_fewer_activations_after_the_forward_pass() -> Result<()> {
    /// Notes the resident memory between the two passes.
    struct Gauge(std::path::PathBuf, String);

    impl Callback for Gauge {
        fn on_before_backward(&mut self, ctx: &mut Context, _: &[Tensor<1>]) -> Result<()> {
            leave(
                &self.0,
                &self.1,
                &ctx.device_stats()[0].iter().find(|(name, _)| name == "resident_bytes").unwrap().1,
            );
            Ok(())
        }
    }

    let Some((setting, dir)) = part() else {
        let dir = tempfile::tempdir()?;
        let [off, on] = ["off", "on"].map(|setting| {
            run_part(setting, dir.path()).assert_success();
            pick_up::<f64>(dir.path(), setting)
        });
        assert!(on < off - 40e6, "{on} bytes against {off}");
        return Ok(());
    };
    // Twenty activations of 4 MB, each cheap to recompute.
    let model = |device: &Device| Param::from_tensor(Tensor::<1>::ones([1_000_000], device));
    let task =
        Script::new(model, |weight, _, _| Ok((0..20).fold(weight.val(), |x, _| x.sin()).mean().into()));
    quiet()
        .activation_checkpointing(setting == "on")
        .callback(Gauge(dir, setting))
        .max_steps(1)
        .build()?
        .fit(task, numbers(1))?;
    Ok(())
}
