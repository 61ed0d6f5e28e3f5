//! `ops::jit` against the plain call of the same function.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread;

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::tensor::StreamId;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{TrainerBuilder, ops};
use fulmen_models::{Architecture, AutoCausalLm, CausalLm, Lora, ModelConfig};
use serde_json::json;
use tempfile::tempdir;

use crate::devices::models;
use crate::support::noisy::{assert_close, values};
use crate::support::*;
use crate::{stat, trainer};

type Tokens = Tensor<2, Int>;

fn language_loss(model: &AutoCausalLm, (x, y): (Tokens, Tokens)) -> Tensor<1> {
    model.loss(model.hidden_states(x), y).mean
}

/// GPT-2 with dropout, tied weights and recomputable blocks.
fn language_task(lora: Option<Lora>, is_replayed: bool) -> Script<AutoCausalLm> {
    let model = move |device: &Device| {
        let mut config = models::gpt2();
        config["resid_pdrop"] = json!(0.3);
        let config = ModelConfig::parse(&config.to_string()).unwrap();
        let model = AutoCausalLm::from_config(&config, device).unwrap();
        lora.iter().fold(model, |model, lora| lora.apply(model).unwrap())
    };
    let train = move |model: &AutoCausalLm, batch: Batch, step: &mut Step| {
        let tokens = |stride: usize| {
            let rows =
                batch.iter().flat_map(|item| (0..16).map(move |at| ((item + at * stride) % 31) as i32));
            Tensor::from_data(TensorData::new(rows.collect(), [batch.len(), 16]), step.device())
        };
        let input = (tokens(7), tokens(3));
        let loss =
            if is_replayed { ops::jit(model, input, language_loss)? } else { language_loss(model, input) };
        // A draw after the function must find the generator as the plain call leaves it.
        Ok((loss * Tensor::random([1], Default::default(), step.device())).into())
    };
    Script::new(model, train).optimized(|| Optimization::sgd(0.5))
}

fn assert_replay_changes_nothing(lora: Option<Lora>, builder: impl Fn() -> TrainerBuilder) -> Result<()> {
    let fit = |is_replayed, steps: u64| {
        let compiled = each_step(|ctx, _| Ok(stat(ctx, "graphs_compiled")));
        let mut trainer = builder().max_steps(steps).callback(compiled).build()?;
        let model = trainer.fit(language_task(lora.clone(), is_replayed), numbers(64).batch_size(2))?.model;
        anyhow::Ok((values(&model), notes::<u64>(&trainer)))
    };
    let ((replayed, compiled), (plain, _), (early, _)) = (fit(true, 6)?, fit(false, 6)?, fit(false, 0)?);
    assert_close(&replayed, &plain);
    assert_eq!(compiled[1], compiled[5]);
    assert!(
        plain.iter().zip(early).any(|(late, early)| (late - early).abs() > 1e-2),
        "not training would pass"
    );
    Ok(())
}

#[test]
fn it_trains_as_the_plain_call_does() -> Result<()> {
    assert_replay_changes_nothing(None, trainer)
}

#[test]
fn it_recomputes_blocks_with_the_same_masks_on_two_devices() -> Result<()> {
    assert_replay_changes_nothing(None, || trainer().devices(2).activation_checkpointing(true))
}

#[test]
fn it_trains_adapters_with_a_scaled_loss_and_accumulation() -> Result<()> {
    assert_replay_changes_nothing(Some(Lora::new(2)), || {
        trainer().precision(Precision::Mixed16).accumulate_grad_batches(2)
    })
}

#[test]
fn it_obeys_a_hook_that_freezes_and_resumes() -> Result<()> {
    let fit = |is_replayed, folder: &Path, steps: u64| {
        let freeze = each_step(|ctx, _| match ctx.progress().global_step() {
            3 => Ok(ctx.freeze("*.0.*")?),
            _ => Ok(()),
        });
        let builder = silent().accelerator("xla").devices(1).run_dir(folder).resume("auto").callback(freeze);
        let fitted = builder
            .max_steps(steps)
            .build()?
            .fit(language_task(None, is_replayed), numbers(64).batch_size(2));
        anyhow::Ok(values(&fitted?.model))
    };
    let (cut, unbroken) = (tempdir()?, tempdir()?);
    fit(true, cut.path(), 5)?;
    assert_close(&fit(true, cut.path(), 8)?, &fit(false, unbroken.path(), 8)?);
    Ok(())
}

#[test]
fn it_runs_in_a_recomputed_block_and_in_a_pipeline() -> Result<()> {
    fn noisy(weight: &Param<Tensor<1>>, x: Tensor<1>) -> Tensor<1> {
        x.random_like(Default::default()) * weight.val() + x.sin()
    }
    let fit = |builder: TrainerBuilder, call: fn(&Param<Tensor<1>>, Tensor<1>) -> Tensor<1>| {
        let task = script(|_, _, step| Ok(step.run_stages::<Tensor<1>>()?.square().mean().into())).staged(
            move || {
                Stages::with_input(|batch: &Batch, _| Tensor::<1>::ones([batch.len()], &Device::flex()))
                    .stage("a", move |pair: &Pair, x| Ok(ops::recompute(&pair.a, x, call)))
                    .stage("b", move |pair, x| Ok(call(&pair.b, x)))
                    .build()
            },
        );
        anyhow::Ok(builder.max_steps(4).build()?.fit(task, numbers(16).batch_size(4))?.model.values())
    };
    for builder in [trainer, || trainer().strategy("pipeline").devices(2)] {
        let plain = fit(builder(), noisy)?;
        assert!(plain.iter().all(|weight| weight.abs() > 0.01), "not training would pass: {plain:?}");
        assert_close(&fit(builder(), |weight, x| ops::jit(weight, x, noisy).unwrap())?, &plain);
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Scaled {
    pair: Pair,
    scale: f64,
}

fn scaled(device: &Device) -> Scaled {
    let zero = || Param::from_data([0.0], device);
    Scaled { pair: Pair { a: zero(), b: zero() }, scale: 1.0 }
}

fn items(batch: &Batch, step: &Step) -> Tensor<1> {
    Tensor::from_floats(&Vec::from_iter(batch.iter().map(|&item| item as f32))[..], step.device())
}

#[test]
fn the_function_runs_only_for_checks_and_for_new_arguments() -> Result<()> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let train = |model: &Scaled, batch: Batch, step: &mut Step| {
        let model = Scaled { scale: if batch[0] < 20 { 1.0 } else { 100.0 }, ..model.clone() };
        let loss = ops::jit(&model, items(&batch, step), |model, x| {
            CALLS.fetch_add(1, Relaxed);
            model.pair.a.val() * x.sum() * model.scale
        });
        Ok(loss?.into())
    };
    let task = Script::new(scaled, train).optimized(|| Optimization::sgd(1.0));
    let fitted = trainer().max_epochs(1).build()?.fit(task, numbers(23).batch_size(2))?;
    assert_eq!(fitted.model.pair.values(), [-(190.0 + 100.0 * 63.0), 0.0]);
    // Ten calls of one kind, one with another scale, and one with another shape.
    assert_eq!(CALLS.load(Relaxed), 4 + 1 + 1);
    Ok(())
}

#[test]
fn gradients_reach_its_inputs_and_not_the_weights_that_it_leaves_out() -> Result<()> {
    let train = |pair: &Pair, _, step: &mut Step| {
        let constant = Tensor::<1>::from_floats([3.0], step.device());
        let square = |pair: &Pair, (x, y): (Option<Tensor<1>>, Option<Tensor<1>>)| match (x, y) {
            (Some(x), _) => ops::jit(pair, x, |_, x| x.square()).unwrap(),
            (_, y) => y.unwrap(),
        };
        let (x, unused) = (pair.a.val() + constant, ops::jit(pair, pair.b.val(), |_, b| b * 2.0)?);
        drop(unused);
        Ok((ops::jit(pair, (Some(x.clone()), None), square)? + ops::jit(pair, (None, Some(x)), square)?)
            .into())
    };
    let task = script(train).optimized(|| Optimization::sgd(0.25));
    // The gradient is 2 (a + 3) + 1.
    assert_eq!(trainer().max_steps(3).build()?.fit(task, numbers(3))?.model.values(), [-3.0625, 0.0]);
    Ok(())
}

#[test]
fn each_of_more_weights_than_one_node_takes_gets_its_own_gradient() -> Result<()> {
    type Weights = Vec<Param<Tensor<1>>>;
    let model = |device: &Device| Weights::from_iter((0..130).map(|_| Param::from_data([0.0], device)));
    let train = |weights: &Weights, _, step: &mut Step| {
        let slopes = Tensor::arange(0..130, step.device()).float();
        let loss = ops::jit(weights, slopes, |weights, slopes| {
            (Tensor::cat(weights.iter().map(Param::val).collect(), 0) * slopes).sum()
        });
        Ok(loss?.into())
    };
    let model = trainer().max_steps(3).build()?.fit(Script::new(model, train), numbers(3))?.model;
    assert_eq!(values(&model), Vec::from_iter((0..130).map(|slope| -3.0 * slope as f32)));
    Ok(())
}

#[test]
fn a_seed_and_a_lack_of_autodiff_are_replayed() -> Result<()> {
    let train = |pair: &Pair, _, step: &mut Step| {
        let noise = ops::jit(pair, pair.b.val(), |_, b| {
            b.device().seed(7);
            b.without_autodiff().random_like(Default::default())
        })?;
        assert!(!noise.is_autodiff());
        step.log("noise", noise);
        Ok(pair.slope(1.0).into())
    };
    let noted = each_step(|ctx, _| Ok(ctx.metrics()["noise"]));
    let mut trainer = trainer().max_steps(4).log_every_n_steps(1).callback(noted).build()?;
    trainer.fit(script(train), numbers(4))?;
    let noise = notes::<f64>(&trainer);
    assert!(noise[0] > 0.0 && noise == [noise[0]; 4], "{noise:?}");
    Ok(())
}

#[test]
fn another_thread_of_the_trainer_goes_on_during_a_recording() -> Result<()> {
    static STREAM: OnceLock<StreamId> = OnceLock::new();
    let train = |pair: &Pair, _, _: &mut Step| {
        STREAM.get_or_init(StreamId::current);
        let loss = ops::jit(pair, pair.a.val(), |_, a| {
            let device = a.device();
            let count = move || Tensor::<1>::ones([3], &device).sum().into_scalar::<f32>();
            a * thread::spawn(|| STREAM.wait().executes(count)).join().unwrap()
        });
        Ok(loss?.into())
    };
    assert_eq!(trainer().max_steps(3).build()?.fit(script(train), numbers(3))?.model.values(), [-9.0, 0.0]);
    Ok(())
}

#[test]
fn validation_replays_too() -> Result<()> {
    let task = steady().validated(|pair, batch, step| {
        let loss = ops::jit(pair, items(&batch, step), |pair, x| (x + pair.a.val()).mean())?;
        step.log("val_loss", loss);
        Ok(())
    });
    let scores = each_step(|ctx, _| Ok(ctx.metrics()["val_loss"]));
    let mut trainer = trainer().max_epochs(2).callback(scores).build()?;
    trainer.fit(task, Data::new().train(numbers(1)).val(numbers(5)))?;
    assert_eq!(notes::<f64>(&trainer), [1.0, 0.0]);
    Ok(())
}

#[derive(Module, Debug)]
struct Stateful {
    weight: Param<Tensor<1>>,
    table: Tensor<1>,
    norm: BatchNorm,
}

#[test]
fn what_a_replay_would_get_wrong_is_refused() -> Result<()> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    static KEPT: Mutex<Option<Tensor<1>>> = Mutex::new(None);
    type Forward = fn(&Stateful, Tensor<1>) -> Tensor<1>;
    let cases: [(Forward, &[&str]); 7] = [
        (
            |model, x| {
                model.norm.running_mean.update(x.sum().without_autodiff());
                model.norm.running_mean.value_sync()
            },
            &["changes the module"],
        ),
        (|_, x| x * COUNT.fetch_add(1, Relaxed), &["call 2 differs", "`MulScalar`", "pass what changes"]),
        (|_, x| Tensor::from_floats([COUNT.fetch_add(1, Relaxed) as f32], &x.device()) * x, &["host data"]),
        (|model, x| x * model.table.clone().sum(), &["shape [3]", "neither a parameter nor an input"]),
        (|model, x| model.norm.forward(x.reshape([2, 1])).flatten(0, 1), &["changes the module"]),
        (|_, x| x.clone() * x.sum().into_scalar::<f32>(), &["cannot read a tensor"]),
        (|_, x| KEPT.lock().unwrap().insert(x.exp()).clone(), &["or keep one"]),
    ];
    for (forward, words) in cases {
        let model = |device: &Device| Stateful {
            weight: Param::from_data([1.0], device),
            table: Tensor::ones([3], device),
            norm: BatchNormConfig::new(1).init(device),
        };
        let train = move |model: &Stateful, batch: Batch, step: &mut Step| {
            let y = ops::jit(model, items(&batch, step), forward)?;
            let y = KEPT.lock().unwrap().take().into_iter().fold(y, |y, kept| y + kept.detach());
            Ok((y.sum() * model.weight.val()).into())
        };
        assert_fails(
            trainer().max_steps(3).build()?.fit(Script::new(model, train), numbers(8).batch_size(2)),
            words,
        );
    }
    Ok(())
}
