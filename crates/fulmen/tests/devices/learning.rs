//! A whole run, and its checkpoint on the CPU.

use fulmen::options::Precision;
use fulmen::prelude::*;
use tempfile::tempdir;

use crate::support::noisy::Net;
use crate::support::{Script, numbers, quiet};
use crate::trainer;

pub(crate) fn it_learns_and_the_cpu_goes_on(precision: Precision) -> Result<()> {
    let run_dir = tempdir()?;
    let fit = |builder: fulmen::TrainerBuilder, steps: u64| {
        let task = Script::new(
            |device| Net::new(16, 0.0, device),
            |net: &Net, batch, step| Ok(net.loss(&batch, step.device()).into()),
        );
        let builder = builder.precision(precision).enable_checkpointing(true).run_dir(run_dir.path());
        let mut trainer = builder.resume("auto").max_steps(steps).build()?;
        trainer.fit(task.optimized(|| Optimization::adam(0.05)), numbers(32).batch_size(32))
    };
    fit(trainer(), 80)?;
    let model = fit(quiet().accelerator("cpu"), 81)?.model.valid();
    // A model that has learnt nothing has 0.5.
    let loss = model.loss(&(0..32).collect(), &Device::flex()).into_scalar::<f32>();
    assert!(loss < 0.05, "{loss}");
    Ok(())
}
