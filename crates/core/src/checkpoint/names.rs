//! The names of checkpoints, and of the files in them.

use crate::error::{Result, refuse};
pub(super) use crate::weights::files::MODEL_FILE;

/// The name of the checkpoint that a run leaves when it stops.
pub const LAST: &str = "last";
/// The name of the checkpoint with the best monitored score.
pub const BEST: &str = "best";
/// The `last` before the present one, kept in case that one is damaged.
pub(super) const PREVIOUS: &str = "previous";

/// The folder in a run's that holds its checkpoints.
pub(super) const FOLDER: &str = "checkpoints";
/// A file that says that the run has saved. It is outside `checkpoints`, so that it outlives the loss of that.
pub(super) const MARKER: &str = ".checkpointed";
pub(super) const MANIFEST_FILE: &str = "manifest.json";
pub(super) const RECORD_FILE: &str = "state.json";
pub(super) const TENSORS_FILE: &str = "state.safetensors";
/// The weights that training goes on with, if they are not those that earned the checkpoint's score.
pub(super) const TRAINING_FILE: &str = "training.safetensors";
pub(super) const REQUIRED_FILES: [&str; 3] = [MODEL_FILE, RECORD_FILE, TENSORS_FILE];

/// It exists only as shards.
pub(super) const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// The name of the part of `file` that `rank` writes.
pub(super) fn shard_file(file: &str, rank: usize) -> String {
    file.replacen('.', &format!("-{rank}."), 1)
}

/// Undoes [`shard_file`].
pub(super) fn shard_of(name: &str) -> Option<(&'static str, usize)> {
    let rank = name.split_once('-')?.1.split_once('.')?.0.parse().ok()?;
    let mut files = [MODEL_FILE, TRAINING_FILE, TENSORS_FILE, OPTIMIZER_FILE].into_iter();
    files.find(|file| shard_file(file, rank) == name).map(|file| (file, rank))
}

/// Whether a manifest may list a file of this name.
pub(super) fn is_data_file(name: &str) -> bool {
    REQUIRED_FILES.contains(&name) || name == TRAINING_FILE || shard_of(name).is_some()
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let has_bad_character = name.contains(|c: char| c == '/' || c == '\\' || c.is_control());
    if name.is_empty() || name.len() > 200 || name.starts_with('.') || name == PREVIOUS || has_bad_character {
        refuse!(
            "{name:?} cannot name a checkpoint; use up to 200 bytes, no slash or leading dot, and not `{PREVIOUS}`"
        );
    }
    Ok(())
}

/// Refuses a name that a checkpoint of weights alone cannot have.
pub fn check_weights_name(name: &str) -> Result<()> {
    if name == LAST {
        refuse!("`{LAST}` must be resumable; save weights alone under another name");
    }
    check_name(name)
}
