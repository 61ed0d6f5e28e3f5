//! The checkpoint that `validate`, `test` and `predict` use, and the run that it came from.

use std::path::{Path, PathBuf};

use fulmen_core::internal::{checkpoint_exists, config_of_run, has_checkpoints, is_address, run_around};

use super::layer::ConfigLayer;
use crate::Error;
use crate::checkpoint::{BEST, LAST};
use crate::options::{Options, Resume};

const CHECKPOINTS: &str = "checkpoints";

#[derive(Default)]
pub(super) struct SavedRun {
    /// `best`, `last` or a folder, as the trainer takes them.
    pub(super) checkpoint: PathBuf,
    /// The run's configuration, or nothing for a checkpoint that has left its run folder.
    pub(super) config: ConfigLayer,
}

impl SavedRun {
    pub(super) fn find(options: &Options) -> Result<Self, Error> {
        let (checkpoint, run) = match &options.resume {
            Some(Resume::From(name)) if name == BEST || name == LAST => {
                (name.clone(), options.existing_run_dir())
            }
            Some(Resume::From(run))
                if run.join(CHECKPOINTS).is_dir() || (is_address(run) && has_checkpoints(run)?) =>
            {
                (run.join(CHECKPOINTS).join(best_or_last(run)?), Some(run.clone()))
            }
            Some(Resume::From(path)) => (path.clone(), run_around(path).or(options.run_dir.clone())),
            _ => {
                let run = options.existing_run_dir();
                (run.as_deref().map_or(Ok(LAST), best_or_last)?.into(), run)
            }
        };
        let config = run.map(|run| config_of_run(&run)).transpose()?.flatten();
        Ok(Self {
            checkpoint,
            config: config.as_deref().map(ConfigLayer::read).transpose()?.unwrap_or_default(),
        })
    }
}

fn best_or_last(run: &Path) -> Result<&'static str, Error> {
    Ok(if checkpoint_exists(&run.join(CHECKPOINTS).join(BEST))? { BEST } else { LAST })
}
