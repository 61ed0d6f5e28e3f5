//! Tells an address, such as `s3://bucket/key`, from the path of a file.

use std::path::Path;

use crate::error::{Result, refuse};

pub(crate) const SCHEMES: [&str; 3] = ["s3", "gs", "az"];

/// The scheme, and what follows its `:/`. The path of a file could have this form too, but is then a mistake.
pub(crate) fn split_address(path: &Path) -> Option<(String, &str)> {
    let (scheme, rest) = path.to_str()?.trim().split_once(":/")?;
    let scheme = scheme.to_ascii_lowercase();
    let is_scheme = scheme.len() > 1 && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    (is_scheme && (rest.starts_with('/') || SCHEMES.contains(&scheme.as_str()))).then_some((scheme, rest))
}

/// Whether `path` is meant as an address, valid or not.
pub fn is_address(path: &Path) -> bool {
    split_address(path).is_some()
}

/// Refuses an address where only a local path will do.
pub fn require_local(path: &Path) -> Result<()> {
    if let Some((scheme, _)) = split_address(path) {
        refuse!(
            "an address at {scheme}:// cannot be written to here; give a local path, or one under `ctx.run_dir()`, \
             which is uploaded with the run"
        );
    }
    Ok(())
}
