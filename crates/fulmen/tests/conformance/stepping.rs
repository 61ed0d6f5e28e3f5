//! How many steps run, and when validation does.

use fulmen::options::Options;
use fulmen::prelude::*;
use serde::Deserialize;

use crate::probe::{Probe, loader};
use crate::{cases, quiet};

#[derive(Deserialize)]
struct Case {
    data: Sizes,
    trainer: Options,
    expect: Counts,
}

#[derive(Deserialize)]
struct Sizes {
    train_items: usize,
    val_items: usize,
    batch_size: usize,
    drop_last: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Counts {
    estimated_stepping_batches: Option<u64>,
    optimizer_steps: u64,
    train_batches: u64,
    validated_at_steps: Vec<u64>,
    val_batches: u64,
}

#[test]
fn steps_and_validations_match_lightning() -> Result<()> {
    for (label, Case { data: sizes, trainer, expect }) in cases("stepping.jsonl") {
        let train = loader(sizes.train_items, sizes.batch_size).drop_last(sizes.drop_last);
        let data = Data::new().train(train).val(loader(sizes.val_items, sizes.batch_size));
        let mut trainer = quiet(Trainer::builder().options(trainer)).build()?;
        let estimate = trainer.estimated_stepping_batches(&data)?;
        let fitted = trainer.fit(Probe::default(), &data)?;
        let counts = Counts {
            estimated_stepping_batches: estimate.finite(),
            optimizer_steps: fitted.progress.global_step(),
            train_batches: fitted.task.train_batches.into_inner(),
            validated_at_steps: fitted.task.validated_at_steps,
            val_batches: fitted.task.val_batches.into_inner(),
        };
        assert_eq!(counts, expect, "{label}");
    }
    Ok(())
}
