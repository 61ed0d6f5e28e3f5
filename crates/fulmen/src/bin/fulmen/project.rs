//! `fulmen new`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fulmen::internal::refuse;

/// cargo would take a file called `Cargo.toml` for a package of its own, and leave its folder out.
const MANIFEST: &str = include_str!("template/manifest.toml");
const MAIN: &str = include_str!("template/main.rs");
/// Names that cargo reserves for its own folders, or that the project's dependencies have.
const TAKEN: &[&str] = &["build", "deps", "examples", "incremental", "burn", "clap", "fulmen", "serde"];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder to create, which also names the package
    folder: PathBuf,
    /// Depends on Fulmen in this git repository
    #[arg(long, value_name = "URL", conflicts_with = "path")]
    git: Option<String>,
    /// Depends on Fulmen in this checkout [default: where this command came from]
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
}

pub(crate) fn create(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let folder = &arguments.folder;
    let manifest = MANIFEST
        .replace("\"NAME\"", &format!("{:?}", package_name(folder)?))
        .replace("fulmen = \"VERSION\"", &format!("fulmen = {}", source(arguments)?));
    if folder.exists() && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        refuse!("{} exists and is not an empty folder; name a new one", folder.display());
    }
    fs::create_dir_all(folder.join("src")).with_context(|| format!("cannot create {}", folder.display()))?;
    for (name, text) in
        [("Cargo.toml", &*manifest), ("src/main.rs", MAIN), (".gitignore", "/runs\n/target\n")]
    {
        let path = folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(writeln!(out, "Created {}. Train there with `cargo run --release`.", folder.display())?)
}

fn package_name(folder: &Path) -> Result<&str> {
    let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
    if !is_plain {
        refuse!("{folder:?} cannot name a package; use a letter, and then letters, digits, `-` or `_`");
    }
    if TAKEN.contains(&name) {
        refuse!("`{name}` means something else in a project; choose another name");
    }
    Ok(name)
}

/// The dependency on `fulmen`, in TOML.
fn source(Arguments { git, path, .. }: &Arguments) -> Result<String> {
    let from = |key: &str, place: &str| format!("{{ {key} = {} }}", toml::Value::from(place));
    if let Some(url) = git {
        return Ok(from("git", url));
    }
    let own_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    // On Windows std's canonical paths begin with `\\?\`, which cargo does not fully support.
    match (dunce::canonicalize(path.as_ref().unwrap_or(&own_checkout).join("crates/fulmen")), path) {
        (Ok(found), _) => {
            Ok(from("path", found.to_str().context("the checkout's path is not UTF-8; move it")?))
        }
        (Err(_), Some(path)) => {
            refuse!("{} has no crates/fulmen; give a checkout's top folder", path.display())
        }
        (Err(_), None) => Ok(format!("\"{}\"", env!("CARGO_PKG_VERSION"))),
    }
}
