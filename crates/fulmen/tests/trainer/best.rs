//! `best` holds the very weights that earned the best score in the run's history, whoever reads it.

use std::fs;
use std::path::Path;

use burn::module::Param;
use fulmen::callbacks::{LambdaCallback, ModelCheckpoint, WeightAveraging};
use fulmen::checkpoint::{Checkpoint, Load};
use fulmen::prelude::*;
use fulmen::{Bound, TrainerBuilder};

use crate::resume::continuing;
use crate::support::process::{part, run_part};
use crate::support::*;

/// `a` goes 1, 2, 3 and so on, and the score is its distance from `goal`.
fn climbing_past(goal: f32) -> Script {
    script(|pair, _, _| Ok(pair.slope(-1.0).into())).validated(move |pair, _, step| {
        step.log("val_loss", (pair.a.val() - goal).abs());
        step.log("a", pair.a.val());
        Ok(())
    })
}

fn blank() -> Pair {
    let weight = || Param::from_data([f32::NAN], &Device::flex());
    Pair { a: weight(), b: weight() }
}

fn saved_a(run: &Path, name: &str) -> f32 {
    Checkpoint::open(run.join("checkpoints").join(name)).unwrap().load_into(blank()).unwrap().values()[0]
}

fn averaging(builder: TrainerBuilder) -> TrainerBuilder {
    builder.max_epochs(4).callback(WeightAveraging::ema(0.5))
}

#[test]
fn every_reader_gets_the_average_that_earned_the_score() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (run, task) = (dir.path().join("run"), climbing_past(2.25));
    let ranked = ModelCheckpoint::min("val_loss").filename("top");
    let unbroken = averaging(continuing(&run)).callback(ranked).build()?.fit(task.clone(), one_and_one())?;
    let (best, export) = (unbroken.best_checkpoint.unwrap(), dir.path().join("export.safetensors"));
    assert_eq!(["best", "top", "last"].map(|name| saved_a(&run, name)), [2.25, 2.25, 4.0]);
    Checkpoint::open(&best)?.export_for_pytorch(&export)?;
    for path in [&export, &best, &best.join("model.safetensors")] {
        assert_eq!(Load::from_path(path).into_model(blank())?.model.values()[0], 2.25);
    }
    for builder in [quiet(), averaging(quiet())] {
        assert_eq!(builder.build()?.validate(task.clone(), best.clone(), numbers(1))?["a"], 2.25);
    }
    let resumed = averaging(quiet()).resume(best).build()?.fit(task, one_and_one())?;
    assert_eq!([resumed.model.values()[0], unbroken.model.values()[0]], [3.125; 2]);
    Ok(())
}

#[test]
fn a_saved_checkpoint_with_two_sets_of_weights_loads_and_resumes() -> Result<()> {
    let best = fixture("checkpoint-v2/averaged-best");
    assert_eq!(Checkpoint::open(&best)?.load_into(blank())?.values()[0], 2.25);
    let resumed = averaging(quiet()).resume(best).build()?.fit(climbing_past(2.25), one_and_one())?;
    assert_eq!((resumed.task.seen().len(), resumed.model.values()[0]), (1, 3.125));
    Ok(())
}

#[test]
fn a_reader_of_a_sharded_run_gets_the_average_too() -> Result<()> {
    let task = || climbing_past(2.25).optimized(|| Optimization::adam(1.0));
    let Some((_, dir)) = part() else {
        let dir = tempfile::tempdir()?;
        run_part("sharded", dir.path()).assert_success();
        assert_near(saved_a(dir.path(), "best"), 2.25);
        let resumed = averaging(quiet())
            .resume(dir.path().join("checkpoints/best"))
            .build()?
            .fit(task(), one_and_one());
        assert!((resumed?.model.values()[0] - 3.125).abs() < 1e-4);
        return Ok(());
    };
    averaging(continuing(&dir)).strategy("sharded").devices(2).build()?.fit(task(), one_and_one())?;
    Ok(())
}

#[test]
fn a_hook_that_changes_the_weights_after_validation_does_not_change_best() -> Result<()> {
    for weights_only in [false, true] {
        let dir = tempfile::tempdir()?;
        let doubling = LambdaCallback::new().on_train_epoch_end(|ctx| {
            let mut weights = ctx.weights();
            weights.update(|_, weight| weight * 2.0);
            ctx.set_weights(&weights);
            Ok(())
        });
        let builder = continuing(dir.path()).max_epochs(3).callback(doubling);
        let mut trainer = builder.callback(ModelCheckpoint::new().save_weights_only(weights_only)).build()?;
        trainer.fit(climbing_past(3.0), one_and_one())?;
        assert_eq!(["best", "last"].map(|name| saved_a(dir.path(), name)), [3.0, 14.0]);
    }
    Ok(())
}

#[test]
fn a_worse_score_never_replaces_best_after_a_resume() -> Result<()> {
    type Configure = fn(TrainerBuilder, &Path) -> TrainerBuilder;
    let resumes: [(&str, Configure); _] = [
        ("with another callback", |builder, old| {
            builder.run_dir(old).resume("auto").callback(ModelCheckpoint::min("val_loss"))
        }),
        ("into another folder", |builder, old| {
            builder.run_dir(old.join("new")).resume(old.join("checkpoints/last"))
        }),
        ("from before it, in steps of 2", |builder, old| {
            builder.run_dir(old).resume(old.join("checkpoints/early"))
        }),
    ];
    for (name, configure) in resumes {
        let dir = tempfile::tempdir()?;
        let early = each_step(|ctx, _| {
            if ctx.progress().global_step() == 1 {
                ctx.save_checkpoint("early")?;
            }
            Ok(())
        });
        continuing(dir.path())
            .max_epochs(3)
            .callback(early)
            .build()?
            .fit(climbing_past(2.0), one_and_one())?;
        let task = climbing_past(2.0).optimized(|| Optimization::sgd(2.0));
        let fitted = configure(silent().max_epochs(5), dir.path()).build()?.fit(task, one_and_one())?;
        assert_eq!(saved_a(&fitted.run_dir.unwrap(), "best"), 2.0, "{name}");
    }
    Ok(())
}

#[test]
fn the_result_tells_which_step_its_scores_are_from() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |validates_at_end: bool| -> Result<_> {
        let builder =
            continuing(dir.path()).max_steps(10).val_check_interval(4).validate_at_end(validates_at_end);
        let fitted = builder.build()?.fit(climbing_past(20.0), (numbers(20), numbers(1)))?;
        assert_eq!(summary(dir.path())["validated_at"].as_u64(), fitted.validated_at);
        Ok((fitted.validated_at, fitted.metrics["a"], saved_a(dir.path(), "best")))
    };
    assert_eq!(run(false)?, (Some(8), 8.0, 8.0));
    for _ in 0..2 {
        assert_eq!(run(true)?, (Some(10), 10.0, 10.0));
    }
    let rows = fs::read_to_string(dir.path().join("metrics.csv"))?;
    assert_eq!(
        rows.lines().skip(1).map(|row| &row[..row.find(',').unwrap()]).collect::<Vec<_>>(),
        ["4", "8", "10"]
    );
    Ok(())
}

#[test]
fn a_checkpoint_does_not_grow_with_the_number_of_others() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let size = |epochs: u64| -> Result<_> {
        let all = ModelCheckpoint::min("val_loss").save_top_k(Bound::Unbounded);
        let mut trainer = continuing(dir.path()).max_epochs(epochs).callback(all).build()?;
        trainer.fit(climbing_past(0.0), one_and_one())?;
        assert_eq!(trainer.callback::<ModelCheckpoint>().unwrap().kept().len() as u64, epochs);
        Ok(fs::metadata(dir.path().join("checkpoints/last/state.json"))?.len())
    };
    let (few, many) = (size(10)?, size(60)?);
    assert!(many < few + 50, "{few} bytes, then {many}");
    Ok(())
}
