//! What describes a run to W&B: the environment variables, W&B's rules, and `wandb.json`.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use fulmen_core::Error;
use fulmen_core::internal::{WholeFile, refuse};
use serde::{Deserialize, Serialize};

use super::proto::Run;
use crate::environment::{is_first_folder, variable};
use crate::files::own_path;

const LONGEST_NAME: usize = 128;
const LONGEST_TAG: usize = 64;

/// An empty field is one that is not set.
pub(super) fn from_environment() -> Run {
    let text = |name| variable(name).unwrap_or_default();
    Run {
        id: text("WANDB_RUN_ID"),
        entity: text("WANDB_ENTITY"),
        project: text("WANDB_PROJECT"),
        group: text("WANDB_RUN_GROUP"),
        job_type: text("WANDB_JOB_TYPE"),
        name: text("WANDB_NAME"),
        notes: text("WANDB_NOTES"),
        tags: text("WANDB_TAGS")
            .split(',')
            .map(str::trim)
            .filter(|tag| !tag.is_empty())
            .map(Into::into)
            .collect(),
        ..Run::default()
    }
}

/// Refuses what W&B's own client refuses, since the server would see it only after the run.
pub(super) fn check(run: &Run) -> Result<(), Error> {
    for (what, name) in [("project", &run.project), ("entity", &run.entity)] {
        if name.len() > LONGEST_NAME || name.contains(['/', '\\', '#', '?', '%', ':']) {
            refuse!("{name:?} cannot name a W&B {what}; use up to {LONGEST_NAME} bytes, and none of /\\#?%:");
        }
    }
    if let Some(tag) = run.tags.iter().find(|tag| !(1..=LONGEST_TAG).contains(&tag.chars().count())) {
        refuse!("{tag:?} cannot be a W&B tag; use 1 to {LONGEST_TAG} characters");
    }
    if !run.id.is_empty() && !is_valid_id(&run.id) {
        refuse!("WANDB_RUN_ID is {:?}; use up to {LONGEST_NAME} letters, digits and any of -_.=+", run.id);
    }
    Ok(())
}

/// An id becomes a part of file names and of addresses.
fn is_valid_id(id: &str) -> bool {
    (1..=LONGEST_NAME).contains(&id.len())
        && id.chars().all(|it| it.is_alphanumeric() || "-_.=+".contains(it))
}

/// `wandb.json`. The server finds a run by all three, so a resume must change none.
#[derive(Serialize, Deserialize)]
struct Identity {
    run_id: String,
    project: String,
    entity: String,
}

impl Identity {
    fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(text).ok().filter(|saved| is_valid_id(&saved.run_id))
    }
}

/// The run that `dir` holds, or else a new one, which it then holds.
pub(super) fn resolve(settings: &Run, dir: &Path) -> Result<Run> {
    static FIRST_FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let mut run = settings.clone();
    if !is_first_folder(&FIRST_FOLDER, dir) {
        run.id.clear();
    }
    let path = own_path(&dir.join("wandb.json"), |start| Identity::parse(start).is_some());
    let Some(saved) = fs::read(&path).ok().and_then(|text| Identity::parse(&text)) else {
        let or = |given: String, default: &str| if given.is_empty() { default.to_owned() } else { given };
        let folder = dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
        run.name = or(run.name, &folder.file_name().unwrap_or_default().to_string_lossy());
        run.id = or(run.id, &format!("{:016x}", RandomState::new().hash_one(dir)));
        run.project = or(run.project, "uncategorized");
        let identity =
            Identity { run_id: run.id.clone(), project: run.project.clone(), entity: run.entity.clone() };
        WholeFile::replace(&path, (serde_json::to_string(&identity)? + "\n").as_bytes())?;
        return Ok(run);
    };
    for (what, given, saved) in [
        ("id", &mut run.id, saved.run_id),
        ("project", &mut run.project, saved.project),
        ("entity", &mut run.entity, saved.entity),
    ] {
        if !given.is_empty() && *given != saved {
            tracing::warn!(
                "the W&B {what} {given:?} is ignored, since {} continues a run with {saved:?}",
                path.display()
            );
        }
        *given = saved;
    }
    Ok(run)
}
