//! Bad options, and the debugging shorthands.

use std::time::Duration;

use fulmen::Bound;
use fulmen::accelerators::Cpu;
use fulmen::options::{Batches, Devices, Options, ValInterval};
use fulmen::prelude::*;
use fulmen::strategies::Parallel;

use crate::support::process::{part, run_part_under};
use crate::support::*;

#[test]
fn options_that_are_out_of_range_or_contradictory_name_the_value() {
    for (builder, parts) in [
        (quiet().accumulate_grad_batches(0), &["accumulate_grad_batches = 0"][..]),
        (quiet().batch_size(usize::MAX), &["batch_size", "at most"]),
        (quiet().log_every_n_steps(0), &["log_every_n_steps = 0"]),
        (quiet().gradient_clip_val(f64::NAN), &["gradient_clip_val = NaN"]),
        (quiet().limit_val_batches(1.5), &["limit_val_batches = 1.5"]),
        (quiet().limit_train_batches(0), &["limit_train_batches = 0"]),
        (quiet().min_epochs(5).max_epochs(2), &["min_epochs = 5", "max_epochs = 2"]),
        (quiet().overfit_batches(2).limit_train_batches(3), &["overfit_batches", "limit_train_batches"]),
        (
            quiet().val_check_interval(Span::Steps(5)).check_val_every_n_epoch(2),
            &["5 steps", "check_val_every_n_epoch"],
        ),
        (quiet().checkpoint_every_n_steps(5), &["enable_checkpointing"]),
        (quiet().collective_timeout(Duration::ZERO), &["collective_timeout"]),
        (quiet().devices(0), &["devices = 0"]),
        (quiet().strategy("single").devices(2), &["single", "devices = 2"]),
        (quiet().strategy("dp").num_nodes(2), &["num_nodes = 2", "ddp2"]),
        (quiet().strategy("ddp_spwan"), &["did you mean `ddp_spawn`?"]),
        (quiet().accelerator("abacus"), &["`abacus`", "`cpu`"]),
        (quiet().seed(u64::MAX), &["seed"]),
        (Trainer::on(Cpu).strategy("ddp"), &["`ddp`", "`fulmen` crate"]),
    ] {
        assert_refused(builder.build(), parts);
    }
}

#[test]
fn options_that_do_not_fit_the_data_are_refused_before_training() -> Result<()> {
    for (builder, loader, parts) in [
        (quiet(), numbers(0), &["training dataset is empty"][..]),
        (quiet(), shards(&[0, 0]), &["stream has no batch"]),
        (quiet(), numbers(4).batch_size(0), &["batch_size = 0"]),
        (quiet(), numbers(4).batch_size(5).drop_last(true), &["drop_last", "5", "4"]),
        (quiet(), shards(&[4]).shuffle(), &["cannot be shuffled"]),
        (quiet().limit_train_batches(0.2), numbers(4), &["limit_train_batches = 0.2", "4 batches"]),
        (quiet().limit_train_batches(0.5), shards(&[4]), &["no known length"]),
        (quiet().val_check_interval(9), numbers(4), &["val_check_interval = 9", "9 steps"]),
        (
            quiet().global_batch_size(8).batch_size(3).accumulate_grad_batches(2),
            numbers(9),
            &["global_batch_size = 8"],
        ),
    ] {
        let task = steady();
        assert_refused(builder.build()?.fit(task.clone(), loader), parts);
        assert_eq!(task.seen(), []);
    }
    assert_refused(quiet().build()?.fit(steady(), Data::new().val(numbers(1))), &["no training data"]);
    assert_refused(
        quiet().build()?.fit(steady(), (numbers(1), numbers(0))),
        &["validation dataset is empty"],
    );
    Ok(())
}

#[test]
fn options_read_as_people_write_them_and_survive_a_round_trip() -> Result<()> {
    let text = "max_steps = -1\nmax_time = '00:01:00:30'\nstop_after = '1_000 tokens'\ndevices = '0, 2'\n\
                limit_val_batches = 1.0\nlimit_test_batches = 1\nval_check_interval = '10 steps'\nfast_dev_run = true";
    let options: Options = toml::from_str(text)?;
    assert_eq!(options.max_steps, Some(Bound::Unbounded));
    assert_eq!(options.max_time, Some(Duration::from_secs(3630).into()));
    assert_eq!(options.stop_after, Some(Span::counted(1000, "tokens")));
    assert_eq!(options.devices, Devices::List(vec![0, 2]));
    assert_eq!(
        (options.limit_val_batches, options.limit_test_batches),
        (Some(Batches::Fraction(1.0)), Some(Batches::Count(1)))
    );
    assert_eq!(options.val_check_interval, Some(ValInterval::Every(Span::Steps(10))));
    assert_eq!(options.fast_dev_run, 1);
    assert_eq!(toml::from_str::<Options>(&toml::to_string(&options)?)?, options);
    Ok(())
}

#[test]
fn a_fast_dev_run_takes_a_few_batches_of_each_stage_and_writes_nothing() -> Result<()> {
    let root = tempfile::tempdir()?;
    let task = steady().validated(|_, batch, step| {
        step.log("val_item", batch[0] as f64);
        Ok(())
    });
    let mut trainer = silent().default_root_dir(root.path()).max_epochs(9).fast_dev_run(2).build()?;
    let fitted = trainer.fit(task, (numbers(9), numbers(9)))?;
    assert_eq!((fitted.task.slices(), fitted.metrics["val_item"]), (vec![vec![0], vec![1]], 0.5));
    assert_eq!(trainer.predict(steady(), &fitted.model, numbers(9))?, [0, 1]);
    assert_eq!((fitted.run_dir, root.path().read_dir()?.count()), (None, 0));
    Ok(())
}

#[test]
fn overfitting_repeats_the_same_first_batches() -> Result<()> {
    let fitted = quiet()
        .max_epochs(2)
        .overfit_batches(2)
        .build()?
        .fit(steady(), numbers(20).batch_size(2).shuffle())?;
    assert_eq!(fitted.task.slices(), [[0, 1], [2, 3], [0, 1], [2, 3]]);
    Ok(())
}

#[test]
fn the_core_and_the_cpu_alone_can_train() -> Result<()> {
    let fitted =
        Trainer::on(Cpu).max_steps(3).enable_checkpointing(false).build()?.fit(steady(), numbers(2))?;
    assert_eq!(fitted.model.values(), [-3.0, 0.0]);
    Ok(())
}

#[test]
fn a_strategy_of_several_processes_cannot_leave_them_unconnected() -> Result<()> {
    struct Forgetful;

    impl fulmen::Strategy for Forgetful {
        fn name(&self) -> &str {
            "forgetful"
        }

        fn topology(&self, devices: usize, _: &fulmen::options::Options) -> Result<fulmen::Topology> {
            Ok(fulmen::Topology::new(1, devices, 1))
        }
    }

    let trainer = |devices: usize| quiet().custom_strategy(Forgetful).devices(devices).max_steps(1).build();
    assert_eq!(trainer(1)?.fit(steady(), numbers(4))?.model.values(), [-1.0, 0.0]);
    assert_fails(trainer(2)?.fit(steady(), numbers(4)), &["`forgetful` needs `connect`"]);
    let missing = fulmen::Strategy::all_reduce(&Forgetful, &mut Vec::new()).unwrap_err();
    assert!(missing.to_string().contains("needs `all_reduce`"));
    Ok(())
}

#[test]
fn a_wrapped_strategy_reads_a_launchers_counts_as_the_one_inside_does() -> Result<()> {
    struct Wrapper(Parallel);

    impl fulmen::Strategy for Wrapper {
        fn name(&self) -> &str {
            "wrapper"
        }

        fn inner(&self) -> Option<&dyn fulmen::Strategy> {
            Some(&self.0)
        }
    }

    if part().is_none() {
        let launcher =
            "env RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1024";
        let folder = tempfile::tempdir()?;
        run_part_under(&Vec::from_iter(launcher.split(' ')), "rank", folder.path()).assert_success();
        return Ok(());
    }
    for (name, nodes) in [("ddp", 1), ("ddp2", 2)] {
        let mut wrapped = quiet().custom_strategy(Wrapper(Parallel::named(name)?)).max_steps(1).build()?;
        let topology = wrapped.plan(numbers(4))?.topology();
        assert_eq!((topology.nodes, topology.world_size()), (nodes, 2));
        assert_eq!(wrapped.options().strategy, "wrapper");
    }
    let contradiction = quiet().strategy("ddp").custom_strategy(Wrapper(Parallel::named("ddp")?)).build();
    assert_refused(contradiction, &["`ddp` contradicts the custom strategy `wrapper`"]);
    assert_refused(Parallel::named("single"), &["not a parallel strategy"]);
    Ok(())
}
