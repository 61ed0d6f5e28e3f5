//! A hook drops an update.

use fulmen::TrainerBuilder;
use fulmen::callbacks::LambdaCallback;
use fulmen::options::Precision;
use fulmen::prelude::*;

use crate::ranks::in_shared_folder;
use crate::support::noisy::{Net, values};
use crate::support::*;

/// In step 3 the last rank has a loss of NaN, or with `is_left_out` no rank runs the model.
fn poisoned(is_left_out: bool) -> Script<Net> {
    let train = move |net: &Net, batch: Batch, step: &mut Step| {
        let is_due = step.progress().global_step() == 2;
        if is_due && is_left_out {
            return Ok(Loss::skip());
        }
        let factor = if is_due && step.rank() + 1 == step.world_size() { f32::NAN } else { 1.0 };
        Ok((net.loss(&batch, step.device()) * factor).into())
    };
    Script::new(|device| Net::new(6, 0.3, device), train).optimized(|| Optimization::adam(0.05).warmup(5))
}

/// Only the last rank asks.
fn assert_leaves_no_trace(builder: impl Fn() -> TrainerBuilder) -> Result<()> {
    let guard = LambdaCallback::new().on_before_optimizer_step(|ctx, gradients| {
        let is_finite = ctx.norm(gradients)?.is_none_or(|norm| norm.into_scalar::<f32>().is_finite());
        if !is_finite && ctx.rank() + 1 == ctx.world_size() {
            ctx.skip_update()?;
        }
        Ok(())
    });
    let builder = || builder().max_steps(5).global_batch_size(8);
    let mut trainer = builder().callback(guard).callback(each_step(|_, it| Ok(it.updated()))).build()?;
    let guarded = trainer.fit(poisoned(false), numbers(40))?;
    assert_eq!(notes::<bool>(&trainer), [true, true, false, true, true]);
    assert_eq!(
        (guarded.progress.counter("skipped_updates"), guarded.metrics["skipped_updates"]),
        (Some(1), 1.0)
    );
    assert_eq!(values(&guarded.model), values(&builder().build()?.fit(poisoned(true), numbers(40))?.model));
    Ok(())
}

#[test]
fn a_skipped_update_leaves_weights_statistics_state_and_schedule_alone() -> Result<()> {
    assert_leaves_no_trace(quiet)?;
    assert_leaves_no_trace(|| quiet().precision(Precision::MixedBf16).accumulate_grad_batches(2))?;
    assert_leaves_no_trace(|| quiet().strategy("dp").devices(2))
}

#[test]
fn one_ranks_request_skips_the_update_on_all() -> Result<()> {
    in_shared_folder(|_| {
        let under = |strategy| assert_leaves_no_trace(|| quiet().strategy(strategy).devices(2));
        ["ddp", "sharded", "fsdp"].into_iter().try_for_each(under)
    })
}

#[test]
fn a_spike_in_the_loss_can_be_skipped_before_the_backward_pass() -> Result<()> {
    let task = script(|pair, batch, _| Ok((pair.slope(1.0) + 100 * batch[0] as i32 % 200).into()));
    let guard = LambdaCallback::new().on_before_backward(|ctx, losses| {
        if losses[0].clone().into_scalar::<f32>() > 50.0 {
            ctx.skip_update()?;
        }
        Ok(())
    });
    assert_eq!(quiet().max_epochs(1).callback(guard).build()?.fit(task, numbers(5))?.model.values()[0], -3.0);
    Ok(())
}

#[test]
fn a_request_with_no_update_under_way_is_refused() -> Result<()> {
    let late = LambdaCallback::new().on_after_optimizer_step(|ctx| Ok(ctx.skip_update()?));
    assert_refused(quiet().callback(late).build()?.fit(steady(), numbers(1)), &["no update under way"]);
    Ok(())
}
