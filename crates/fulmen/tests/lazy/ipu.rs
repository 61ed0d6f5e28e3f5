//! The simulated IPU: its plan, its rounding and its memory.

use burn::module::Param;
use burn::tensor::FloatDType;
use fulmen::accelerators::{IpuConfig, IpuSim, Overflow};
use fulmen::options::Precision::True16;
use fulmen::prelude::*;
use fulmen::{Bound, Error, TrainerBuilder};

use crate::stat;
use crate::support::creep::{assert_only_stochastic_rounding_creeps, weights};
use crate::support::noisy::{self, values};
use crate::support::*;

fn simulated(configure: impl FnOnce(&mut IpuConfig)) -> TrainerBuilder {
    let mut config = IpuConfig::default();
    configure(&mut config);
    quiet().custom_accelerator(IpuSim::new(config).unwrap())
}

#[test]
fn two_ipus_get_the_ipu_strategy_and_count_as_dp_does() -> Result<()> {
    let mut trainer = quiet().accelerator("ipu-sim").devices(2).max_epochs(1).build()?;
    assert_eq!(trainer.options().strategy, "ipu");
    assert_eq!(trainer.estimated_stepping_batches(numbers(64))?, Bound::Finite(64));
    assert_refused(simulated(|config| config.auto_select = Some(2)).devices(3).build(), &["1 to 2"]);
    assert_refused(
        simulated(|_| ()).strategy("fsdp").devices(2).build(),
        &["`fsdp` gathers weights within a step"],
    );
    assert_refused(quiet().accelerator("cpu").strategy("ipu").build(), &["needs accelerator = `ipu-sim`"]);
    Ok(())
}

#[test]
fn a_setting_out_of_range_is_named() {
    type Change = fn(&mut IpuConfig);
    let mistakes: [(Change, _); _] = [
        (|config| config.auto_select = Some(65), "auto_select = 65"),
        (|config| config.device_iterations = 0, "device_iterations = 0"),
        (|config| config.on_chip_bytes = 0, "on_chip_bytes = 0"),
    ];
    for (change, words) in mistakes {
        let mut config = IpuConfig::default();
        change(&mut config);
        assert_refused(IpuSim::new(config), &[words]);
    }
}

#[test]
fn only_stochastic_rounding_lets_small_updates_move_an_f16_weight() {
    assert_only_stochastic_rounding_creeps(|rounds, seed| {
        simulated(|config| {
            (config.auto_select, config.remote_buffers) = (Some(1), true);
            (config.stochastic_rounding, config.seed) = (rounds, seed);
        })
    });
}

#[test]
fn replicas_that_round_at_random_see_the_same_weights() -> Result<()> {
    let seen = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let notebook = seen.clone();
    let model = |device: &Device| Param::from_tensor(Tensor::<1>::full([64], 1000.0, device));
    let task = Script::new(model, move |weight, _, _| {
        notebook.lock().unwrap().push(values(weight));
        Ok((weight.val().cast(FloatDType::F32).sum() * 0.1).into())
    });
    let builder = simulated(|config| config.stochastic_rounding = true).devices(2).precision(True16);
    builder.max_steps(5).build()?.fit(task, numbers(2).batch_size(2))?;
    let seen = seen.lock().unwrap();
    assert!(seen.len() == 10 && seen.chunks(2).all(|step| step[0] == step[1]) && seen[8] != seen[0]);
    Ok(())
}

#[test]
fn an_f16_overflow_becomes_nan_or_the_largest_number() -> Result<()> {
    let doubled = |overflow| -> Result<f32> {
        let double = each_step(|ctx, _| {
            let large = Tensor::<1>::from_floats([-60_000.0], ctx.device()).cast(FloatDType::F16);
            Ok((large * 2.0).into_scalar::<f32>())
        });
        let mut trainer =
            simulated(|config| config.overflow = overflow).max_steps(1).callback(double).build()?;
        trainer.fit(steady(), numbers(1))?;
        Ok(notes(&trainer)[0])
    };
    assert!(doubled(Overflow::Nan)?.is_nan());
    assert_eq!(doubled(Overflow::Saturate)?, -65_504.0);
    Ok(())
}

#[test]
fn device_iterations_start_the_ipu_less_often_and_change_no_weight() -> Result<()> {
    let run = |iterations| -> Result<_> {
        let runs = each_step(|ctx, _| Ok(stat(ctx, "graphs_run")));
        let builder = simulated(|config| config.device_iterations = iterations).max_steps(12).callback(runs);
        let loss = |net: &noisy::Net, batch, step: &mut Step| Ok(net.loss(&batch, step.device()).into());
        let task = Script::new(|device| noisy::Net::new(6, 0.3, device), loss)
            .optimized(|| Optimization::adam(0.05));
        let mut trainer = builder.build()?;
        let model = trainer.fit(task, numbers(600).batch_size(6))?.model;
        let runs = notes::<u64>(&trainer);
        Ok((values(&model), runs[11] - runs[3]))
    };
    let (each, every_fourth) = (run(1)?, run(4)?);
    assert_eq!((each.0, each.1, 2), (every_fourth.0, 8, every_fourth.1));
    Ok(())
}

#[test]
fn remote_buffers_let_a_model_fit_whose_optimizer_state_does_not() -> Result<()> {
    // The weights take 4 MB, and so do their gradient and each of Adam's moments.
    let fit = |remote_buffers, megabytes: u64| {
        let builder = simulated(|config| {
            (config.remote_buffers, config.on_chip_bytes) = (remote_buffers, megabytes * 1_000_000)
        });
        builder
            .max_steps(3)
            .build()?
            .fit(weights(1_000_000, 1.0).optimized(|| Optimization::adam(0.1)), numbers(1))
    };
    assert!(matches!(assert_fails(fit(false, 15), &["on_chip_bytes = 15000000"]), Error::OutOfMemory { .. }));
    assert_near(values(&fit(true, 15)?.model)[0], 0.7);
    assert_fails(fit(true, 7), &["on_chip_bytes = 7000000"]);
    Ok(())
}

#[test]
fn automatic_micro_batches_fit_a_step_into_the_chip() -> Result<()> {
    // Each item makes activations of 400 kB, several times over.
    let loss = |weight: &Param<Tensor<1>>, batch: Batch, step: &mut Step| {
        let items = Tensor::<1, Int>::from_data(
            &Vec::from_iter(batch.iter().map(|&it| it as i32))[..],
            step.device(),
        );
        let squares = (items.float().unsqueeze_dim::<2>(1) * 0.1 + weight.val().unsqueeze()).sin().square();
        // One long sum in f32 would round differently for each size.
        squares.mean_dim(0).reshape([250, 400]).mean_dim(1).mean()
    };
    let task = Script::new(
        |device| Param::from_tensor(Tensor::<1>::ones([100_000], device)),
        move |weight, batch, step| Ok((loss(weight, batch, step) * 1e4).into()),
    );
    let task = task.validated(move |weight, batch, step| {
        let loss = loss(weight, batch, step);
        step.log("val_loss", loss);
        Ok(())
    });
    let fit = |builder: TrainerBuilder| {
        builder.batch_size(16).max_epochs(1).build()?.fit(task.clone(), (numbers(48), numbers(16)))
    };
    let small = || simulated(|config| config.on_chip_bytes = 8_000_000);
    assert!(matches!(assert_fails(fit(small()), &["on_chip_bytes = 8000000"]), Error::OutOfMemory { .. }));

    let (fitted, said) = diagnostics(|| fit(small().auto_micro_batches(true)));
    let (fitted, unlimited) = (fitted?, fit(quiet())?);
    assert!(said.contains("ran out of memory at step 1; going on with micro-batches of 8"), "{said}");
    noisy::assert_close(&values(&fitted.model), &values(&unlimited.model));
    assert_near(fitted.metrics["val_loss"], unlimited.metrics["val_loss"]);
    Ok(())
}
