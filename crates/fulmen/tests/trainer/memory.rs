//! A long run holds no more memory than a short one.

use burn::nn::{Linear, LinearConfig};
use fulmen::prelude::*;

use crate::support::process::{part, run_part};
use crate::support::*;

#[test]
#[cfg(target_os = "linux")]
fn memory_after_twenty_epochs_is_within_five_percent_of_the_second() -> Result<()> {
    let Some((_, dir)) = part() else {
        run_part("train", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    };
    // Each step makes a quarter of a megabyte of activations, so one leaked in a hundred would show.
    let forward = |layer: &Linear, step: &mut Step| {
        let loss = layer.forward(Tensor::<2>::ones([512, 8], step.device())).square().mean();
        step.log("loss", &loss);
        step.log("epoch_loss", &loss).per_epoch();
        loss
    };
    let task = Script::new(
        |device| LinearConfig::new(8, 64).init(device),
        move |layer, _, step| Ok(forward(layer, step).into()),
    );
    let task = task.optimized(|| Optimization::adam(1e-3)).validated(move |layer, _, step| {
        drop(forward(layer, step));
        Ok(())
    });
    let resident = each_step(|ctx, report| {
        let read = || ctx.device_stats()[0].iter().find(|(name, _)| name == "resident_bytes").unwrap().1;
        Ok(report.ends_epoch().then(read))
    });
    let mut trainer = silent().run_dir(dir).max_epochs(20).callback(resident).build()?;
    trainer.fit(task, (numbers(100).shuffle().num_workers(2), numbers(10).num_workers(1)))?;
    let bytes: Vec<f64> = notes::<Option<f64>>(&trainer).into_iter().flatten().collect();
    assert!(bytes[19] <= 1.05 * bytes[1], "{bytes:?}");
    Ok(())
}
