use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fulmen_callbacks::{LambdaCallback, LearningRateMonitor, Throughput};
use fulmen_core::optim::Group;
use fulmen_core::{Optimization, TrainerBuilder};
use tempfile::tempdir;

use crate::harness::*;

fn logged_rates(optimization: fn() -> Optimization, log_every: u64) -> (Tape, [f32; 2]) {
    let (dir, tape) = (tempdir().unwrap(), Tape::default());
    let trainer = builder(dir.path(), 1).log_every_n_steps(log_every).logger(tape.clone());
    let mut trainer = trainer.callback(LearningRateMonitor::new()).build().unwrap();
    (tape, trainer.fit(Climb { optimization, ..climb(&[]) }, items(3)).unwrap().model.values())
}

#[test]
fn the_logged_rate_is_the_one_that_moved_the_weights() {
    let halving = || Optimization::sgd(1.0).group(Group::matching("backbone").lr(4.0)).step_decay(1, 0.5);
    let (tape, weights) = logged_rates(halving, 1);
    assert_eq!(tape.series("lr"), [(1, 1.0), (2, 0.5), (3, 0.25)]);
    assert_eq!(tape.series("lr/backbone"), [(1, 4.0), (2, 2.0), (3, 1.0)]);
    assert_eq!(weights, [7.0, 1.75]);
    assert_eq!(logged_rates(halving, 2).0.series("lr"), [(2, 0.5), (3, 0.25)]);
}

#[test]
fn each_phase_logs_the_rate_of_its_own_update() {
    let phases = || {
        let halving = |part| Optimization::sgd(1.0).only(part).step_decay(1, 0.5);
        Optimization::phases([("g", halving("backbone")), ("gan", halving("head"))])
    };
    let (tape, _) = logged_rates(phases, 50);
    assert_eq!([tape.series("lr/g"), tape.series("lr/gan")], [[(3, 0.25)], [(3, 0.25)]]);
}

#[test]
#[cfg(target_os = "linux")]
fn device_figures_are_logged_at_log_steps() {
    let (dir, tape) = (tempdir().unwrap(), Tape::default());
    let trainer = builder(dir.path(), 1).log_every_n_steps(2).logger(tape.clone());
    trainer
        .callback(fulmen_callbacks::DeviceStatsMonitor::new())
        .build()
        .unwrap()
        .fit(climb(&[]), items(5))
        .unwrap();
    let (steps, bytes): (Vec<_>, Vec<_>) = tape.series("device/resident_bytes").into_iter().unzip();
    assert_eq!(steps, [2, 4, 5]);
    assert!(bytes.iter().all(|&bytes| bytes > 1e6));
}

/// By this clock the nth step takes n seconds, and a validation 1000.
fn with_scripted_clock(builder: TrainerBuilder) -> TrainerBuilder {
    let seconds = Arc::new(AtomicU64::new(0));
    let stepping = seconds.clone();
    let ticks = LambdaCallback::new().on_train_batch_start(move |ctx| {
        let progress = ctx.progress();
        let has_validated = progress.step_in_epoch() == 0 && progress.epoch() > 0;
        stepping.fetch_add(progress.global_step() + 1 + 1000 * u64::from(has_validated), Ordering::Relaxed);
        Ok(())
    });
    builder.clock(move || Duration::from_secs(seconds.load(Ordering::Relaxed))).callback(ticks)
}

#[test]
fn throughput_leaves_out_validation_and_survives_a_resume() {
    let tape = Tape::default();
    let [steps, items, tokens] = cut_at_every_step(
        || climb(&[]),
        &(items(8).batch_size(2), items(1)).into(),
        |dir| with_scripted_clock(builder(dir, 2)).logger(tape.clone()).callback(Throughput::new()),
        |_, _| ["steps", "items", "tokens"].map(|name| tape.series(&format!("throughput/{name}_per_sec"))),
    );
    let expected = |each: f64| [(4, 3.0 * each / (2.0 + 3.0 + 4.0)), (8, 3.0 * each / (6.0 + 7.0 + 8.0))];
    assert_eq!([steps, items, tokens], [expected(1.0), expected(2.0), expected(20.0)]);
}
