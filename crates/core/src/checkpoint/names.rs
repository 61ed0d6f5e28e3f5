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
    if let Some(rule) = broken_rule(name, std::env::consts::OS) {
        refuse!("{name:?} cannot name a checkpoint on this system; {rule}");
    }
    Ok(())
}

fn broken_rule(name: &str, system: &str) -> Option<&'static str> {
    let lower = name.to_ascii_lowercase();
    let is_device = matches!(
        lower.split('.').next().unwrap_or_default().trim_end().as_bytes(),
        b"con" | b"prn" | b"aux" | b"nul" | [b'c', b'o', b'm', b'1'..=b'9'] | [b'l', b'p', b't', b'1'..=b'9']
    );
    match system {
        "windows" | "macos" if name != lower && [LAST, BEST, PREVIOUS].contains(&&*lower) => Some(
            "case does not count here, so use a name that differs from `last`, `best` and `previous` in more",
        ),
        "windows" if is_device => Some("it names a device, so use another"),
        "windows" if name.contains(['<', '>', ':', '"', '|', '?', '*']) || name.ends_with(['.', ' ']) => {
            Some("use none of < > : \" | ? *, and no dot or space at the end")
        }
        _ => None,
    }
}

/// Refuses a name that a checkpoint of weights alone cannot have.
pub fn check_weights_name(name: &str) -> Result<()> {
    if name == LAST {
        refuse!("`{LAST}` must be resumable; save weights alone under another name");
    }
    check_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_system_refuses_only_the_names_that_it_cannot_keep() {
        let refusers = |name| ["linux", "macos", "windows"].map(|system| broken_rule(name, system).is_some());
        for name in ["last", "epoch=1-step=20", "Best-2", "console", "com10"] {
            assert_eq!(refusers(name), [false; 3], "{name}");
        }
        for name in ["12:30", "what?", "1.", "NUL", "com1.old"] {
            assert_eq!(refusers(name), [false, false, true], "{name}");
        }
        assert_eq!(refusers("Last"), [false, true, true]);
    }
}
