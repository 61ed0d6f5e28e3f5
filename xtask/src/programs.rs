//! Finds the programs that cargo builds, wherever its target folder is.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cargo_metadata::Message;

use crate::shell::Shell;

/// Runs the cargo command `words`, and returns the path of each program in `names`.
pub(crate) fn build<const N: usize>(shell: &Shell, words: &[&str], names: [&str; N]) -> Result<[PathBuf; N]> {
    let built = Built::by(shell, words)?;
    let paths = names.iter().map(|name| built.program(name)).collect::<Result<Vec<_>>>()?;
    Ok(paths.try_into().expect("there is a path for each name"))
}

/// Cargo's messages about a build.
pub(crate) struct Built(String);

impl Built {
    pub(crate) fn by(shell: &Shell, words: &[&str]) -> Result<Self> {
        shell.run(words)?;
        shell.read(&[words, &["--message-format=json"]].concat()).map(Self)
    }

    pub(crate) fn program(&self, name: &str) -> Result<PathBuf> {
        let path = Message::parse_stream(self.0.as_bytes()).find_map(|message| match message {
            Ok(Message::CompilerArtifact(artifact)) if artifact.target.name == name => artifact.executable,
            _ => None,
        });
        Ok(path.with_context(|| format!("cargo built no program `{name}`"))?.into())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_program_is_told_from_a_library_of_the_same_name() {
        let artifact = |executable: Option<&str>| {
            json!({
                "reason": "compiler-artifact", "package_id": "", "features": [], "filenames": [], "fresh": true,
                "profile": { "opt_level": "0", "debug_assertions": true, "overflow_checks": true, "test": false },
                "target": { "name": "cuda", "kind": [], "src_path": "" }, "executable": executable,
            })
        };
        let finished = json!({ "reason": "build-finished", "success": true });
        let built = Built(format!("{}\n{}\n{finished}", artifact(None), artifact(Some("deps/cuda-1"))));
        assert_eq!(built.program("cuda").unwrap(), Path::new("deps/cuda-1"));
        assert!(built.program("classify").is_err());
    }
}
