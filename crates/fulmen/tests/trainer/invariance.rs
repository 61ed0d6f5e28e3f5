//! The result depends neither on how a batch is cut nor on the precision.

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::tensor::FloatDType;
use fulmen::callbacks::LearningRateFinder;
use fulmen::kernels::Tuned;
use fulmen::options::Options;
use fulmen::options::Precision::{Mixed16, MixedBf16};
use fulmen::prelude::*;
use fulmen::{Strategy, Topology, TrainerBuilder};

use crate::support::*;

fn column(values: [f32; 2], device: &Device, dtype: FloatDType) -> Tensor<2> {
    Tensor::<1>::from_floats(values, device).unsqueeze_dim::<2>(1).cast(dtype)
}

fn norm(momentum: f64) -> impl Fn(&Device) -> BatchNorm + Send + Sync {
    move |device| BatchNormConfig::new(1).with_momentum(momentum).init(device)
}

/// The whole layer runs in the first stage, and a second one must own something.
fn two_stages(input: fn(&Batch, FloatDType) -> Tensor<2>) -> Stages<BatchNorm, Batch> {
    let first = Stages::with_input(input).stage("gamma", |norm: &BatchNorm, x| Ok(norm.forward(x)));
    let first = first.owning("running_mean").owning("running_var").sharing("beta");
    first.stage("beta", |_, x| Ok(x)).build()
}

fn loss(output: Tensor<2>) -> Loss {
    (output.cast(FloatDType::F32).mean() * 0.01).into()
}

fn running_mean(builder: TrainerBuilder, task: Script<BatchNorm>, data: DataLoader<Batch>) -> f64 {
    let fitted = builder.max_epochs(1).build().unwrap().fit(task, data).unwrap();
    fitted.model.running_mean.value().into_scalar()
}

#[test]
fn a_skipped_slice_leaves_no_trace_in_batch_norm() {
    let task = Script::new(norm(0.1), |_, batch, step| {
        let output = step.run_stages()?;
        Ok(if batch == [1] { Loss::skip() } else { loss(output) })
    });
    let task = task.staged(|| {
        two_stages(|batch, dtype| {
            column([if batch == &[1] { f32::NAN } else { 1.0 }, 3.0], &Device::flex().autodiff(), dtype)
        })
    });
    let pipeline = || quiet().strategy("pipeline").devices(2).batch_size(3).pipeline_chunks(3);
    for (name, builder) in [
        ("one device", quiet()),
        ("accumulation", quiet().accumulate_grad_batches(3)),
        ("dp", quiet().strategy("dp").devices(2).accumulate_grad_batches(3)),
        ("pipeline", pipeline()),
        ("recomputing pipeline", pipeline().pipeline_recompute(fulmen::options::Recompute::Always)),
    ] {
        let mean = running_mean(builder, task.clone(), numbers(3));
        assert!((mean - 0.38).abs() < 1e-6, "{name}: {mean}");
    }
    let mean = running_mean(quiet().precision(MixedBf16).accumulate_grad_batches(3), task, numbers(3));
    assert!((mean - 0.38).abs() < 0.002, "{mean}");
}

#[test]
fn an_input_that_the_stages_make_themselves_trains_batch_norm_under_any_strategy() {
    let task = Script::new(norm(0.1), |_, _, step| Ok(loss(step.run_stages()?)))
        .staged(|| two_stages(|_, dtype| column([1.0, 3.0], &Device::flex(), dtype)));
    for builder in [quiet().strategy("pipeline").devices(2), quiet(), quiet().strategy("dp").devices(2)] {
        assert_near(running_mean(builder, task.clone(), numbers(1)), 0.2);
    }
}

#[test]
fn a_mixed_precision_rounds_no_small_change_of_a_statistic_away() {
    type Call = fn(&BatchNorm, Tensor<2>) -> Tensor<2>;
    let layers: [(_, Call); 2] = [("forward", BatchNorm::forward), ("tuned", BatchNorm::tuned)];
    for (name, layer) in layers {
        for (calls, recomputes) in [(1, false), (2, false), (1, true), (2, true)] {
            let task = Script::new(norm(0.01), move |norm, _, step| {
                let forward = |_| layer(norm, column([2.0, 4.0], step.device(), step.dtype()));
                Ok(loss(Tensor::cat((0..calls).map(forward).collect(), 0)))
            });
            for precision in [MixedBf16, Mixed16] {
                let builder = quiet().precision(precision).activation_checkpointing(recomputes);
                let mean = running_mean(builder, task.clone(), numbers(500 / calls));
                assert!((mean - 2.98).abs() < 0.012, "{name} in {precision}, {calls} calls a step: {mean}");
            }
        }
    }
}

#[test]
fn a_step_that_also_evaluates_sees_the_true_statistics() -> Result<()> {
    let task = Script::new(norm(0.5), |norm, _, step| {
        let input = column([2.0, 4.0], step.device(), step.dtype());
        let evaluated = norm.valid().forward(input.clone().without_autodiff());
        step.log("evaluated", evaluated.cast(FloatDType::F32).mean());
        Ok(loss(norm.forward(input)))
    });
    let mut trainer = quiet().precision(MixedBf16).max_epochs(1).build()?;
    let fitted = trainer.fit(task.optimized(|| Optimization::sgd(0.0)), numbers(2))?;
    // After one step the mean is 1.5 and the variance 1.
    assert!((fitted.metrics["evaluated"] - 1.5).abs() < 0.02, "{}", fitted.metrics["evaluated"]);
    assert_near(fitted.model.running_mean.value().into_scalar::<f32>(), 2.25);
    Ok(())
}

#[test]
fn no_other_use_of_a_batch_norm_passes_for_an_update() -> Result<()> {
    type Use = fn(&BatchNorm, Tensor<2>) -> Tensor<1>;
    let uses: [(&str, usize, Use); _] = [
        ("a frozen copy", 1, |norm, x| norm.clone().freeze().forward(x).mean()),
        ("a frozen copy beside two calls", 2, |norm, x| norm.clone().freeze().forward(x).mean()),
        ("an input without autodiff", 1, |norm, x| norm.forward(x.without_autodiff()).mean()),
        ("its bias", 1, |norm, _| norm.beta.val()),
    ];
    for (name, calls, other_use) in uses {
        let task = Script::new(norm(0.5), move |norm, _, step| {
            let input = column([2.0, 4.0], step.device(), step.dtype());
            step.log("seen", other_use(norm, input.clone()).cast(FloatDType::F32));
            Ok(loss(Tensor::cat((0..calls).map(|_| norm.forward(input.clone())).collect(), 0)))
        });
        let run = |builder: TrainerBuilder| -> Result<[f64; 2]> {
            let task = task.clone().optimized(|| Optimization::sgd(0.0));
            let fitted = builder.max_epochs(1).build()?.fit(task, numbers(3))?;
            Ok([fitted.metrics["seen"], fitted.model.running_mean.value().into_scalar()])
        };
        let (mixed, exact) = (run(quiet().precision(MixedBf16))?, run(quiet())?);
        assert!(
            mixed.iter().zip(exact).all(|(a, b)| (a - b).abs() < 0.02),
            "{name}: {mixed:?}, not {exact:?}"
        );
    }
    Ok(())
}

#[test]
fn the_loss_scale_does_not_depend_on_the_cut() -> Result<()> {
    let slopes = [0.5, 3.0, 1.0, 20.0, 20.0, 20.0, 20.0, 2.0];
    for tokens in [1, 1024] {
        let task = script(move |pair, batch, step| {
            let loss = pair.a.val().cast(FloatDType::F32) * slopes[step.progress().global_step() as usize];
            step.count("tokens", (tokens * batch.len()) as u64);
            Ok(Loss::mean_over(loss, tokens * batch.len()))
        });
        let run = |builder: TrainerBuilder| -> Result<_> {
            let scales = each_step(|ctx, report| Ok((report.updated(), ctx.loss_scale())));
            let mut trainer = builder.precision(Mixed16).max_epochs(1).callback(scales).build()?;
            let fitted = trainer.fit(task.clone(), numbers(16))?;
            Ok((
                notes::<(bool, Option<f64>)>(&trainer),
                fitted.model.values(),
                fitted.progress.counter("tokens"),
            ))
        };
        let whole = run(quiet().batch_size(2))?;
        assert_eq!(whole.0.iter().filter(|(updated, _)| !updated).count(), 4);
        assert_eq!(run(quiet().accumulate_grad_batches(2))?, whole, "{tokens} tokens an item");
        assert_eq!(run(quiet().strategy("dp").devices(2).batch_size(2))?, whole, "{tokens} tokens an item");
    }
    Ok(())
}

#[test]
fn the_rate_finder_takes_the_global_batch_of_devices_that_each_take_a_batch() -> Result<()> {
    struct BatchPerDevice;

    impl Strategy for BatchPerDevice {
        fn name(&self) -> &str {
            "batch_per_device"
        }

        fn topology(&self, devices: usize, _: &Options) -> Result<Topology> {
            Ok(Topology::new(1, 1, devices).with_a_batch_per_device())
        }
    }

    let mut trainer = quiet().custom_strategy(BatchPerDevice).devices(3).batch_size(2).build()?;
    assert_eq!(trainer.plan(numbers(60))?.global_batch_size(0), 6);
    let task = steady();
    LearningRateFinder::new().steps(10).run(&trainer, task.clone(), numbers(60))?;
    assert_eq!(crate::data::by_step(task.seen())[0], [0, 1, 2, 3, 4, 5]);
    Ok(())
}
