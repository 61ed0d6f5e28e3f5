//! What a resumed program says now is obeyed, or refused by name.

use std::path::Path;

use burn::module::Param;
use fulmen::TrainerBuilder;
use fulmen::callbacks::{LambdaCallback, ModelCheckpoint, StagedUnfreezing, WeightAveraging};
use fulmen::optim::{Moment, Plateau};
use fulmen::prelude::*;

use crate::resume::continuing;
use crate::support::process::{part, run_part_under};
use crate::support::*;

/// The rate of each step that this attempt takes, by how far it moves a weight whose gradient is 1.
fn rates(builder: TrainerBuilder, task: Script, data: impl Into<Data<Batch>>) -> Vec<f64> {
    let (sender, seen) = std::sync::mpsc::channel();
    let watch =
        LambdaCallback::new().on_train_batch_start(move |ctx| Ok(sender.send(ctx.learning_rates()[0].1)?));
    builder.callback(watch).build().unwrap().fit(task, data).unwrap();
    seen.try_iter().collect()
}

fn half_cosine(part: f64) -> f64 {
    (1.0 + (std::f64::consts::PI * part).cos()) / 2.0
}

#[track_caller]
fn assert_all_near(actual: Vec<f64>, expected: impl IntoIterator<Item = f64>) {
    let expected: Vec<_> = expected.into_iter().collect();
    let is_near =
        actual.len() == expected.len() && actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-9);
    assert!(is_near, "{actual:?} is not {expected:?}");
}

fn stop_after(steps: u64, builder: TrainerBuilder, task: Script, data: DataLoader<Batch>) -> Result<()> {
    let mut trainer = builder.build()?;
    let mut fit = trainer.start(task, data)?;
    (0..steps).try_for_each(|_| fit.step().map(drop))?;
    Ok(fit.finish().map(drop)?)
}

#[test]
fn the_plan_counts_the_steps_that_were_taken_with_another_batch() -> Result<()> {
    let task =
        steady().planned(|plan| Optimization::sgd(1.0).cosine(plan.estimated_stepping_batches().unwrap()));
    for (taken, total) in [(16, 24), (19, 26)] {
        let dir = tempfile::tempdir()?;
        let builder = || continuing(dir.path()).max_epochs(4);
        stop_after(taken, builder(), task.clone(), numbers(8))?;
        assert_eq!(builder().batch_size(2).build()?.estimated_stepping_batches(numbers(8))?, total.into());
        let expected = (taken..total).map(|step| half_cosine(step as f64 / total as f64));
        assert_all_near(rates(builder().batch_size(2), task.clone(), numbers(8)), expected);
    }
    Ok(())
}

#[test]
fn a_stream_that_runs_dry_before_its_limit_keeps_its_plan() -> Result<()> {
    let task = steady().planned(|plan| Optimization::sgd(1.0).cosine(plan.total_steps().unwrap()));
    let dir = tempfile::tempdir()?;
    let builder = || continuing(dir.path()).max_epochs(3).limit_train_batches(5);
    stop_after(4, builder(), task.clone(), shards(&[3]))?;
    assert_all_near(
        rates(builder(), task, shards(&[3])),
        (4..9).map(|step| half_cosine(f64::from(step) / 15.0)),
    );
    Ok(())
}

#[test]
fn drop_last_holds_where_another_batch_size_left_off() -> Result<()> {
    let dir = tempfile::tempdir()?;
    continuing(dir.path()).max_steps(1).build()?.fit(steady(), numbers(9).drop_last(true))?;
    let fitted = continuing(dir.path())
        .max_epochs(1)
        .batch_size(3)
        .build()?
        .fit(steady(), numbers(9).drop_last(true))?;
    assert_eq!(fitted.task.slices(), [[1, 2, 3], [4, 5, 6]]);
    Ok(())
}

#[test]
fn steps_at_a_rate_of_zero_are_pointed_out() -> Result<()> {
    let said = |steps: u64| {
        let task = steady().optimized(|| Optimization::sgd(1.0).cosine(3));
        diagnostics(|| quiet().max_steps(steps).build().unwrap().fit(task, numbers(9)).unwrap()).1
    };
    assert_eq!(said(6).matches("the learning rate is 0 at step 4").count(), 1);
    assert!(!said(3).contains("WARN"));
    Ok(())
}

const STALLING: [f64; 6] = [1.0, 1.1, 1.2, 0.9, 0.8, 0.7];

fn plateau() -> Plateau {
    Plateau::min("val_loss").patience(0).factor(0.5)
}

#[test]
fn a_schedule_keeps_its_state_whatever_comes_or_goes_around_it() -> Result<()> {
    let next_rate = |optimization: fn() -> Optimization| {
        let dir = tempfile::tempdir().unwrap();
        let first = scoring(&STALLING).optimized(|| Optimization::sgd(1.0).plateau(plateau()));
        rates(continuing(dir.path()).max_epochs(3), first, one_and_one());
        let second = scoring(&STALLING).optimized(optimization);
        diagnostics(|| rates(continuing(dir.path()).max_epochs(4), second, one_and_one()))
    };
    assert_eq!(next_rate(|| Optimization::sgd(1.0).schedule(|_: &Moment| 1.0).plateau(plateau())).0, [0.25]);
    assert_eq!(next_rate(|| Optimization::sgd(1.0).plateau(plateau().floor(0.5))).0, [0.5]);
    for other in [|| Optimization::sgd(1.0), || Optimization::sgd(1.0).plateau(Plateau::max("val_loss"))] {
        let (rates, said) = next_rate(other);
        assert_eq!(rates, [1.0]);
        assert!(said.contains("a schedule `Plateau(Min val_loss)`"), "{said}");
    }
    Ok(())
}

#[test]
fn so_does_one_that_the_first_release_saved_by_position() -> Result<()> {
    let plain = || Optimization::sgd(1.0).plateau(plateau());
    let behind_another = || Optimization::sgd(1.0).schedule(|_: &Moment| 1.0).plateau(plateau());
    for optimization in [plain, behind_another] {
        let builder = quiet().resume(fixture("checkpoint-v1-stopped")).max_epochs(4);
        assert_eq!(rates(builder, scoring(&STALLING).optimized(optimization), one_and_one()), [0.25]);
    }
    Ok(())
}

#[test]
fn each_change_is_named_whatever_folder_the_run_goes_on_in() -> Result<()> {
    #[derive(serde::Serialize)]
    struct Own {
        lr: f64,
        max_length: u32,
    }

    let root = tempfile::tempdir()?;
    let run = |builder: TrainerBuilder, lr: f64, max_length| {
        let mut trainer =
            builder.default_root_dir(root.path()).hyperparameters(&Own { lr, max_length }).build().unwrap();
        let task = steady().optimized(move || Optimization::sgd(lr));
        let (fitted, said) = diagnostics(|| trainer.fit(task, numbers(20)).unwrap());
        (fitted.last_checkpoint.unwrap(), said)
    };
    let (last, _) = run(silent().max_steps(2), 1.0, 8);
    let resumed = || silent().resume(last.clone()).max_steps(3);
    let said = run(resumed().batch_size(4), 0.5, 9).1;
    for change in [
        "lr = 0.5, though the run had 1.0",
        "max_length = 9, though the run had 8",
        "batch_size = 4",
        "the global batch = 4, though the run had 1",
        "the optimizer = Sgd at 0.5",
    ] {
        assert!(said.contains(change), "{change:?} is not in:\n{said}");
    }
    let said = run(resumed().strategy("dp").devices(2), 1.0, 8).1;
    assert!(!said.contains("WARN"), "{said}");
    Ok(())
}

#[test]
fn more_ranks_are_named_when_they_change_the_global_batch() -> Result<()> {
    let Some((_, dir)) = part() else {
        let dir = tempfile::tempdir()?;
        continuing(dir.path()).max_steps(2).build()?.fit(steady(), numbers(20))?;
        run_part_under(&[], "two ranks", dir.path()).assert_success();
        return Ok(());
    };
    let mut trainer = continuing(&dir).devices(2).max_steps(3).build()?;
    let (fitted, said) = diagnostics(|| trainer.fit(steady(), numbers(20)));
    let is_said = said.contains("devices = 2") && said.contains("the global batch = 2, though the run had 1");
    assert_eq!(is_said, fitted?.rank == 0, "{said}");
    Ok(())
}

#[test]
fn a_budget_that_could_never_decay_the_rate_is_refused() -> Result<()> {
    let over = |budget: Span| {
        let task = script(|pair, _, step| {
            step.count("tokens", 1);
            Ok(pair.slope(1.0).into())
        });
        task.optimized(move || Optimization::sgd(1.0).cosine_over(budget.clone()))
    };
    let fit = |budget, data| quiet().max_steps(4).build()?.fit(over(budget), data);
    assert_refused(fit(Span::counted(9, "token"), numbers(4)), &["`9 token`", "did you mean `tokens`?"]);
    assert_refused(fit(Span::Steps(0), numbers(4)), &["0 steps", "above 0"]);
    assert_refused(fit(Span::Epochs(1), shards(&[4])), &["1 epochs", "limit_train_batches"]);
    Ok(())
}

#[test]
fn a_cosine_over_epochs_falls_within_them() {
    for epochs in [1, 2] {
        let task = steady().optimized(move || Optimization::sgd(1.0).cosine_over(Span::Epochs(epochs)));
        let expected = (0..4 * epochs).map(|step| half_cosine(step as f64 / (4 * epochs) as f64));
        assert_all_near(rates(quiet().max_epochs(epochs), task, numbers(4)), expected);
    }
}

#[test]
fn a_job_that_is_requeued_before_its_first_checkpoint_starts_afresh() -> Result<()> {
    let builder = |dir: &Path| silent().run_dir(dir).max_steps(5);
    let Some((_, dir)) = part() else {
        let dir = tempfile::tempdir()?;
        let dying = each_step(|ctx, _| {
            anyhow::ensure!(ctx.progress().global_step() < 3, "pre-empted");
            Ok(())
        });
        assert!(builder(dir.path()).callback(dying).build()?.fit(steady(), numbers(9)).is_err());
        run_part_under(&["env", "SLURM_RESTART_COUNT=1"], "requeued", dir.path()).assert_success();
        return Ok(());
    };
    assert_eq!(builder(&dir).build()?.fit(steady(), numbers(9))?.task.seen().len(), 5);
    Ok(())
}

/// Both weights have a gradient of 1.
fn both(trains_b: bool) -> Script {
    let model = move |device: &Device| {
        let weight = || Param::from_data([0.0], device);
        Pair { a: weight(), b: weight().set_require_grad(trains_b) }
    };
    Script::new(model, |pair, _, _| Ok((pair.a.val() + pair.b.val()).into()))
}

type Program = (fn(TrainerBuilder) -> TrainerBuilder, bool);

/// The weights after two epochs of one program and two of another. The flag is whether the model trains `b`.
fn two_and_two(first: Program, second: Program) -> [f32; 2] {
    let dir = tempfile::tempdir().unwrap();
    let run = |(configure, trains_b): Program, epochs: u64| {
        let mut trainer = configure(continuing(dir.path()).max_epochs(epochs)).build().unwrap();
        trainer.fit(both(trains_b), numbers(1)).unwrap().model.values()
    };
    run(first, 2);
    run(second, 4)
}

fn at_start(hook: fn(&mut Context) -> Result<(), fulmen::Error>) -> LambdaCallback {
    LambdaCallback::new().on_fit_start(move |ctx| Ok(hook(ctx)?))
}

fn at_step_1(
    callback: LambdaCallback,
    hook: fn(&mut Context) -> Result<(), fulmen::Error>,
) -> LambdaCallback {
    callback
        .on_step_end(move |ctx, _| Ok(if ctx.progress().global_step() == 1 { hook(ctx) } else { Ok(()) }?))
}

#[test]
fn the_model_decides_anew_what_is_frozen() {
    assert_eq!(two_and_two((|it| it, false), (|it| it, true)), [-4.0, -2.0]);
    assert_eq!(two_and_two((|it| it, true), (|it| it, false)), [-4.0, -2.0]);
}

#[test]
fn a_changed_constant_is_pointed_out_at_every_resume() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let is_said = |b: f32, steps: u64| {
        let task = steady().with_model(move |device| Pair {
            a: Param::from_data([0.0], device),
            b: Param::from_data([b], device).set_require_grad(false),
        });
        let mut trainer = continuing(dir.path()).max_steps(steps).build().unwrap();
        diagnostics(|| trainer.fit(task, numbers(9)).unwrap()).1.contains("the model now has another `b`")
    };
    assert_eq!(
        [is_said(1.0, 1), is_said(1.0, 2), is_said(2.0, 3), is_said(2.0, 4)],
        [false, false, true, true]
    );
    Ok(())
}

#[test]
fn what_a_hook_changed_lapses_with_its_callback() {
    let freezing: Program = (|it| it.callback(at_step_1(LambdaCallback::new(), |ctx| ctx.freeze("b"))), true);
    assert_eq!(two_and_two(freezing, freezing), [-4.0, -1.0]);
    assert_eq!(two_and_two(freezing, (|it| it, true)), [-4.0, -3.0]);
    let slowing: Program =
        (|it| it.callback(at_step_1(LambdaCallback::new(), |ctx| ctx.set_learning_rate(Some(0.25)))), true);
    assert_eq!(two_and_two(slowing, slowing), [-1.75; 2]);
    assert_eq!(two_and_two(slowing, (|it| it, true)), [-3.25; 2]);
}

#[test]
fn a_starting_hook_is_obeyed_where_it_says_something_new() {
    let freezes_a: Program = (|it| it.callback(at_start(|ctx| ctx.freeze("a"))), true);
    let freezes_b: Program = (|it| it.callback(at_start(|ctx| ctx.freeze("b"))), true);
    assert_eq!(two_and_two(freezes_a, freezes_b), [-2.0, -2.0]);
    let in_setup: Program =
        (|it| it.callback(LambdaCallback::new().setup(|ctx| Ok(ctx.set_learning_rate(Some(0.5))?))), true);
    assert_eq!(two_and_two((|it| it, true), in_setup), [-3.0; 2]);
}

#[test]
fn a_starting_hook_that_repeats_itself_undoes_no_later_change() {
    let thawing: Program =
        (|it| it.callback(at_step_1(at_start(|ctx| ctx.freeze("b")), |ctx| ctx.unfreeze("b"))), true);
    assert_eq!(two_and_two(thawing, thawing), [-4.0, -3.0]);
    let already_frozen: Program = (thawing.0, false);
    assert_eq!(two_and_two(already_frozen, already_frozen), [-4.0, -3.0]);
    fn only_b() -> LambdaCallback {
        at_start(|ctx| ctx.freeze("*").and_then(|()| ctx.unfreeze("b")))
    }
    let swapping: Program =
        (|it| it.callback(at_step_1(only_b(), |ctx| ctx.freeze("b").and_then(|()| ctx.unfreeze("a")))), true);
    assert_eq!(two_and_two(swapping, swapping), [-3.0, -1.0]);
}

#[test]
fn a_starting_hook_that_says_nothing_this_time_is_pointed_out() {
    let freezing: Program = (|it| it.callback(at_start(|ctx| ctx.freeze("b"))), true);
    let slowing: Program = (|it| it.callback(at_start(|ctx| ctx.set_learning_rate(Some(0.5)))), true);
    for (first, what) in [(freezing, "`b`"), (slowing, "the learning rate")] {
        let said = diagnostics(|| two_and_two(first, (|it| it.callback(at_start(|_| Ok(()))), true))).1;
        assert!(said.contains(&format!("changed {what} when the run began")), "{said}");
        assert!(!diagnostics(|| two_and_two(first, first)).1.contains("WARN"));
    }
}

#[test]
fn staged_unfreezing_may_come_go_or_move() {
    let at_1: Program = (|it| it.callback(StagedUnfreezing::new([(1, "b")])), true);
    let at_3: Program = (|it| it.callback(StagedUnfreezing::new([(3, "b")])), true);
    assert_eq!(two_and_two(at_1, at_3), [-4.0, -2.0]);
    assert_eq!(two_and_two(at_3, at_1), [-4.0, -2.0]);
    let renamed: Program = (|it| it.callback(StagedUnfreezing::new([(3, "b*")])), true);
    assert_eq!(two_and_two(at_1, renamed), [-4.0, -2.0]);
    assert_eq!(two_and_two((|it| it, true), at_3), [-4.0, -3.0]);
    assert_eq!(two_and_two(at_3, (|it| it, true)), [-4.0, -2.0]);
}

#[test]
fn an_average_whose_start_has_moved_to_later_starts_anew() {
    let from_0: Program = (|it| it.callback(WeightAveraging::swa()), true);
    let from_3: Program = (|it| it.callback(WeightAveraging::swa().start_after(Span::Epochs(3))), true);
    assert_eq!(two_and_two(from_0, from_3), [-4.0; 2]);
}

#[test]
fn a_monitored_metric_that_is_no_longer_logged_is_pointed_out() -> Result<()> {
    for (name, warnings) in [("val_loss", 0), ("valid_loss", 1)] {
        let dir = tempfile::tempdir()?;
        let builder =
            |epochs| continuing(dir.path()).max_epochs(epochs).callback(ModelCheckpoint::min("val_loss"));
        builder(2).build()?.fit(scoring(&[2.0, 1.0]), one_and_one())?;
        let task = steady().validated(move |_, _, step| {
            step.log(name, 0.5);
            Ok(())
        });
        let (_, said) = diagnostics(|| builder(5).build().unwrap().fit(task, one_and_one()).unwrap());
        assert_eq!(said.matches("`val_loss` has not been logged since").count(), warnings, "{said}");
    }
    Ok(())
}
