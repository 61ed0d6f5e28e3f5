use anyhow::Result;
use burn::tensor::Device;
use fulmen_callbacks::StagedUnfreezing;
use fulmen_core::{Loss, Optimization, Plan, Step, Task};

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

/// [`Climb`] with `head` frozen by the model itself.
struct WithConstant(Climb);

impl Task for WithConstant {
    type Model = Pair;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Pair> {
        let Pair { backbone, head } = self.0.configure_model(device)?;
        Ok(Pair { backbone, head: head.set_require_grad(false) })
    }

    fn configure_optimizers(&self, pair: &Pair, plan: &Plan) -> Result<Optimization> {
        self.0.configure_optimizers(pair, plan)
    }

    fn training_step(&self, pair: &Pair, batch: Batch, step: &mut Step) -> Result<Loss> {
        self.0.training_step(pair, batch, step)
    }

    fn validation_step(&self, _: &Pair, _: Batch, _: &mut Step) -> Result<()> {
        Ok(())
    }
}

#[test]
fn what_the_model_froze_within_a_part_stays_frozen_unless_it_is_the_whole_part() {
    for (stages, expected) in
        [([(0, "backbone"), (1, "*")], [6.0, 0.0]), ([(0, "backbone"), (2, "head")], [6.0, 2.0])]
    {
        let weights = cut_at_every_step(
            || WithConstant(climb(&[])),
            &data(),
            |dir| builder(dir, 3).callback(StagedUnfreezing::new(stages)),
            |_, fitted| fitted.model.values(),
        );
        assert_eq!(weights, expected);
    }
}
