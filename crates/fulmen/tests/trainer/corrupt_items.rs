//! Items that cannot be loaded are skipped and counted, if the user asks.

use anyhow::{Context as _, ensure};
use fulmen::TrainerBuilder;
use fulmen::prelude::*;

use crate::ranks::in_shared_folder;
use crate::resume::assert_resumes_exactly;
use crate::support::*;

/// In batches of 6, these are a whole rank's share, a whole batch, and one item of the last.
fn is_corrupt(item: usize) -> bool {
    matches!(item, 0..3 | 6..12 | 15)
}

fn damaged(count: usize) -> Source<usize> {
    Source::from_fn(count, |item| {
        ensure!(!is_corrupt(item), "bad bytes");
        Ok(item)
    })
}

fn assert_skips_and_counts(builder: TrainerBuilder, workers: usize) -> Result<()> {
    let mean = |batch: &Batch| batch.iter().sum::<usize>() as f32 / batch.len() as f32;
    let task =
        script(move |pair, batch, _| Ok(pair.slope(mean(&batch)).into())).validated(move |_, batch, step| {
            step.log("val_mean", mean(&batch));
            Ok(())
        });
    let loader = damaged(18).skip_corrupt().collate(|items, _| items).num_workers(workers);
    let fitted = builder.global_batch_size(6).max_epochs(1).build()?.fit(task, (loader.clone(), loader))?;
    assert_near(fitted.model.values()[0], -4.0 - 72.0 / 5.0);
    let progress = &fitted.progress;
    assert_eq!(
        (progress.global_step(), progress.items(), progress.counter("skipped_items")),
        (3, 8, Some(10))
    );
    assert_eq!((fitted.metrics["skipped_items"], fitted.metrics["val_skipped_items"]), (10.0, 10.0));
    assert_near(fitted.metrics["val_mean"], 84.0 / 8.0);
    Ok(())
}

#[test]
fn the_rest_of_a_batch_is_weighted_rightly_on_any_topology() -> Result<()> {
    in_shared_folder(|_| {
        assert_skips_and_counts(quiet(), 0)?;
        assert_skips_and_counts(quiet().accumulate_grad_batches(3), 2)?;
        for (strategy, workers) in [("dp", 1), ("ddp", 0), ("fsdp", 2)] {
            assert_skips_and_counts(quiet().strategy(strategy).devices(2), workers)?;
        }
        Ok(())
    })
}

#[test]
fn a_run_with_corrupt_items_resumes_exactly() -> Result<()> {
    let train = damaged(40).skip_corrupt().collate(|items, _| items).batch_size(10).shuffle();
    assert_resumes_exactly(
        tempfile::tempdir()?.path(),
        |builder| builder,
        (train, numbers(4).batch_size(4)).into(),
    )
}

#[test]
fn only_the_items_own_faults_are_skipped() -> Result<()> {
    let fit = |source: Source<usize>| {
        quiet().max_epochs(1).build()?.fit(steady(), source.collate(|items, _| items))
    };
    assert_fails(fit(damaged(4)), &["item 0", "bad bytes"]);
    let (_, warnings) = diagnostics(|| {
        fit(damaged(30).transform(|item, _| (item < 20).then_some(item).context("bad bytes")).skip_corrupt())
    });
    assert_eq!(warnings.matches("bad bytes").count(), 10, "{warnings}");
    assert!(warnings.contains("skipping item 6 ") && warnings.contains("only counted"), "{warnings}");

    let outage = Source::from_fn(4, |_| Err(std::io::Error::other("the disk is gone").into()));
    assert_fails(fit(outage.skip_corrupt()), &["the disk is gone"]);
    assert_fails(fit(Source::from_fn(4, |_| panic!("a bug")).skip_corrupt()), &["a bug"]);
    assert_fails(
        fit(damaged(4).skip_corrupt().transform(|_, _| anyhow::bail!("later"))),
        &["item 3", "later"],
    );
    Ok(())
}

#[test]
fn data_that_is_all_corrupt_is_refused() -> Result<()> {
    let wrong = |count| {
        Source::from_fn(count, |_| anyhow::bail!("no field")).skip_corrupt().collate(|items, _| items)
    };
    let trainer = || quiet().batch_size(100).max_epochs(1).build();
    assert_refused(trainer()?.fit(steady(), wrong(3)), &["first 3 training items are all corrupt"]);
    assert_refused(trainer()?.fit(steady(), wrong(1 << 30)), &["first 1000 training items"]);
    assert_refused(trainer()?.fit(steady(), (numbers(1), wrong(3))), &["all 3 validation items are corrupt"]);
    Ok(())
}

#[test]
fn corrupt_items_of_a_manual_update_are_counted_too() -> Result<()> {
    let task = steady()
        .manual(|it| Ok(it.step_on("", damaged(5).skip_corrupt().collate(|items, _| items)).map(drop)?));
    let fitted = quiet().max_steps(2).build()?.fit(task, numbers(2))?;
    assert_eq!((fitted.task.script.slices(), fitted.metrics["skipped_items"]), (vec![vec![3, 4]; 2], 6.0));
    Ok(())
}
