//! A device that runs out of memory gets smaller micro-batches, and the update stays.

use anyhow::ensure;
use fulmen::accelerators::Cpu;
use fulmen::prelude::*;
use fulmen::{Accelerator, Error, Inventory, Processor, Seat, TrainerBuilder};

use crate::resume::continuing;
use crate::support::noisy::{self, assert_close, values};
use crate::support::tower::{Design, Tower};
use crate::support::*;

const FULL: &str = "no room is left";

/// The CPU, which takes [`FULL`] for a lack of memory.
struct Tight;

impl Accelerator for Tight {
    fn name(&self) -> &str {
        "tight"
    }

    fn inventory(&self) -> Inventory {
        Cpu.inventory()
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(Self))
    }
}

impl Processor for Tight {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn is_synchronous(&self) -> bool {
        true
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        error.to_string().contains(FULL) && !matches!(error, Error::Distributed(_))
    }
}

fn automatic(builder: TrainerBuilder) -> TrainerBuilder {
    builder.custom_accelerator(Tight).auto_micro_batches(true)
}

/// Item 20 leaves room for only one other in its micro-batch. The step has logged and counted by then.
fn tight(design: Design, is_limited: bool) -> Script<Tower> {
    let loss = move |tower: &Tower, batch: Batch, step: &mut Step| {
        let loss = design.loss(tower, &batch, step.device());
        step.log("loss", &loss).per_epoch();
        step.count("seen", batch.len() as u64);
        ensure!(!is_limited || batch.len() <= 2 || !batch.contains(&20), FULL);
        Ok(loss)
    };
    Script::new(
        move |device| design.model(device),
        move |tower, batch, step| Ok(loss(tower, batch, step)?.into()),
    )
    .optimized(|| Optimization::sgd(0.2))
    .validated(move |tower, batch, step| loss(tower, batch, step).map(drop))
}

fn assert_gives_the_same_update(on_devices: fn(TrainerBuilder) -> TrainerBuilder) -> Result<()> {
    let run = |builder: TrainerBuilder, is_limited| -> Result<_> {
        let mut trainer = builder.global_batch_size(14).max_epochs(1).build()?;
        let task = tight(Design::default(), is_limited);
        let fitted = trainer.fit(task.clone(), numbers(42).num_workers(2))?;
        assert_eq!(fitted.progress.counter("seen"), Some(42));
        let scores = [fitted.metrics["loss"], trainer.validate(task, &fitted.model, numbers(30))?["loss"]];
        let largest =
            fitted.task.seen().iter().filter(|(step, _)| *step == 2).map(|(_, batch)| batch.len()).max();
        Ok(([values(&fitted.model), scores.map(|score| score as f32).to_vec()].concat(), largest))
    };
    let (halved, largest) = run(automatic(on_devices(quiet())), true)?;
    assert_close(&halved, &run(quiet(), false)?.0);
    assert_eq!(largest, Some(2), "later steps keep the size, on all ranks");
    Ok(())
}

#[test]
fn one_device_and_threads_halve_until_the_step_fits() -> Result<()> {
    assert_gives_the_same_update(|builder| builder)?;
    assert_gives_the_same_update(|builder| builder.strategy("dp").devices(2))
}

#[test]
fn all_ranks_halve_when_one_runs_out() -> Result<()> {
    assert_gives_the_same_update(|builder| builder.strategy("ddp").devices(2).bucket_cap_mb(1e-6))?;
    assert_gives_the_same_update(|builder| builder.strategy("fsdp").devices(2).bucket_cap_mb(1e-6))
}

#[test]
fn a_failed_attempt_leaves_no_trace_and_a_resume_keeps_the_size() -> Result<()> {
    let (design, dir) =
        (Design { has_batch_norm: true, dropout: 0.3, ..Design::default() }, tempfile::tempdir()?);
    let run = |builder: TrainerBuilder, steps: u64| -> Result<_> {
        let data = Source::items((18..40).collect()).collate(|items, _| items);
        Ok(values(
            &builder.global_batch_size(4).max_steps(steps).build()?.fit(tight(design, true), data)?.model,
        ))
    };
    let by_hand = run(quiet().accumulate_grad_batches(2), 4)?;
    assert_close(&run(automatic(quiet()), 4)?, &by_hand);
    run(automatic(continuing(dir.path())), 2)?;
    assert_eq!(run(automatic(continuing(dir.path())), 4)?, run(automatic(quiet()), 4)?);
    Ok(())
}

#[test]
fn what_halving_cannot_cure_is_an_error_with_advice() -> Result<()> {
    let fit = |task: Script| automatic(quiet()).batch_size(4).build()?.fit(task, numbers(4));
    assert_fails(fit(script(|_, _, _| anyhow::bail!(FULL))), &["smaller micro-batches cannot help", FULL]);
    let gathering = script(|pair, _, step| step.gather(pair.slope(1.0)).and_then(|_| anyhow::bail!(FULL)));
    assert_fails(fit(gathering), &["gathers across the devices", FULL]);
    let before_its_gather = script(|pair, batch, step| {
        ensure!(batch.len() < 4, FULL);
        Ok(step.gather(pair.slope(1.0))?.tensor.into())
    });
    assert_fails(fit(before_its_gather), &["change what the step gathers"]);
    let other = automatic(quiet())
        .batch_size(4)
        .build()?
        .fit(noisy::task().validated(|_, _, _| anyhow::bail!("bad luck")), noisy::data());
    assert!(matches!(assert_fails(other, &["bad luck"]), Error::Step { .. }));
    Ok(())
}
