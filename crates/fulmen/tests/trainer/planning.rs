//! The plan, and that it is what runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fulmen::prelude::*;
use fulmen::{Bound, Planner, StopReason, TrainerBuilder};
use proptest::prelude::{ProptestConfig, any, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

use crate::support::*;

fn estimate(builder: TrainerBuilder) -> Bound {
    builder.build().unwrap().estimated_stepping_batches(numbers(64)).unwrap()
}

#[test]
fn the_estimate_follows_epochs_steps_and_accumulation() -> Result<()> {
    assert_eq!(estimate(quiet().max_epochs(2)), 128.into());
    assert_eq!(estimate(quiet().max_steps(7)), 7.into());
    assert_eq!(estimate(quiet().max_epochs(1).accumulate_grad_batches(2)), 32.into());
    assert_eq!(estimate(quiet().max_epochs(1).accumulate_grad_batches(3)), 22.into());
    assert_eq!(quiet().max_steps(1000).build()?.estimated_stepping_batches(shards(&[5]))?, 1000.into());
    assert_refused(quiet().max_epochs(1).build()?.estimated_stepping_batches(shards(&[5])), &["max_steps"]);
    Ok(())
}

#[test]
fn no_limit_is_unbounded_and_the_default_is_a_thousand_epochs() {
    assert_eq!(estimate(quiet().max_epochs(Bound::Unbounded).max_steps(Bound::Unbounded)), Bound::Unbounded);
    assert_eq!(estimate(quiet()), 64_000.into());
}

const SEVEN_GPUS: OnPaper = OnPaper("gpu", 7);

#[test]
fn the_estimate_counts_processes_and_opens_no_device() {
    let on = |strategy, nodes| {
        estimate(quiet().custom_accelerator(SEVEN_GPUS).strategy(strategy).num_nodes(nodes).max_epochs(1))
    };
    assert_eq!([1, 2, 3, 4].map(|nodes| on("ddp", nodes)), [10, 5, 4, 3].map(Bound::Finite));
    assert_eq!(on("dp", 1), 64.into());
    assert_eq!([1, 2, 3].map(|nodes| on("ddp2", nodes)), [64, 32, 22].map(Bound::Finite));
}

#[test]
fn devices_beyond_the_inventory_are_refused() {
    assert_refused(quiet().custom_accelerator(SEVEN_GPUS).devices(8).build(), &["devices = 8", "1 to 7"]);
    assert_refused(quiet().custom_accelerator(SEVEN_GPUS).devices([0, 7]).build(), &["index 7", "0 to 6"]);
    assert_refused(quiet().custom_accelerator(SEVEN_GPUS).devices([2, 2]).build(), &["index 2 twice"]);
}

struct Counted(Arc<AtomicU64>);

impl DataModule for Counted {
    type Batch = Batch;

    fn train_loader(&self) -> Result<DataLoader<Batch>> {
        self.0.fetch_add(1, Relaxed);
        Ok(numbers(64))
    }
}

#[test]
fn estimating_builds_the_training_loader_once_and_says_so() -> Result<()> {
    let builds = Arc::new(AtomicU64::new(0));
    let (data, mut trainer) = (Data::module(Counted(builds.clone())), quiet().max_epochs(1).build()?);
    let (first, said) = diagnostics(|| trainer.estimated_stepping_batches(&data));
    assert_eq!(first?, 64.into());
    assert_eq!((said.lines().count(), said.matches("INFO").count()), (1, 1), "{said}");
    assert!(said.contains("to estimate number of stepping batches"), "{said}");

    assert_eq!(diagnostics(|| trainer.estimated_stepping_batches(&data)).1, "");
    assert_eq!(diagnostics(|| trainer.estimated_stepping_batches(numbers(64))).1, "");
    trainer.fit(steady(), &data)?;
    assert_eq!(builds.load(Relaxed), 1);
    Ok(())
}

struct Accumulate(Vec<usize>);

impl Callback for Accumulate {
    fn on_plan(&mut self, planner: &mut Planner) -> Result<()> {
        Ok((0..).zip(&self.0).try_for_each(|(epoch, &batches)| planner.accumulate_from(epoch, batches))?)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_plan_equals_what_runs(
        items in 8..40_usize,
        batch_size in 1..8_usize,
        drop_last in any::<bool>(),
        factors in proptest::collection::vec(1..5_usize, 1..4),
        global in proptest::option::of(1..8_usize),
        limit in proptest::option::of(1..9_u64),
        epochs in 1..4_u64,
        max_steps in proptest::option::of(0..30_u64),
    ) {
        let builder = quiet().max_epochs(epochs).callback(each_step(|_, report| Ok(report.before().epoch())));
        let builder = match global {
            Some(global) => builder.global_batch_size(global).accumulate_grad_batches(factors[0]),
            None => builder.callback(Accumulate(factors)),
        };
        let builder = limit.into_iter().fold(builder, TrainerBuilder::limit_train_batches);
        let mut trainer = max_steps.into_iter().fold(builder, TrainerBuilder::max_steps).build().unwrap();
        let loader = numbers(items).batch_size(batch_size).drop_last(drop_last);
        let plan = trainer.plan(&loader).unwrap();
        let fitted = trainer.fit(steady(), &loader).unwrap();

        let planned = (0..epochs).flat_map(|epoch| vec![epoch; plan.steps_in_epoch(epoch).unwrap() as usize]);
        let planned: Vec<_> = planned.take(max_steps.map_or(usize::MAX, |steps| steps as usize)).collect();
        prop_assert_eq!(notes::<u64>(&trainer), planned);
        prop_assert_eq!(plan.total_steps(), Some(fitted.progress.global_step().into()));
    }
}

fn validated_at(builder: TrainerBuilder, task: Script, train: DataLoader<Batch>) -> Result<Vec<u64>> {
    let watch = each_step(|ctx, report| Ok(report.validates().then(|| ctx.progress().global_step())));
    let mut trainer = builder.callback(watch).build()?;
    trainer.fit(task, (train, numbers(1)))?;
    Ok(notes::<Option<u64>>(&trainer).into_iter().flatten().collect())
}

#[test]
fn an_interval_that_ends_inside_a_window_validates_after_its_update() -> Result<()> {
    let task = steady().validated(|pair, _, step| {
        assert_near(pair.values()[0], -(step.progress().global_step() as f64));
        Ok(())
    });
    // The windows end at batches 2, 4, 6, 8 and 10, and the intervals at 3, 6 and 9.
    let builder = quiet().max_epochs(1).accumulate_grad_batches(2).val_check_interval(3);
    assert_eq!(validated_at(builder, task, numbers(10))?, [2, 3, 5]);
    Ok(())
}

#[test]
fn an_interval_in_steps_counts_across_epochs_and_a_stream_validates_at_its_end() -> Result<()> {
    assert_eq!(
        validated_at(quiet().max_epochs(4).val_check_interval(Span::Steps(5)), steady(), numbers(3))?,
        [5, 10]
    );
    assert_eq!(
        validated_at(quiet().max_epochs(4).val_check_interval(Span::Epochs(2)), steady(), numbers(3))?,
        [6, 12]
    );
    assert_eq!(validated_at(quiet().max_epochs(2), steady(), shards(&[4]).batch_size(2))?, [2, 4]);
    Ok(())
}

#[test]
fn time_and_counter_budgets_stop_at_the_first_step_that_reaches_them() -> Result<()> {
    let minutes = Arc::new(AtomicU64::new(0));
    let now = minutes.clone();
    let task = script(move |pair, _, step| {
        minutes.fetch_add(1, Relaxed);
        step.count("tokens", 7);
        Ok(pair.slope(1.0).into())
    });
    let limit = Duration::from_secs(150);
    let mut timed = quiet().max_time(limit).clock(move || Duration::from_mins(now.load(Relaxed))).build()?;
    let fitted = timed.fit(task.clone(), numbers(2))?;
    assert_eq!((fitted.progress.global_step(), fitted.stop_reason), (3, StopReason::Limit(limit.into())));

    let fitted = quiet().stop_after(Span::counted(30, "tokens")).build()?.fit(task.clone(), numbers(2))?;
    assert_eq!(fitted.progress.counter("tokens"), Some(35));
    assert_refused(
        quiet().stop_after(Span::counted(30, "token")).build()?.fit(task, numbers(2)),
        &["`tokens`?"],
    );
    Ok(())
}

#[test]
fn a_request_to_stop_waits_for_the_minimums() -> Result<()> {
    let stops_at = |builder: TrainerBuilder| -> Result<u64> {
        let impatient = each_step(|ctx, _| {
            ctx.request_stop("enough");
            Ok(())
        });
        let fitted = builder.callback(impatient).build()?.fit(steady(), numbers(4))?;
        assert_eq!(fitted.stop_reason, StopReason::Requested("enough".into()));
        Ok(fitted.progress.global_step())
    };
    assert_eq!(
        [stops_at(quiet())?, stops_at(quiet().min_steps(6))?, stops_at(quiet().min_epochs(2))?],
        [1, 6, 8]
    );
    Ok(())
}
