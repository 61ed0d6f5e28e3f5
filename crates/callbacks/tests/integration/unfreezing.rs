use fulmen_callbacks::StagedUnfreezing;

use crate::harness::*;

#[test]
fn each_part_trains_from_its_epoch_on_wherever_the_run_is_resumed() {
    let weights = cut_at_every_step(
        || climb(&[]),
        &data(),
        |dir| builder(dir, 6).callback(StagedUnfreezing::new([(3, "backbone"), (0, "head")])),
        |_, fitted| fitted.model.values(),
    );
    assert_eq!(weights, [6.0, 12.0]);
}

#[test]
fn a_second_fit_starts_frozen_and_unfreezes_again() {
    let mut trainer = bare(2).callback(StagedUnfreezing::new([(1, "backbone")])).build().unwrap();
    for _ in 0..2 {
        assert_eq!(trainer.fit(climb(&[]), data()).unwrap().model.values(), [2.0, 4.0]);
    }
}

#[test]
fn a_misspelt_part_is_refused_long_before_its_epoch() {
    assert_refused(StagedUnfreezing::new([(50, "backbon")]), "did you mean `backbone`?");
}
