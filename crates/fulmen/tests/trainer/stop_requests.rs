//! A request to stop belongs to its callback, and lasts only while its reason holds.

use fulmen::callbacks::{EarlyStopping, LambdaCallback};
use fulmen::prelude::*;
use fulmen::{StopReason, TrainerBuilder};

use crate::resume::continuing;
use crate::support::*;

const SCORES: [f64; 6] = [1.0, 1.1, 1.2, 0.9, 0.8, 0.7];

fn epochs(builder: TrainerBuilder, stopping: Option<EarlyStopping>) -> u64 {
    let mut trainer = stopping.into_iter().fold(builder, TrainerBuilder::callback).build().unwrap();
    trainer.fit(scoring(&SCORES), one_and_one()).unwrap().progress.epoch()
}

fn patience(checks: u64) -> EarlyStopping {
    EarlyStopping::default().patience(checks)
}

fn after(first: EarlyStopping, limit: u64, second: Option<EarlyStopping>) -> (u64, u64) {
    let dir = tempfile::tempdir().unwrap();
    (
        epochs(continuing(dir.path()).max_epochs(limit), Some(first)),
        epochs(continuing(dir.path()).max_epochs(6), second),
    )
}

#[test]
fn a_run_that_stopped_early_trains_on_with_more_patience_or_none() {
    assert_eq!(after(patience(2), 6, Some(patience(2))), (3, 3));
    assert_eq!(after(patience(2), 6, Some(patience(5))), (3, 6));
    assert_eq!(after(patience(2), 6, None), (3, 6));
}

#[test]
fn so_does_one_of_the_first_release() {
    let resumed = |stopping| epochs(quiet().resume(fixture("checkpoint-v1-stopped")).max_epochs(6), stopping);
    assert_eq!([Some(patience(2)), Some(patience(5)), None].map(resumed), [3, 6, 6]);
}

#[test]
fn every_setting_judges_the_scores_anew() {
    // Another monitor starts anew: 0.9 is its best, and 0.8 its one check without improvement.
    assert_eq!(after(patience(2), 6, Some(EarlyStopping::max("val_loss").patience(1))), (3, 5));
    assert_eq!(after(patience(5), 3, Some(patience(2))), (3, 3));
    let limit = |score| patience(9).divergence_threshold(score);
    assert_eq!(after(limit(1.05), 6, Some(limit(1.15))), (2, 3));
    let goal = |score| patience(9).stopping_threshold(score);
    assert_eq!(after(goal(0.95), 6, Some(goal(0.85))), (4, 5));
    assert_eq!(after(patience(3).min_delta(0.5), 6, Some(patience(3))), (4, 6));
}

#[test]
fn a_withdrawn_request_does_not_come_back_after_a_kill() -> Result<()> {
    let (old, new) = (tempfile::tempdir()?, tempfile::tempdir()?);
    epochs(continuing(old.path()).max_epochs(6), Some(patience(2)));
    let dying = LambdaCallback::new().on_fit_start(|_| anyhow::bail!("pre-empted"));
    let moved = silent().run_dir(new.path()).resume(old.path().join("checkpoints/last"));
    assert!(
        moved.callback(patience(5)).callback(dying).build()?.fit(scoring(&SCORES), one_and_one()).is_err()
    );
    assert_eq!(epochs(continuing(new.path()).max_epochs(6), Some(patience(5))), 6);
    Ok(())
}

#[test]
fn a_hooks_request_stands_for_as_long_as_the_run_has_the_hook() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let stalling = || {
        each_step(|ctx, _| {
            ctx.request_stop("stalled");
            Ok(())
        })
    };
    let run = |builder: TrainerBuilder| -> Result<_> {
        let fitted = builder.max_steps(3).build()?.fit(steady(), numbers(4))?;
        Ok((fitted.progress.global_step(), fitted.stop_reason))
    };
    for _ in 0..2 {
        assert_eq!(
            run(continuing(dir.path()).callback(stalling()))?,
            (1, StopReason::Requested("stalled".into()))
        );
    }
    assert_eq!(run(continuing(dir.path()))?.0, 3);
    Ok(())
}

#[test]
fn the_callers_request_ends_one_attempt() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let mut trainer = continuing(dir.path()).max_steps(3).build()?;
    let mut fit = trainer.start(steady(), numbers(4))?;
    fit.context().unwrap().request_stop("enough for today");
    while fit.step()? {}
    assert_eq!(fit.finish()?.progress.global_step(), 1);
    assert_eq!(
        continuing(dir.path()).max_steps(3).build()?.fit(steady(), numbers(4))?.progress.global_step(),
        3
    );
    Ok(())
}

#[test]
fn a_callback_withdraws_its_own_request_and_no_other() -> Result<()> {
    let changing_its_mind = || {
        each_step(|ctx, _| {
            match ctx.progress().global_step() {
                1 => ctx.request_stop("in doubt"),
                2 => ctx.withdraw_stop(),
                _ => {}
            }
            Ok(())
        })
    };
    let builder = || quiet().min_steps(3).max_steps(5).callback(changing_its_mind());
    assert_eq!(builder().build()?.fit(steady(), numbers(9))?.stop_reason, StopReason::Limit(Span::Steps(5)));
    let sure = LambdaCallback::new().on_fit_start(|ctx| {
        ctx.request_stop("sure");
        Ok(())
    });
    let fitted = builder().callback(sure).build()?.fit(steady(), numbers(9))?;
    assert_eq!(
        (fitted.progress.global_step(), fitted.stop_reason),
        (3, StopReason::Requested("sure".into()))
    );
    Ok(())
}

#[test]
fn a_stop_that_waits_for_min_epochs_can_lapse_when_the_score_recovers() {
    for (withdraws, expected) in [(false, 5), (true, 6)] {
        let stopping = || Some(patience(2).withdraw_on_recovery(withdraws));
        assert_eq!(epochs(quiet().min_epochs(5).max_epochs(6), stopping()), expected);
        let dir = tempfile::tempdir().unwrap();
        epochs(continuing(dir.path()).min_epochs(3).max_epochs(3), stopping());
        assert_eq!(epochs(continuing(dir.path()).min_epochs(5).max_epochs(6), stopping()), expected);
    }
}
