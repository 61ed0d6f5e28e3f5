//! `cargo xtask package`: packages the crates, and uses them as a new user would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cargo_metadata::Metadata;

use crate::gpu::WITH_LLVM;
use crate::metadata;
use crate::shell::{self, Shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const IN_EVERY_PACKAGE: [&str; 3] = ["README.md", "LICENSE-APACHE", "LICENSE-MIT"];

/// A folder outside the checkout, for the packages and the projects that use them.
struct Scratch<'a> {
    shell: &'a Shell,
    metadata: Metadata,
    folder: tempfile::TempDir,
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    let scratch = Scratch { shell, metadata: metadata::read(shell)?, folder: tempfile::tempdir()? };
    scratch.unpack_packages()?;
    let (command, from_packages, from_git) =
        (scratch.install()?, scratch.path("packaged"), scratch.path("cloned"));
    let command = command.to_string_lossy();

    shell::run(shell.command(&[&command, "new"]).arg(&from_packages))?;
    scratch.train(&from_packages)?;
    // A git dependency gets only what is committed.
    let url = format!("file://{}", shell.root.display());
    shell::run(shell.command(&[&command, "new", "--git", &url]).arg(&from_git))?;
    scratch.train(&from_git)?;
    shell::run(shell.command(&[&command, "verify"]).arg(from_git.join("runs/version_0/checkpoints/last")))?;
    scratch.train_with_two_crates()?;
    scratch.check_each_feature(&from_packages)
}

impl Scratch<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn package(&self, name: &str) -> PathBuf {
        self.path(&format!("{name}-{VERSION}"))
    }

    /// All builds share one target folder, apart from the workspace's, and skip the debug info.
    fn cargo(&self, folder: &Path, words: &[&str]) -> Result<()> {
        let launcher = self.shell.root.join(WITH_LLVM);
        let mut cargo = self.shell.command(&[&launcher.to_string_lossy(), "cargo"]);
        cargo.env("CARGO_TARGET_DIR", self.target()).env("CARGO_PROFILE_DEV_DEBUG", "false");
        shell::run(cargo.args(words).current_dir(folder))
    }

    fn target(&self) -> PathBuf {
        self.metadata.target_directory.join("outside").into()
    }

    /// cargo builds each package as it makes it. The projects then find them in place of a registry's.
    fn unpack_packages(&self) -> Result<()> {
        let names: Vec<_> =
            metadata::published(&self.metadata).map(|package| package.name.as_str()).collect();
        let selection = names.iter().flat_map(|name| ["--package", name]);
        self.cargo(&self.shell.root, &Vec::from_iter(["package", "--locked"].into_iter().chain(selection)))?;
        let mut patches = "[patch.crates-io]\n".to_owned();
        for name in names {
            let archive = self.target().join(format!("package/{name}-{VERSION}.crate"));
            // With the archive's fixed times, cargo would take an earlier build for this one.
            shell::run(self.shell.command(&["tar", "-xmzf"]).arg(archive).current_dir(self.folder.path()))?;
            for file in IN_EVERY_PACKAGE {
                ensure!(self.package(name).join(file).is_file(), "the package {name} has no {file}");
            }
            patches += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
        }
        write(&self.path(".cargo/config.toml"), &patches)
    }

    fn install(&self) -> Result<PathBuf> {
        let (source, root) = (self.package("fulmen"), self.path("installed"));
        self.cargo(&source, &["install", "--debug", "--path=.", "--root", &root.to_string_lossy()])?;
        Ok(root.join("bin/fulmen"))
    }

    /// Runs a project that `fulmen new` wrote.
    fn train(&self, project: &Path) -> Result<()> {
        self.cargo(project, &["run"])?;
        let summary =
            fs::read(project.join("runs/version_0/summary.json")).context("the run left no summary")?;
        let loss = serde_json::from_slice::<serde_json::Value>(&summary)?["metrics"]["val_loss"].as_f64();
        ensure!(loss.is_some_and(|loss| loss < 0.01), "{} ended with val_loss {loss:?}", project.display());
        Ok(())
    }

    fn train_with_two_crates(&self) -> Result<()> {
        let project = self.path("minimal");
        let manifest = format!(
            "[package]\nname = \"minimal\"\nedition = \"2024\"\n\n[dependencies]\nanyhow = \"1\"\n\
             burn = {{ version = \"0.22.1\", default-features = false }}\n\
             fulmen-core = \"{VERSION}\"\nfulmen-cpu = \"{VERSION}\"\n"
        );
        write(&project.join("Cargo.toml"), &manifest)?;
        let example = self.package("fulmen-cpu").join("examples/minimal.rs");
        write(&project.join("src/main.rs"), &fs::read_to_string(example)?)?;
        self.cargo(&project, &["run"])
    }

    fn check_each_feature(&self, project: &Path) -> Result<()> {
        let fulmen = metadata::published(&self.metadata).find(|package| package.name == "fulmen");
        let features = fulmen.context("there is no package `fulmen`")?.features.keys();
        // `cargo add` looks in the registry, and overlooks the patches.
        let (path, usual) = (project.join("Cargo.toml"), format!("fulmen = \"{VERSION}\""));
        let manifest = fs::read_to_string(&path)?;
        ensure!(manifest.contains(&usual), "{} has no line `{usual}`", path.display());
        let check = |features: &[&str]| {
            let line = format!(
                "fulmen = {{ version = \"{VERSION}\", default-features = false, features = {features:?} }}"
            );
            write(&path, &manifest.replace(&usual, &line))?;
            if features == ["cuda"] {
                // As the manual says to, in a project that was built without it.
                self.cargo(project, &["update", "llvm-sys"])?;
            }
            self.cargo(project, &["check"])
        };
        check(&[])?;
        features.filter(|&feature| feature != "default").try_for_each(|feature| check(&[feature]))
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}
