use fulmen_callbacks::GradientAccumulationScheduler as Scheduler;

use crate::harness::*;

#[test]
fn the_plan_counts_each_epochs_steps_and_they_run() {
    let scheduler = || Scheduler::new([(2, 4), (1, 2)]);
    let plan = bare(3).callback(scheduler()).build().unwrap().plan(items(10)).unwrap();
    assert_eq!([0, 1, 2].map(|epoch| plan.steps_in_epoch(epoch).unwrap()), [10, 5, 3]);

    let weights = cut_at_every_step(
        || climb(&[]),
        &items(10).into(),
        |dir| builder(dir, 3).callback(scheduler()),
        |_, fitted| (fitted.progress.global_step(), fitted.model.values()),
    );
    assert_eq!(weights, (18, [18.0, 18.0]));
}

#[test]
fn only_the_estimate_fails_when_factors_differ() {
    let mut trainer = bare(8).callback(Scheduler::new([(7, 2)])).build().unwrap();
    assert_config_error(trainer.estimated_stepping_batches(items(64)), "cannot be computed with different");
    assert_config_error(trainer.estimated_stepping_batches(items(64)), "per-epoch counts");
    assert_eq!(trainer.fit(climb(&[]), items(64)).unwrap().progress.global_step(), 7 * 64 + 32);
}

#[test]
fn a_bad_schedule_is_refused() {
    assert_refused(Scheduler::new([]), "empty");
    assert_refused(Scheduler::new([(1, 2), (0, 1), (1, 3)]), "epoch 1 is given twice");
    assert_refused(Scheduler::new([(1, 0)]), "0 batches from epoch 1");
    let mut trainer = bare(1).accumulate_grad_batches(2).callback(Scheduler::new([(0, 2)])).build().unwrap();
    assert_config_error(trainer.fit(climb(&[]), data()), "contradicts accumulate_grad_batches");
}
