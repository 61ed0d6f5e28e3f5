//! What a pipeline cannot run is refused before any update, with the fix.

use fulmen::TrainerBuilder;
use fulmen::prelude::*;

use super::{Tiny, add_a, add_b, first_item, staged_pair, two_devices};
use crate::support::*;

#[track_caller]
fn assert_fit_refused(builder: TrainerBuilder, task: Script, parts: &[&str]) {
    let no_update = each_step::<()>(|_, _| panic!("a step was completed"));
    assert_refused(
        builder.callback(no_update).build().and_then(|mut trainer| trainer.fit(task, numbers(4))),
        parts,
    );
}

#[test]
fn options_that_do_not_fit_the_devices_or_the_stages() {
    for (builder, parts) in [
        (two_devices().pipeline_balance([2, 1]), ["[2, 1] places 3 stages", "model's 2: `a`, `b`"]),
        (two_devices().pipeline_balance([1, 1, 1]), ["is for 3 devices", "has 2"]),
        (two_devices().pipeline_balance([2, 0]), ["[2, 0]", "each device 1"]),
        (two_devices().pipeline_balance([usize::MAX, 3]), ["pipeline_balance", "out of range"]),
        (two_devices().devices(3), ["3 devices needs as many stages", "at most 2"]),
        (two_devices().devices(3).pipeline_devices(2), ["devices = 3", "multiple"]),
        (two_devices().pipeline_chunks(0), ["pipeline_chunks = 0", "at least 1"]),
        (two_devices().pipeline_devices(0), ["pipeline_devices = 0", "at least 1"]),
        (quiet().pipeline_chunks(2), ["pipeline_chunks is set", "`single`"]),
    ] {
        assert_fit_refused(builder, staged_pair(add_a, add_b), &parts);
    }
}

#[test]
fn stages_that_do_not_divide_the_parameters() {
    let named = |first: &'static str, second: &'static str| {
        steady().staged(move || {
            Stages::with_input(|batch, _| first_item(batch)).stage(first, add_a).stage(second, add_b).build()
        })
    };
    assert_fit_refused(
        two_devices(),
        steady(),
        &["`pipeline` needs the model in stages", "configure_stages"],
    );
    assert_fit_refused(two_devices(), named("a", "c"), &["`c` matches no parameter", "`a`, `b`"]);
    assert_fit_refused(two_devices(), named("a", "*"), &["`a` belongs to both"]);
    assert_fit_refused(two_devices(), named("b", "b"), &["`a` belongs to no stage", "owning"]);
    assert_fit_refused(two_devices(), named("a", "b"), &["step.run_stages()"]);
}

#[test]
fn a_trained_weight_that_a_stage_uses_undeclared_is_fine_only_without_a_pipeline() -> Result<()> {
    let borrowing = || staged_pair(add_a, add_a);
    assert_fit_refused(
        two_devices().batch_size(4),
        borrowing(),
        &["stage `b`", "uses `a` of the stage `a`", "`sharing`"],
    );
    let only_borrowing = staged_pair(add_b, add_b).optimized(|| Optimization::sgd(1.0).only("b"));
    assert_fit_refused(two_devices(), only_borrowing, &["stage `a` uses `b` of the stage `b`"]);
    assert_eq!(quiet().max_steps(1).build()?.fit(borrowing(), numbers(1))?.model.values(), [-2.0, 0.0]);
    Ok(())
}

#[test]
fn stages_that_a_device_cannot_hold() -> Result<()> {
    let on_tiny = || two_devices().custom_accelerator(Tiny);
    on_tiny().build()?.fit(staged_pair(add_a, add_b), numbers(1))?;
    assert_fit_refused(
        on_tiny().devices(1),
        staged_pair(add_a, add_b),
        &["`a` to `b` have 8 bytes", "holds 4"],
    );
    Ok(())
}

#[test]
fn a_step_that_asks_for_stages_wrongly_is_told_why() -> Result<()> {
    let fit = |task: Script| quiet().build().and_then(|mut trainer| trainer.fit(task, numbers(1)));
    let asking = || script(|_, _, step| Ok(step.run_stages::<Tensor<2>>()?.mean().into()));
    assert_fails(fit(asking()), &["no stages to run", "configure_stages"]);
    let one_stage = || Stages::with_input(|batch, _| first_item(batch)).stage("a", add_a).owning("b").build();
    assert_fails(fit(asking().staged(one_stage)), &["give a", "Tensor<1>", "not a", "Tensor<2>"]);
    Ok(())
}
