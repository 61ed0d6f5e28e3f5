//! Any kill leaves a run resumable, on any file system.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::path::Path;

use fulmen::callbacks::{ModelCheckpoint, WeightAveraging};
use fulmen::checkpoint::Checkpoint;
use fulmen::prelude::*;

use crate::resume::continuing;
use crate::support::file_system::{LIMITS, build_library, wrapper};
use crate::support::process::{Outcome, part, run_part_under};
use crate::support::*;

/// Its saves have up to three kinds of content, and remove earlier ones.
fn train(dir: &Path) -> Result<()> {
    let builder = continuing(dir).max_epochs(3).callback(WeightAveraging::ema(0.5));
    let builder = builder.callback(ModelCheckpoint::min("val_loss"));
    let newest = ModelCheckpoint::new().filename("{step}").save_weights_only(true);
    builder.callback(newest).build()?.fit(scoring(&[3.0, 1.0, 2.0]), one_and_one())?;
    Ok(())
}

fn train_under(words: Vec<String>, dir: &Path) -> Outcome {
    run_part_under(&words.iter().map(String::as_str).collect::<Vec<_>>(), "train", dir)
}

/// The logs, and the weights of each checkpoint but the spare one.
fn contents(run: &Path) -> BTreeMap<String, Vec<u8>> {
    let names =
        run.join("checkpoints").read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let weights = names.filter(|name| !name.starts_with('.') && name != "previous").map(|name| {
        Checkpoint::open(run.join("checkpoints").join(&name)).unwrap();
        format!("checkpoints/{name}/model.safetensors")
    });
    weights
        .chain(["metrics.csv".to_owned()])
        .map(|file| (file.clone(), std::fs::read(run.join(file)).unwrap()))
        .collect()
}

fn survives_a_kill_before_each_rename(limits: &str) -> Result<()> {
    if let Some((_, dir)) = part() {
        return train(&dir);
    }
    let root = tempfile::tempdir()?;
    let library = build_library(root.path());
    train(&root.path().join("unbroken"))?;
    let expected = contents(&root.path().join("unbroken"));
    for rename in 1.. {
        let run = root.path().join(rename.to_string());
        if train_under(wrapper(&library, limits, Some(rename)), &run).status.success() {
            assert!(rename > 20, "only {rename} renames were seen");
            break;
        }
        // The second attempt dies too, while it makes good what the first left.
        train_under(wrapper(&library, limits, Some(1 + rename % 4)), &run);
        train_under(wrapper(&library, limits, None), &run).assert_success();
        assert_eq!(contents(&run), expected, "after a kill before rename {rename}");
    }
    Ok(())
}

#[test]
fn a_run_survives_a_kill_before_each_rename() -> Result<()> {
    survives_a_kill_before_each_rename("")
}

#[test]
fn so_it_does_where_names_cannot_be_swapped() -> Result<()> {
    survives_a_kill_before_each_rename("noexch")
}

#[test]
fn so_it_does_with_every_limit_at_once() -> Result<()> {
    survives_a_kill_before_each_rename(&LIMITS.join(","))
}

#[test]
fn last_alone_is_never_lost_between_two_renames() -> Result<()> {
    if let Some((_, dir)) = part() {
        let fitted =
            continuing(&dir).max_steps(6).checkpoint_every_n_steps(2).build()?.fit(steady(), numbers(9))?;
        assert_eq!(fitted.model.values()[0], -6.0);
        return Ok(());
    }
    let root = tempfile::tempdir()?;
    let library = build_library(root.path());
    for rename in 1..=12 {
        let run = root.path().join(rename.to_string());
        assert!(!train_under(wrapper(&library, "noexch", Some(rename)), &run).status.success());
        train_under(wrapper(&library, "noexch", None), &run).assert_success();
    }
    Ok(())
}

#[test]
fn a_kill_while_a_run_moves_to_another_folder_does_not_lose_best() -> Result<()> {
    let task = || scoring(&[1.0, 3.0, 2.0]);
    if let Some((_, dir)) = part() {
        let last = dir.with_file_name("old").join("checkpoints/last");
        let builder = silent().run_dir(dir).max_epochs(3).resume(last);
        return Ok(builder.build()?.fit(task(), one_and_one()).map(drop)?);
    }
    let root = tempfile::tempdir()?;
    let library = build_library(root.path());
    continuing(&root.path().join("old")).max_epochs(2).build()?.fit(task(), one_and_one())?;
    for rename in 1..=8 {
        let run = root.path().join(rename.to_string());
        assert!(!train_under(wrapper(&library, "", Some(rename)), &run).status.success());
        let fitted = continuing(&run).max_epochs(3).build()?.fit(task(), one_and_one())?;
        assert_eq!(fitted.task.seen().len(), 1, "after a kill before rename {rename}");
        let best = Checkpoint::open(run.join("checkpoints/best"))?;
        assert_eq!(best.progress().global_step(), 1, "after a kill before rename {rename}");
    }
    Ok(())
}

#[test]
fn a_reader_waits_out_the_moment_in_which_a_name_is_absent() -> Result<()> {
    let run = |dir: &Path, steps| {
        continuing(dir)
            .max_steps(steps)
            .checkpoint_every_n_steps(1)
            .build()?
            .fit(steady(), numbers(999))
            .map(drop)
    };
    let Some((_, dir)) = part() else {
        let root = tempfile::tempdir()?;
        train_under(wrapper(&build_library(root.path()), "noexch", None), &root.path().join("run"))
            .assert_success();
        return Ok(());
    };
    run(&dir, 1)?;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| run(&dir, 200));
        while !writer.is_finished() {
            Checkpoint::open(dir.join("checkpoints/last"))?;
        }
        Ok(writer.join().unwrap()?)
    })
}

#[test]
fn a_mounted_bucket_is_refused_before_the_first_step() -> Result<()> {
    let Some((_, dir)) = part() else {
        let root = tempfile::tempdir()?;
        let run = root.path().join("run");
        train_under(wrapper(&build_library(root.path()), "nomove", None), &run).assert_success();
        assert!(!run.exists());
        return Ok(());
    };
    let task = steady();
    let outcome = continuing(&dir).max_steps(2).build()?.fit(task.clone(), numbers(4));
    assert_refused(outcome, &["cannot rename a folder", "s3://BUCKET/PATH"]);
    assert_eq!(task.seen(), []);
    Ok(())
}
