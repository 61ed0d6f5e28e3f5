//! What cargo knows of the workspace.

use anyhow::Result;
use cargo_metadata::{Metadata, MetadataCommand, Package};

use crate::shell::Shell;

pub(crate) fn read(shell: &Shell) -> Result<Metadata> {
    Ok(MetadataCommand::new().no_deps().current_dir(&shell.root).exec()?)
}

/// The packages that have no `publish = false`.
pub(crate) fn published(metadata: &Metadata) -> impl Iterator<Item = &Package> {
    metadata.packages.iter().filter(|package| package.publish.is_none())
}
