//! When a run stops early, and which checkpoints it keeps.

use fulmen::Bound;
use fulmen::callbacks::{EarlyStopping, ModelCheckpoint};
use fulmen::checkpoint::Checkpoint;
use fulmen::metrics::Mode;
use fulmen::prelude::*;
use serde::Deserialize;

use crate::probe::{Probe, loader};
use crate::{cases, trainer};

#[derive(Deserialize)]
struct Case<C, E> {
    scores: Vec<f64>,
    callback: C,
    expect: E,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stopping {
    mode: Mode,
    patience: u64,
    min_delta: f64,
    stopping_threshold: Option<f64>,
}

#[derive(Deserialize)]
struct Stopped {
    epochs_run: u64,
}

#[test]
fn early_stopping_matches_lightning() -> Result<()> {
    for (label, Case { scores, callback, expect }) in cases::<Case<Stopping, Stopped>>("early_stopping.jsonl")
    {
        let stopping = if callback.mode == Mode::Min {
            EarlyStopping::min("score")
        } else {
            EarlyStopping::max("score")
        };
        let stopping = stopping.patience(callback.patience).min_delta(callback.min_delta);
        let stopping =
            callback.stopping_threshold.into_iter().fold(stopping, EarlyStopping::stopping_threshold);
        let mut trainer = trainer().max_epochs(scores.len() as u64).callback(stopping).build()?;
        let fitted = trainer.fit(Probe { scores, ..Probe::default() }, (loader(2, 1), loader(1, 1)))?;
        assert_eq!(fitted.task.train_batches.into_inner() / 2, expect.epochs_run, "{label}");
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keeping {
    mode: Mode,
    save_top_k: Bound,
    every_n_epochs: u64,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Kept {
    kept_epochs: Vec<u64>,
    best_epoch: u64,
}

#[test]
fn the_kept_checkpoints_match_lightning() -> Result<()> {
    for (label, Case { scores, callback, expect }) in cases::<Case<Keeping, Kept>>("top_k.jsonl") {
        let dir = tempfile::tempdir()?;
        let keeping = if callback.mode == Mode::Min {
            ModelCheckpoint::min("score")
        } else {
            ModelCheckpoint::max("score")
        };
        let keeping = keeping.save_top_k(callback.save_top_k).every(Span::Epochs(callback.every_n_epochs));
        let builder =
            trainer().enable_checkpointing(true).run_dir(dir.path()).max_epochs(scores.len() as u64);
        let fitted = builder
            .callback(keeping)
            .build()?
            .fit(Probe { scores, ..Probe::default() }, (loader(2, 1), loader(1, 1)))?;

        let mut kept_epochs = Vec::new();
        for entry in dir.path().join("checkpoints").read_dir()? {
            let name = entry?.file_name().into_string().unwrap();
            kept_epochs.extend(
                name.strip_prefix("epoch=")
                    .map(|rest| rest.split('-').next().unwrap().parse::<u64>().unwrap()),
            );
        }
        kept_epochs.sort();
        let best_epoch = Checkpoint::open(fitted.best_checkpoint.unwrap())?.progress().epoch() - 1;
        assert_eq!(Kept { kept_epochs, best_epoch }, expect, "{label}");
    }
    Ok(())
}
