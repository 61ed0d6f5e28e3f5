//! Weights share flat buffers, and one that is no longer updated must not keep its old ones.

use burn::module::Param;
use burn::tensor::FloatDType;
use fulmen::options::Precision;
use fulmen::prelude::*;
use tempfile::tempdir;

use crate::support::process::{part, run_part};
use crate::support::{Script, each_step, notes, numbers};
use crate::trainer;

const WEIGHTS: usize = 8;

#[test]
fn freezing_one_weight_after_another_takes_no_more_memory() -> Result<()> {
    // The device's memory is the process's, so no other test may share it.
    if part().is_none() {
        run_part("freeze", tempdir()?.path()).assert_success();
        return Ok(());
    }
    let task = Script::new(
        |device| {
            Vec::from_iter((0..WEIGHTS).map(|_| Param::from_tensor(Tensor::<1>::ones([1 << 16], device))))
        },
        |weights: &Vec<Param<Tensor<1>>>, _, _| {
            let means = weights.iter().map(|weight| weight.val().cast(FloatDType::F32).mean());
            Ok(Tensor::cat(means.collect(), 0).sum().into())
        },
    );
    let freeze = each_step(|ctx, _| {
        ctx.freeze(&(ctx.progress().global_step() - 1).to_string())?;
        ctx.device().sync()?;
        Ok(ctx.device_stats().remove(0).into_iter().find(|(name, _)| name == "used_bytes").unwrap().1)
    });
    let builder = trainer().precision(Precision::Mixed16).max_steps(WEIGHTS as u64 - 1);
    let mut trainer = builder.callback(freeze).build()?;
    trainer.fit(task.optimized(|| Optimization::adamw(0.1)), numbers(16))?;
    let used = notes::<f64>(&trainer);
    assert!(used.iter().all(|&bytes| 0.0 < bytes && bytes < 1.25 * used[0]), "{used:?}");
    Ok(())
}
