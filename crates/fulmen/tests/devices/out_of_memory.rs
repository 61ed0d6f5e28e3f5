//! What follows when a device runs out of memory.

use fulmen::Error;
use fulmen::callbacks::BatchSizeFinder;
use fulmen::prelude::*;

use crate::support::{Script, assert_fails, numbers};
use crate::trainer;

/// `task` must have a gradient of 1, and run out of memory from 5 items on.
pub(crate) fn assert_is_reported_and_survived(task: impl Fn() -> Script) -> Result<()> {
    let mut trainer = trainer().max_steps(2).build()?;
    let outcome = trainer.fit(task(), numbers(16).batch_size(8));
    let error = assert_fails(outcome, &["batch_size = 4 with accumulate_grad_batches = 2"]);
    assert!(matches!(error, Error::OutOfMemory { .. }));
    assert_eq!(BatchSizeFinder::new().run(&trainer, &task, numbers(16))?, 4);
    assert_eq!(trainer.fit(task(), numbers(16).batch_size(4))?.model.values(), [-2.0, 0.0]);

    let mut trainer = crate::trainer().max_steps(2).auto_micro_batches(true).build()?;
    let fitted = trainer.fit(task(), numbers(16).batch_size(8))?;
    assert_eq!(fitted.model.values(), [-2.0, 0.0]);
    assert_eq!(Vec::from_iter(fitted.task.slices().iter().map(Vec::len)), [8, 4, 4, 4, 4]);
    Ok(())
}
