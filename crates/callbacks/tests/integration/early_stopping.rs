use fulmen_callbacks::EarlyStopping;

use crate::harness::*;

const STALLING: [f64; 9] = [4.0, 3.0, 3.5, 2.75, 2.75, 3.0, 2.875, 1.0, 0.5];

fn run(stopping: EarlyStopping, scores: &[f64]) -> (u64, String) {
    let mut trainer = bare(scores.len() as u64).callback(stopping).build().unwrap();
    let fitted = trainer.fit(climb(scores), data()).unwrap();
    (fitted.progress.epoch(), fitted.stop_reason.to_string())
}

#[test]
fn it_stops_when_its_patience_runs_out() {
    let reason = "`val_loss` did not improve on 2.750 in 3 checks".to_owned();
    assert_eq!(run(EarlyStopping::default(), &STALLING), (7, reason));
    assert_eq!(run(EarlyStopping::max("val_gain"), &STALLING).0, 7);
    assert_eq!(run(EarlyStopping::default().patience(1), &STALLING).0, 3);
    assert_eq!(run(EarlyStopping::default().patience(4), &STALLING).0, 9);
}

#[test]
fn a_gain_of_exactly_min_delta_is_no_improvement() {
    assert_eq!(run(EarlyStopping::default().min_delta(0.25), &STALLING).0, 5);
    assert_eq!(run(EarlyStopping::max("val_gain").min_delta(0.25), &STALLING).0, 5);
    assert_eq!(run(EarlyStopping::default().min_delta(0.125), &STALLING).0, 7);
}

#[test]
fn a_threshold_must_be_passed_and_not_just_met() {
    assert_eq!(run(EarlyStopping::default().stopping_threshold(3.0), &STALLING).0, 4);
    assert_eq!(run(EarlyStopping::default().divergence_threshold(2.0), &[1.0, 2.0, 2.5, 1.0]).0, 3);
    assert_eq!(run(EarlyStopping::max("val_gain").divergence_threshold(-2.0), &[1.0, 2.0, 2.5, 1.0]).0, 3);
}

#[test]
fn a_score_that_is_not_finite_stops_the_run_or_only_costs_patience() {
    let scores = [2.0, f64::NAN, 1.0, f64::NAN, f64::NAN, 0.5];
    assert_eq!(
        run(EarlyStopping::default(), &scores),
        (2, "`val_loss` is NaN, which is not finite".to_owned())
    );
    let lenient = EarlyStopping::default().check_finite(false).divergence_threshold(9.0).patience(2);
    assert_eq!(run(lenient, &scores).0, 5);
}

#[test]
fn epochs_without_validation_cost_no_patience() {
    let mut trainer = bare(20).check_val_every_n_epoch(2).callback(EarlyStopping::default()).build().unwrap();
    assert_eq!(trainer.fit(climb(&[1.0; 20]), data()).unwrap().progress.epoch(), 8);
}

#[test]
fn a_resumed_run_stops_where_an_unbroken_one_does() {
    for (min_epochs, epochs) in [(0, 7), (8, 8)] {
        let seen = cut_at_every_step(
            || climb(&STALLING),
            &data(),
            |dir| builder(dir, 9).min_epochs(min_epochs).callback(EarlyStopping::default()),
            |trainer, fitted| {
                let stopping = trainer.callback::<EarlyStopping>().unwrap();
                (
                    fitted.progress.epoch(),
                    stopping.stopped_epoch(),
                    stopping.best_score(),
                    stopping.wait_count(),
                )
            },
        );
        assert_eq!((seen.0, seen.1), (epochs, Some(6)));
    }
}

#[test]
fn a_test_keeps_its_record_and_a_new_fit_clears_it() {
    let mut trainer = bare(9).callback(EarlyStopping::default()).build().unwrap();
    let fitted = trainer.fit(climb(&STALLING), data()).unwrap();
    trainer.test(climb(&STALLING), &fitted.model, items(1)).unwrap();
    assert_eq!(trainer.callback::<EarlyStopping>().unwrap().best_score(), Some(2.75));
    assert_eq!(trainer.fit(climb(&STALLING), data()).unwrap().progress.epoch(), 7);
}

#[test]
fn mistakes_are_refused() {
    assert_refused(EarlyStopping::min("loss"), "`head`, `train_loss`, `val_gain`, `val_loss`");
    assert_refused(EarlyStopping::default().min_delta(-0.1), "min_delta is -0.1");
    assert_refused(EarlyStopping::default().stopping_threshold(f64::NAN), "NaN");
    assert_refused(EarlyStopping::default().stopping_threshold(2.0).divergence_threshold(1.0), "swap them");
}
