//! The names of the files in a checkpoint, and of the folders around it.

pub(super) use crate::weights::files::MODEL_FILE;

pub(super) const MANIFEST_FILE: &str = "manifest.json";
pub(super) const RECORD_FILE: &str = "state.json";
