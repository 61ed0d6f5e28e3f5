//! Finds the programs that cargo builds, wherever its target folder is.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::shell::Shell;

/// Runs the cargo command `words`, and returns the path of each program in `names`.
pub(crate) fn build<const N: usize>(shell: &Shell, words: &[&str], names: [&str; N]) -> Result<[PathBuf; N]> {
    shell.run(words)?;
    let messages = shell.read(&[words, &["--message-format=json"]].concat())?;
    let paths = names.iter().map(|name| executable(&messages, name)).collect::<Result<Vec<_>>>()?;
    Ok(paths.try_into().expect("there is a path for each name"))
}

fn executable(messages: &str, name: &str) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Artifact {
        target: Target,
        executable: PathBuf,
    }
    #[derive(Deserialize)]
    struct Target {
        name: String,
    }
    let mut artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Artifact>(line).ok());
    let artifact = artifacts.find(|artifact| artifact.target.name == name);
    Ok(artifact.with_context(|| format!("cargo built no program `{name}`"))?.executable)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_program_is_told_from_a_library_of_the_same_name() {
        let messages = r#"{"target": {"name": "cuda"}, "executable": null}
            {"target": {"name": "cuda"}, "executable": "deps/cuda-1"}
            {"reason": "build-finished"}"#;
        assert_eq!(executable(messages, "cuda").unwrap(), Path::new("deps/cuda-1"));
        assert!(executable(messages, "classify").is_err());
    }
}
