//! `mlflow.json`, which names a run folder's MLflow run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_core::internal::{WholeFile, leads_to, open_any};
use serde_json::{Value, json};

use crate::files::{cannot, own_path};

pub(super) struct RunIdFile {
    pub(super) dir: PathBuf,
    /// Kept open to identify the folder. The server may answer hours later, when `dir` is another run's.
    folder: File,
    pub(super) path: PathBuf,
    /// The id that the file held when the logger was opened.
    pub(super) run_id: Option<String>,
}

impl RunIdFile {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let folder = open_any(dir).map_err(cannot("read", dir))?;
        let usual = dir.join("mlflow.json");
        let is_own = |start: &[u8]| {
            let saved = serde_json::from_slice::<serde_json::Map<_, _>>(start);
            saved.is_ok_and(|saved| saved.keys().eq(["run_id"]))
        };
        let path = own_path(&usual, is_own);
        // If a user has added keys to `mlflow.json`, it is not overwritten, but its id is still used.
        let run_id = run_id(&path).or_else(|| run_id(&usual));
        Ok(Self { dir: dir.to_owned(), folder, path, run_id })
    }

    pub(super) fn write(&self, run_id: &str) -> Result<()> {
        if self.run_id.as_deref() == Some(run_id) && self.path.exists() {
            return Ok(());
        }
        ensure!(leads_to(&self.dir, &self.folder), "{} was moved or removed", self.dir.display());
        Ok(WholeFile::replace(&self.path, format!("{}\n", json!({ "run_id": run_id })).as_bytes())?)
    }
}

fn run_id(path: &Path) -> Option<String> {
    let saved: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    saved["run_id"].as_str().map(str::to_owned)
}
