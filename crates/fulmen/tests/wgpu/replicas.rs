//! Replicas that must agree to the bit.

use burn::tensor::Distribution;
use fulmen::prelude::*;
use tempfile::tempdir;

use crate::devices::updates::{Weights, many_tensors};
use crate::support::noisy::values;
use crate::support::process::{part, run_part};
use crate::support::{each_step, notes, numbers, script};
use crate::trainer;

#[test]
fn ranks_clip_by_the_same_norm() -> Result<()> {
    let weights = each_step(|ctx, _| Ok(ctx.all_gather(values(ctx.model::<Weights>().unwrap()))?));
    let builder = trainer().strategy("ddp").devices(2).gradient_clip_val(0.5).max_steps(4);
    let mut trainer = builder.callback(weights).build()?;
    trainer.fit(many_tensors(12), numbers(16))?;
    let steps = notes::<Vec<Vec<f32>>>(&trainer);
    assert!(steps.iter().all(|ranks| ranks.len() == 2 && ranks[0] == ranks[1]) && steps[0] != steps[1]);
    Ok(())
}

/// burn holds a draw back until its values are needed, by when another device may have seeded the generator.
#[test]
fn each_device_draws_from_its_own_slices_seed() -> Result<()> {
    // The generator is the process's, so no other test may share it.
    if part().is_none() {
        run_part("draw", tempdir()?.path()).assert_success();
        return Ok(());
    }
    let task = script(|pair, batch, step| {
        let noise = Tensor::<1>::random([1], Distribution::Default, step.device());
        Ok((pair.a.val() * noise * (1 + batch[0] % 2) as f32).into())
    });
    let [two, one] = [
        trainer().strategy("dp").devices(2).batch_size(2),
        trainer().batch_size(1).accumulate_grad_batches(2),
    ]
    .map(|builder| builder.seed(3).max_steps(12).build().unwrap().fit(task.clone(), numbers(24)));
    assert_eq!(two?.model.values(), one?.model.values());
    Ok(())
}
