//! Which folder a run writes to, and which checkpoint it starts from.

use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};

use super::components::{Components, LatestFit};
use super::folder::RunFolder;
use crate::checkpoint::listing::{self, RecordHeader};
use crate::checkpoint::{BEST, Checkpoint, LAST, path_in_run, storage_around, storage_of};
use crate::engine::Origin;
use crate::error::{Error, Result, refuse};
use crate::fs::is_address;
use crate::options::{Options, Resume};

/// `best` and `last` mean those of the run folder.
fn as_name(path: &Path) -> Option<&str> {
    path.to_str().filter(|name| [BEST, LAST].contains(name))
}

/// The checkpoint that a `fit` would resume now. Nothing is claimed or checked.
pub(crate) fn resume_header(options: &Options) -> Result<Option<RecordHeader>> {
    let storage = || options.existing_run_dir().map(|dir| storage_of(&dir)).transpose();
    Ok(match &options.resume {
        None => None,
        Some(Resume::Auto) => storage()?.and_then(|storage| listing::newest_header(storage.as_ref())),
        Some(Resume::From(path)) => match as_name(path) {
            Some(name) => {
                storage()?.and_then(|storage| RecordHeader::read(storage.as_ref(), &storage.path(name)))
            }
            None => {
                storage_around(path).map(|(storage, path)| RecordHeader::read(storage.as_ref(), &path))?
            }
        },
    })
}

/// Claims the run folder and opens the checkpoint. A refusal leaves an earlier run as it was.
pub(super) fn locate(
    components: &Components,
    origin: &Origin,
) -> Result<(Option<RunFolder>, Option<Checkpoint>)> {
    let (options, latest_fit) = (&components.config.options, &components.latest_fit);
    let is_fit = matches!(origin, Origin::Training);
    let wanted = match (origin, &options.resume) {
        (Origin::Training, Some(Resume::From(path))) | (Origin::Checkpoint(path), _) => Some(path.as_path()),
        _ => None,
    };
    let is_auto = is_fit && options.resume == Some(Resume::Auto);
    let by_name = wanted.and_then(as_name);

    let dir = options.run_dir.clone().or_else(|| match latest_fit {
        Some(own) if !is_fit => own.clone(),
        _ => options.existing_run_dir().filter(|_| is_auto || by_name.is_some()),
    });
    let path = match (by_name, &dir) {
        (Some(name), Some(dir)) => Some(path_in_run(dir, name)),
        (Some(name), None) if latest_fit.is_some() && !is_fit => {
            refuse!(
                "this trainer's last fit had no run folder to take `{name}` from; pass the model, or a checkpoint's path"
            )
        }
        (Some(name), None) => {
            refuse!(
                "no run under {} has a `{name}` checkpoint; set run_dir, or give a path",
                options.default_root_dir.display()
            )
        }
        (None, _) => wanted.map(Path::to_owned),
    };

    // Claiming a folder finishes a save that a kill cut short, so one that exists is claimed first.
    let is_new = dir.as_ref().is_none_or(|dir| !dir.exists() && !is_address(dir));
    let mut folder = if is_new { None } else { claim(components, dir.clone(), is_fit)? };
    let mut checkpoint = path.map(Checkpoint::open).transpose()?;
    if is_new {
        folder = claim(components, dir, is_fit)?;
    }
    if let Some(folder) = folder.as_ref().filter(|_| is_fit) {
        if is_auto || by_name == Some(LAST) {
            require_steps_left(latest_fit, folder)?;
        }
        if is_auto {
            checkpoint = newest(folder)?;
        } else if folder.holds_a_run() && !checkpoint.as_ref().is_some_and(|own| folder.contains(&own.path)) {
            refuse!(
                "{} holds an earlier run; continue it with resume = auto, or choose another run_dir",
                folder.address.display()
            );
        }
    }
    checkpoint.iter_mut().for_each(|checkpoint| checkpoint.choose_weights(is_fit));
    Ok((folder, checkpoint))
}

fn claim(components: &Components, dir: Option<PathBuf>, is_fit: bool) -> Result<Option<RunFolder>> {
    let options = &components.config.options;
    let writes = !components.loggers.is_empty() || (is_fit && options.enable_checkpointing);
    let target = dir.as_ref().unwrap_or(&options.default_root_dir);
    if options.fast_dev_run > 0 || (dir.is_none() && !writes) {
        return Ok(None);
    }
    if !is_fit && RunFolder::is_read_only(target) {
        tracing::warn!("{} is read-only, so the results are not recorded there", target.display());
        return Ok(None);
    }
    let folder = match if dir.is_some() { RunFolder::claim(target) } else { RunFolder::claim_next(target) } {
        Err(Error::Io { cause, .. }) if !is_fit && is_address(target) && cause.kind() == PermissionDenied => {
            tracing::warn!(
                "{} may not be written to, so the results are not recorded there",
                target.display()
            );
            return Ok(None);
        }
        folder => folder?,
    };
    if is_fit && options.enable_checkpointing {
        folder.require_working_saves()?;
    }
    Ok(Some(folder))
}

fn require_steps_left(latest_fit: &LatestFit, folder: &RunFolder) -> Result<()> {
    let is_own = latest_fit.as_ref().and_then(Option::as_ref) == Some(&folder.address);
    if is_own && folder.holds_a_finished_run() && !folder.was_finished_by_the_caller() {
        refuse!(
            "this trainer has finished its fit in {}, and resuming would only return that again; \
             give each fit a trainer with a run_dir of its own",
            folder.address.display()
        );
    }
    Ok(())
}

fn newest(folder: &RunFolder) -> Result<Option<Checkpoint>> {
    let storage = folder.storage();
    let checkpoint = listing::newest(storage.as_ref());
    let checkpoint = storage.require_no_outage().and(checkpoint)?;
    if checkpoint.is_none() && storage.has_been_resumable() {
        let reason = "this run had checkpoints, and they are gone; restore them, or start afresh in another run folder";
        return Err(Error::checkpoint(&storage.dir(), reason));
    }
    if checkpoint.is_none() && folder.holds_a_finished_run() {
        refuse!(
            "{} holds a run that finished with no checkpoint to resume; choose another run_dir",
            folder.address.display()
        );
    }
    Ok(checkpoint)
}
