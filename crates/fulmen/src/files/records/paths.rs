//! The files that a path stands for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::MatchOptions;

use crate::files::folder::{files_in, require_local};

const HELD_OUT: [&str; 5] = ["test", "val", "valid", "validation", "dev"];

/// A folder's files are those with one of `endings`.
pub(super) fn expand(path: &Path, endings: &[&str]) -> Result<Vec<PathBuf>> {
    require_local(path)?;
    let files = match path.to_str() {
        _ if path.is_dir() => files_in(path, endings)?,
        Some(pattern) if pattern.contains('*') => {
            let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
            let matches = glob::glob_with(pattern, options).context("it is no valid pattern")?;
            matches.collect::<Result<_, _>>()?
        }
        _ => vec![path.to_owned()],
    };
    ensure!(!files.is_empty(), "no file matches it");
    warn_of_mixed_splits(path, &files);
    Ok(files)
}

/// Published data sets often keep all their splits in one folder.
fn warn_of_mixed_splits(given: &Path, files: &[PathBuf]) {
    let words = |path: &Path| {
        let path = path.to_string_lossy().to_lowercase();
        Vec::from_iter(path.split(|it: char| !it.is_alphabetic()).map(str::to_owned))
    };
    let shared = words(given);
    let named = |splits: &[&str]| {
        let is_split = |word: &String| splits.contains(&word.as_str()) && !shared.contains(word);
        files.iter().find(|file| words(file).iter().any(is_split))
    };
    if let Some((train, held_out)) = named(&["train"]).zip(named(&HELD_OUT)) {
        tracing::warn!(
            "reading both {} and {}; to take one split, give a pattern such as `train*`",
            train.display(),
            held_out.display()
        );
    }
}
