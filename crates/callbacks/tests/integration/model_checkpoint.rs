use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fulmen_callbacks::ModelCheckpoint;
use fulmen_core::checkpoint::Checkpoint;
use fulmen_core::{Bound, Span, Trainer};
use tempfile::tempdir;

use crate::harness::*;

const SCORES: [f64; 5] = [3.0, 1.0, 4.0, 2.0, 5.0];

fn open(dir: &Path, name: &str) -> Checkpoint {
    Checkpoint::open(dir.join("checkpoints").join(name)).unwrap()
}

/// Each checkpoint on disk, as `name@step`.
fn on_disk(dir: &Path) -> Vec<String> {
    checkpoints(dir)
        .iter()
        .map(|name| format!("{name}@{}", open(dir, name).progress().global_step()))
        .collect()
}

fn saved_by(checkpoint: ModelCheckpoint, scores: &[f64]) -> Vec<String> {
    let dir = tempdir().unwrap();
    builder(dir.path(), 5).callback(checkpoint).build().unwrap().fit(climb(scores), data()).unwrap();
    on_disk(dir.path())
}

fn read_back(trainer: &Trainer) -> &ModelCheckpoint {
    trainer.callback().unwrap()
}

#[test]
fn the_default_saves_last_and_the_best_val_loss_if_there_is_one() {
    assert_eq!(saved_by(ModelCheckpoint::new(), &SCORES), ["best@4", "last@10"]);
    assert_eq!(saved_by(ModelCheckpoint::new(), &[]), ["last@10"]);
}

#[test]
fn nan_ranks_below_every_score() {
    let dir = tempdir().unwrap();
    let mut trainer =
        builder(dir.path(), 5).callback(ModelCheckpoint::min("val_loss").save_top_k(2)).build().unwrap();
    let fitted = trainer.fit(climb(&[f64::NAN, 0.5, 0.7, f64::NAN, 0.4]), data()).unwrap();
    assert_eq!(on_disk(dir.path()), ["best@10", "epoch=1-step=4@4", "epoch=4-step=10@10", "last@10"]);

    trainer.test(climb(&[]), &fitted.model, items(1)).unwrap();
    let kept: Vec<_> =
        read_back(&trainer).kept().iter().map(|kept| (kept.epoch, kept.step, kept.score)).collect();
    assert_eq!(kept, [(1, 4, Some(0.5)), (4, 10, Some(0.4))]);
    assert_eq!(read_back(&trainer).best().unwrap().score, Some(0.4));
}

#[test]
fn top_k_keeps_the_best_or_without_a_monitor_the_newest() {
    let by_epoch = |checkpoint: ModelCheckpoint| saved_by(checkpoint.filename("{epoch}"), &SCORES);
    assert_eq!(by_epoch(ModelCheckpoint::max("val_gain")), ["best@4", "epoch=1@4", "last@10"]);
    assert_eq!(by_epoch(ModelCheckpoint::max("val_loss").save_top_k(0)), ["best@10", "last@10"]);
    assert_eq!(
        by_epoch(ModelCheckpoint::new().save_top_k(2)),
        ["best@4", "epoch=3@8", "epoch=4@10", "last@10"]
    );
    assert_eq!(by_epoch(ModelCheckpoint::min("val_loss").save_top_k(Bound::Unbounded)).len(), 7);
}

#[test]
fn a_tie_goes_to_the_older_checkpoint() {
    assert_eq!(
        saved_by(ModelCheckpoint::min("val_loss"), &[1.0; 5]),
        ["best@2", "epoch=0-step=2@2", "last@10"]
    );
}

#[test]
fn intervals_count_steps_epochs_and_counters() {
    let steps = |checkpoint: ModelCheckpoint, every: Span| {
        let names =
            saved_by(checkpoint.every(every).save_top_k(Bound::Unbounded).filename("{step:02}"), &SCORES);
        names.iter().filter_map(|name| name.strip_prefix("step=")?[..2].parse().ok()).collect::<Vec<u64>>()
    };
    assert_eq!(steps(ModelCheckpoint::new(), Span::Steps(3)), [3, 6, 9]);
    assert_eq!(steps(ModelCheckpoint::new(), Span::Epochs(2)), [4, 8]);
    assert_eq!(steps(ModelCheckpoint::new(), Span::counted(45, "tokens")), [5, 9]);
    assert_eq!(steps(ModelCheckpoint::min("train_loss"), Span::Steps(3)), [3, 6, 9]);
    assert_eq!(steps(ModelCheckpoint::min("val_loss"), Span::Steps(3)), [4, 6, 10], "it waits for a score");
}

#[test]
fn an_interval_of_time_follows_the_trainers_clock() {
    static MINUTES: AtomicU64 = AtomicU64::new(0);
    let before_step = |steps_done| {
        MINUTES.store(steps_done + 1, Ordering::Relaxed);
        Ok(())
    };
    let dir = tempdir().unwrap();
    let checkpoint =
        ModelCheckpoint::min("train_loss").every(Duration::from_secs(240)).save_top_k(9).filename("{step}");
    let trainer = builder(dir.path(), 1).clock(|| Duration::from_secs(60 * MINUTES.load(Ordering::Relaxed)));
    trainer
        .callback(checkpoint)
        .build()
        .unwrap()
        .fit(Climb { before_step, ..climb(&[]) }, items(11))
        .unwrap();
    assert_eq!(checkpoints(dir.path()), ["best", "last", "step=5", "step=9"]);
}

#[test]
fn filenames_hold_metrics_and_never_overwrite_a_kept_checkpoint() {
    let named =
        |template, k| saved_by(ModelCheckpoint::min("val_loss").save_top_k(k).filename(template), &SCORES);
    assert_eq!(named("m-{epoch:02d}-{val_loss:.2f}", 1)[2], "m-epoch=01-val_loss=1.00@4");
    assert_eq!(named("gain={val_gain:.1}", 1)[1], "gain=-1.0@4");
    assert_eq!(named("model", 3), ["best@4", "last@10", "model@2", "model-v1@4", "model-v2@8"]);
    let diverged = saved_by(ModelCheckpoint::min("val_loss").filename("{val_loss:.1}"), &[1e300; 5]);
    assert_eq!(diverged[2], "val_loss=1.0e300@2");
}

#[test]
fn several_callbacks_keep_out_of_each_others_names() {
    let seen = cut_at_every_step(
        || climb(&SCORES),
        &data(),
        |dir| {
            let newest = builder(dir, 5).callback(ModelCheckpoint::new().save_top_k(1));
            newest.callback(ModelCheckpoint::max("head")).callback(ModelCheckpoint::min("val_loss"))
        },
        |_, fitted| on_disk(fitted.run_dir.as_ref().unwrap()),
    );
    let top = ["epoch=1-step=4-3@4", "epoch=4-step=10@10", "epoch=4-step=10-2@10"];
    assert_eq!(seen, [&["best@10", "best-val_loss@4"][..], &top, &["last@10"]].concat());
}

#[test]
fn a_resumed_run_keeps_what_an_unbroken_one_does() {
    let ranked = ModelCheckpoint::min("val_loss").save_top_k(2);
    for checkpoint in
        [ModelCheckpoint::new(), ranked.clone().every(Span::Steps(3)), ranked.save_weights_only(true)]
    {
        cut_at_every_step(
            || climb(&SCORES),
            &data(),
            |dir| builder(dir, 5).callback(checkpoint.clone()),
            |trainer, fitted| {
                let own = read_back(trainer);
                (own.kept().to_vec(), own.best().cloned().unwrap(), on_disk(fitted.run_dir.as_ref().unwrap()))
            },
        );
    }
}

#[test]
fn a_run_resumed_into_another_folder_takes_its_best_along() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let trainer = |dir, epochs| builder(dir, epochs).callback(ModelCheckpoint::min("val_loss"));
    let fitted = trainer(first.path(), 2).build().unwrap().fit(climb(&SCORES), data()).unwrap();
    let mut resumed = trainer(second.path(), 5).resume(fitted.last_checkpoint.unwrap()).build().unwrap();
    resumed.fit(climb(&SCORES), data()).unwrap();
    assert_eq!(on_disk(second.path()), ["best@4", "epoch=3-step=8@8", "last@10"]);
    assert_eq!(on_disk(first.path()), ["best@4", "epoch=1-step=4@4", "last@4"]);
}

#[test]
fn a_second_fit_starts_afresh() {
    let root = tempdir().unwrap();
    let trainer = bare(2).enable_checkpointing(true).default_root_dir(root.path());
    let mut trainer = trainer.callback(ModelCheckpoint::min("val_loss")).build().unwrap();
    trainer.fit(climb(&[1.0, 2.0]), data()).unwrap();
    let fitted = trainer.fit(climb(&[9.0, 8.0]), data()).unwrap();
    assert_eq!(on_disk(&fitted.run_dir.unwrap()), ["best@4", "epoch=1-step=4@4", "last@4"]);
}

#[test]
fn weights_only_leaves_last_resumable() {
    let dir = tempdir().unwrap();
    let trainer = builder(dir.path(), 1).callback(ModelCheckpoint::min("val_loss").save_weights_only(true));
    trainer.build().unwrap().fit(climb(&SCORES), data()).unwrap();
    assert_eq!(
        ["best", "epoch=0-step=2", "last"].map(|name| open(dir.path(), name).is_resumable()),
        [false, false, true]
    );
}

#[test]
fn a_failed_run_leaves_what_was_asked_for() {
    let after_failure = |checkpoint: ModelCheckpoint| {
        let dir = tempdir().unwrap();
        let task = Climb { before_step: fail_after_three, ..climb(&SCORES) };
        assert!(builder(dir.path(), 5).callback(checkpoint).build().unwrap().fit(task, data()).is_err());
        on_disk(dir.path())
    };
    assert_eq!(after_failure(ModelCheckpoint::new()), ["best@2", "last@2"]);
    assert_eq!(
        after_failure(ModelCheckpoint::new().save_last(false).save_on_error(true)),
        ["best@2", "error@3"]
    );
}

#[test]
fn it_reports_nothing_when_checkpoints_are_off() {
    let mut trainer = bare(2).callback(ModelCheckpoint::min("val_loss")).build().unwrap();
    trainer.fit(climb(&SCORES), data()).unwrap();
    assert_eq!((read_back(&trainer).kept(), read_back(&trainer).best()), (&[][..], None));
}

#[test]
fn mistakes_are_refused() {
    assert_refused(ModelCheckpoint::min("loss"), "`head`, `train_loss`, `val_gain`, `val_loss`");
    assert_refused(ModelCheckpoint::new().every(Span::Steps(0)), "0 steps");
    assert_refused(ModelCheckpoint::new().every(Span::counted(5, "token")), "did you mean `tokens`?");
    for (template, part) in [
        ("{val_los}", "`val_los` is never logged"),
        ("{epoch", "cannot read"),
        ("epoch}", "cannot read"),
        ("{}", "cannot read"),
        ("{step:999999999}", "cannot read"),
        ("../{step}", "no slash"),
        ("", "1 to 150 bytes"),
        ("last", "is taken"),
    ] {
        assert_refused(ModelCheckpoint::new().filename(template), part);
    }
}
