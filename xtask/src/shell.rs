//! Runs programs in the workspace root, with the tools from `setup` first on `PATH`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) struct Shell {
    pub(crate) root: PathBuf,
    /// What `setup` installs lies outside the checkout, so that all clones share it.
    pub(crate) cache: PathBuf,
    /// The Python environment.
    pub(crate) python: PathBuf,
    /// Where `cargo install` puts tools.
    pub(crate) cargo_tools: PathBuf,
    path: OsString,
}

impl Shell {
    pub(crate) fn new() -> Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = cache.context("there is no cache folder; set HOME or XDG_CACHE_HOME")?.join("fulmen");
        let (python, cargo_tools) = (cache.join("python"), cache.join("cargo"));
        let inherited = env::var_os("PATH").unwrap_or_default();
        let ours = [python.join("bin"), cargo_tools.join("bin")];
        let path = env::join_paths(ours.into_iter().chain(env::split_paths(&inherited)))?;

        let mut shell = Self { root: env::current_dir()?, cache, python, cargo_tools, path };
        shell.root =
            shell.read(&["cargo", "locate-project", "--workspace", "--message-format=plain"])?.into();
        shell.root.pop();
        Ok(shell)
    }

    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.root).env("PATH", &self.path);
        command.env("FULMEN_PJRT_PLUGIN", self.cache.join("pjrt/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"));
        // `cargo run` describes xtask's own package in these, and build scripts that watch them would rerun.
        let is_own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_own)) {
            command.env_remove(name);
        }
        command
    }

    pub(crate) fn run(&self, words: &[&str]) -> Result<()> {
        run(&mut self.command(words))
    }

    /// What a program prints, if it succeeds.
    pub(crate) fn read(&self, words: &[&str]) -> Result<String> {
        let output = self.command(words).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start `{}`", words[0]))?;
        ensure!(
            output.status.success(),
            "`{}`: {}",
            words.join(" "),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    pub(crate) fn succeeds(&self, words: &[&str]) -> bool {
        self.read(words).is_ok()
    }
}

/// Prints a command and runs it.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    println!("$ {line}");
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}
