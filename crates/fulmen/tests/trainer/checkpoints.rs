//! Checkpoints on disk: what is refused, what is fallen back to, and what is never lost.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use fulmen::Error;
use fulmen::checkpoint::{Checkpoint, Load, export_for_pytorch};
use fulmen::prelude::*;
use tempfile::TempDir;

use crate::resume::continuing;
use crate::support::noisy::{self, Net, values};
use crate::support::process::{part, run_part_under};
use crate::support::*;

/// A run of the noisy task whose `last` is at step 3 and whose `previous` is at step 2.
fn saved_run() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    continuing(dir.path())
        .max_steps(3)
        .checkpoint_every_n_steps(1)
        .build()
        .unwrap()
        .fit(noisy::task(), noisy::data())
        .unwrap();
    dir
}

pub(crate) fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries
        .flat_map(
            |path| {
                if path.is_dir() { files(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() }
            },
        )
        .collect()
}

fn edit(path: PathBuf, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
}

fn replace(path: PathBuf, from: &str, to: &str) {
    edit(path, |bytes| String::from_utf8(bytes).unwrap().replacen(from, to, 1).into_bytes());
}

fn flip_last_bit(mut bytes: Vec<u8>) -> Vec<u8> {
    *bytes.last_mut().unwrap() ^= 1;
    bytes
}

#[test]
fn a_damaged_checkpoint_is_refused_and_auto_falls_back_with_a_warning() -> Result<()> {
    type Damage = fn(&Path);
    let damages: [(Damage, &[&str]); _] = [
        (
            |dir| edit(dir.join("model.safetensors"), |bytes| bytes[..40].to_vec()),
            &["model.safetensors", "truncated"],
        ),
        (|dir| edit(dir.join("state.safetensors"), flip_last_bit), &["state.safetensors", "checksum"]),
        (
            |dir| replace(dir.join("state.json"), "\"global_step\": 3", "\"global_step\": 4"),
            &["state.json", "checksum"],
        ),
        (|dir| fs::remove_file(dir.join("state.json")).unwrap(), &["state.json", "No such file"]),
        (
            |dir| edit(dir.join("manifest.json"), |bytes| bytes[..50].to_vec()),
            &["manifest.json", "not a whole manifest"],
        ),
        (|dir| edit(dir.join("manifest.json"), |_| vec![b' '; 2 << 20]), &["manifest.json", "at most"]),
        (
            |dir| replace(dir.join("manifest.json"), "\"version\": 1", "\"version\": 2"),
            &["manifest.json", "version 2"],
        ),
        (
            |dir| replace(dir.join("manifest.json"), "\"version\": 1", "\"version\": 4"),
            &["manifest.json", "version 4", "newer Fulmen"],
        ),
        (
            |dir| replace(dir.join("manifest.json"), "state.json", "../../config.toml"),
            &["../../config.toml", "not a file of"],
        ),
        (
            |dir| replace(dir.join("manifest.json"), "\"bytes\": ", "\"bytes\": 99999999999"),
            &["the manifest says 99999999999"],
        ),
    ];
    for (damage, parts) in damages {
        let dir = saved_run();
        let last = dir.path().join("checkpoints/last");
        damage(&last);
        let before = files(dir.path());
        assert_fails(
            silent().run_dir(dir.path()).resume(last).build()?.fit(noisy::task(), noisy::data()),
            parts,
        );
        assert!(files(dir.path()) == before, "a refusal changed the folder");

        let mut trainer = continuing(dir.path()).max_steps(3).build()?;
        let (fitted, said) = diagnostics(|| trainer.fit(noisy::task(), noisy::data()));
        assert_eq!(fitted?.task.seen().iter().map(|(step, _)| *step).collect::<Vec<_>>(), [2]);
        assert!(said.contains("WARN") && parts.iter().all(|part| said.contains(part)), "{said}");
        assert_eq!(Checkpoint::open(dir.path().join("checkpoints/last"))?.progress().global_step(), 3);
    }
    Ok(())
}

#[test]
fn auto_never_starts_afresh_once_there_was_a_checkpoint() -> Result<()> {
    let dir = saved_run();
    for name in ["last", "previous"] {
        edit(dir.path().join("checkpoints").join(name).join("model.safetensors"), flip_last_bit);
    }
    assert_fails(
        continuing(dir.path()).build()?.fit(noisy::task(), noisy::data()),
        &["last/model.safetensors", "checksum"],
    );
    fs::remove_dir_all(dir.path().join("checkpoints"))?;
    assert_fails(continuing(dir.path()).build()?.fit(noisy::task(), noisy::data()), &["they are gone"]);
    Ok(())
}

#[test]
fn a_checkpoint_of_another_run_is_refused_and_nothing_changes() -> Result<()> {
    let dir = saved_run();
    let before = files(dir.path());
    let resume = || continuing(dir.path());
    let wider = Script::new(|device| Net::new(7, 0.3, device), |_, _, _| Ok(Loss::skip()));
    assert_fails(
        resume().build()?.fit(wider, noisy::data()),
        &["model.safetensors", "`input.weight`", "[2, 6]", "[2, 7]"],
    );
    assert_fails(resume().build()?.fit(steady(), noisy::data()), &["another model", "`a`"]);
    assert_fails(resume().build()?.fit(noisy::task(), numbers(22)), &["22 drawn", "in their own order"]);
    assert_fails(resume().seed(5).build()?.fit(noisy::task(), noisy::data()), &["seed 0", "now 5"]);
    assert_fails(resume().build()?.fit(noisy::task(), numbers(23)), &["22 items", "23 items"]);
    assert_fails(
        resume().build()?.fit(noisy::task().optimized(|| Optimization::sgd(0.1)), noisy::data()),
        &["Adam", "Sgd"],
    );
    assert!(files(dir.path()) == before);
    Ok(())
}

#[test]
fn a_fresh_run_takes_a_new_folder_and_two_live_runs_cannot_share_one() -> Result<()> {
    let root = tempfile::tempdir()?;
    let builder = || silent().default_root_dir(root.path()).max_steps(1);
    let mut trainer = builder().build()?;
    let dirs = [
        trainer.fit(steady(), numbers(1))?.run_dir.unwrap(),
        trainer.fit(steady(), numbers(1))?.run_dir.unwrap(),
    ];
    assert_eq!(dirs, ["version_0", "version_1"].map(|name| root.path().join(name)));
    assert_refused(
        builder().run_dir(&dirs[0]).build()?.fit(steady(), numbers(1)),
        &["version_0", "earlier run"],
    );

    let mut trainer = builder().resume("auto").build()?;
    let live = trainer.start(steady(), numbers(1))?;
    assert_refused(continuing(&dirs[1]).build()?.fit(steady(), numbers(1)), &["version_1", "live run"]);
    assert_eq!(live.finish()?.run_dir.as_ref(), Some(&dirs[1]));
    Ok(())
}

#[test]
fn a_kill_in_the_middle_of_a_save_leaves_a_run_that_resumes() -> Result<()> {
    // Each state that the folder passes through: written but unnamed, and between the two renames.
    let leftovers: [fn(&Path); _] = [
        |dir| {
            fs::rename(dir.join("last"), dir.join(".staging")).unwrap();
            fs::rename(dir.join("previous"), dir.join("last")).unwrap();
            fs::remove_file(dir.join(".staging/manifest.json")).unwrap();
        },
        |dir| fs::rename(dir.join("last"), dir.join(".linking")).unwrap(),
    ];
    let expected = noisy::last_weights(saved_run().path());
    for leave in leftovers {
        let dir = saved_run();
        leave(&dir.path().join("checkpoints"));
        let fitted = continuing(dir.path()).max_steps(3).build()?.fit(noisy::task(), noisy::data())?;
        assert_eq!(fitted.task.seen().len(), 1);
        assert!(noisy::last_weights(dir.path()) == expected);
    }
    Ok(())
}

#[test]
fn a_kill_between_two_names_of_one_save_is_made_good() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = || {
        let save = each_step(|ctx, _| {
            Ok(ctx.save_checkpoint("extra").and_then(|()| ctx.save_checkpoint("last"))?)
        });
        continuing(dir.path()).max_steps(2).callback(save).build()?.fit(steady(), numbers(9))
    };
    run()?;
    let checkpoints = dir.path().join("checkpoints");
    fs::remove_dir_all(checkpoints.join("last"))?;
    fs::rename(checkpoints.join("previous"), checkpoints.join("last"))?;
    assert_eq!(run()?.task.seen(), []);
    assert_eq!(Checkpoint::open(checkpoints.join("last"))?.progress().global_step(), 2);
    Ok(())
}

#[test]
#[ignore = "needs `unshare` and the right to mount a tmpfs"]
fn a_full_disk_fails_the_run_and_keeps_the_previous_checkpoint_with_unshare() -> Result<()> {
    let Some((_, dir)) = part() else {
        run_part_under(&["unshare", "--map-root-user", "--mount"], "fill", tempfile::tempdir()?.path())
            .assert_success();
        return Ok(());
    };
    assert!(
        Command::new("mount").args(["-t", "tmpfs", "-o", "size=1m", "tmpfs"]).arg(&dir).status()?.success()
    );
    let builder = || continuing(&dir).enable_logging(false).checkpoint_every_n_steps(1);
    builder().max_steps(2).build()?.fit(noisy::task(), noisy::data())?;
    // The file only grows: writing it anew would free room for the save in the background.
    let mut ballast = fs::File::create(dir.join("ballast"))?;
    let fill = each_step(move |_, _| Ok(ballast.write_all(&vec![0; 2 << 20]).is_err()));
    let result = builder().max_steps(9).callback(fill).build()?.fit(noisy::task(), noisy::data());
    assert_fails(result, &[dir.join("checkpoints").to_str().unwrap(), "No space left on device"]);
    assert_eq!(Checkpoint::open(dir.join("checkpoints/last"))?.progress().global_step(), 2);
    Ok(())
}

#[test]
fn a_save_that_fails_in_the_background_fails_the_run() -> Result<()> {
    let dir = saved_run();
    // A file where the writer needs a folder.
    fs::write(dir.path().join("checkpoints/.staging"), "")?;
    let error = assert_fails(
        continuing(dir.path()).max_steps(5).build()?.fit(noisy::task(), noisy::data()),
        &[".staging"],
    );
    assert!(matches!(error, Error::Io { .. }));
    assert_eq!(Checkpoint::open(dir.path().join("checkpoints/last"))?.progress().global_step(), 3);
    Ok(())
}

#[test]
fn evaluation_takes_best_last_or_a_path() -> Result<()> {
    let root = tempfile::tempdir()?;
    // The loss is least at a = -2, and training goes on to -4.
    let task = steady().validated(|pair, _, step| {
        step.log("val_loss", (pair.a.val() + 2.0).abs());
        Ok(())
    });
    let builder = || silent().default_root_dir(root.path()).max_epochs(4);
    assert_refused(builder().build()?.test(task.clone(), "best", numbers(1)), &["`best`", "run_dir"]);
    let mut trainer = builder().build()?;
    let fitted = trainer.fit(task.clone(), (numbers(1), numbers(1)))?;
    assert_eq!(trainer.validate(task.clone(), "best", numbers(1))?["val_loss"], 0.0);
    assert_eq!(builder().build()?.test(task.clone(), "last", numbers(1))?["test_loss"], 2.0);
    assert_eq!(quiet().build()?.test(task, fitted.best_checkpoint.unwrap(), numbers(1))?["test_loss"], 0.0);

    let csv = fs::read_to_string(fitted.run_dir.unwrap().join("metrics.csv"))?.replace(".0", "");
    assert_eq!(
        csv.lines().collect::<Vec<_>>(),
        ["step,epoch,val_loss,test_loss", "1,0,1,", "2,1,0,", "3,2,1,", "4,3,2,2"]
    );
    Ok(())
}

#[derive(Module, Debug)]
struct Wrapped {
    backbone: Net,
    head: burn::nn::Linear,
}

#[test]
fn weights_load_strictly_or_in_part_from_a_checkpoint_or_an_export() -> Result<()> {
    let (dir, device) = (saved_run(), Device::flex());
    let (last, export) = (dir.path().join("checkpoints/last"), dir.path().join("export.safetensors"));
    let net = || Net::new(6, 0.0, &device);
    // Drawing lazy weights here would disturb the generator of the tests that run beside this one.
    let blank = || quiet().max_steps(0).build().unwrap().fit(noisy::task(), numbers(1)).unwrap().model;
    let trained = Checkpoint::open(&last)?.load_into(net())?;
    assert_ne!(values(&trained), values(&blank()));
    export_for_pytorch(&trained, &export)?;
    let without_a_model = export.with_extension("direct");
    Checkpoint::open(&last)?.export_for_pytorch(&without_a_model)?;
    assert_eq!(fs::read(without_a_model)?, fs::read(&export)?);
    assert_eq!(values(&Load::from_path(&export).pytorch().into_model(net())?.model), values(&trained));
    assert_fails(Load::from_path(&export).into_model(net()), &["`input.weight`", "[6, 2]", "[2, 6]"]);

    let wrapped = || Wrapped {
        backbone: blank(),
        head: burn::nn::LinearConfig::new(1, 1).with_bias(false).init(&device),
    };
    assert_fails(
        Load::from_path(&last).rename("", "backbone").into_model(wrapped()),
        &["lacks `head.weight`"],
    );
    assert_fails(Load::from_path(&last).partial().into_model(wrapped()), &["another model"]);
    let loaded =
        Load::from_path(&last).skip("output.bias").rename("", "backbone").partial().into_model(wrapped())?;
    assert_eq!(
        (loaded.missing, loaded.unused),
        (vec!["backbone.output.bias".to_owned(), "head.weight".to_owned()], vec![])
    );
    assert_eq!(values(&loaded.model.backbone)[..42], values(&trained)[..42]);

    edit(export.clone(), |bytes| bytes[..bytes.len() - 1].to_vec());
    assert_fails(
        Load::from_path(&export).pytorch().into_model(net()),
        &["export.safetensors", "not a whole safetensors file"],
    );
    Ok(())
}

#[test]
fn a_checkpoint_of_format_version_1_resumes() -> Result<()> {
    let fixture = fixture("checkpoint-v1");
    assert_eq!(Checkpoint::open(&fixture)?.progress().global_step(), 6);
    let run =
        |builder: fulmen::TrainerBuilder| builder.max_steps(12).build()?.fit(noisy::task(), noisy::data());
    let root = tempfile::tempdir()?;
    let (resumed, unbroken) = (run(silent().default_root_dir(root.path()).resume(fixture))?, run(quiet())?);
    assert_eq!(resumed.task.seen(), unbroken.task.seen()[6..]);
    assert_eq!(resumed.progress.counter("tokens"), unbroken.progress.counter("tokens"));
    // Only close, because the fixture may come from a processor that rounds differently.
    noisy::assert_close(&values(&resumed.model), &values(&unbroken.model));
    assert_near(resumed.metrics["epoch_loss"], unbroken.metrics["epoch_loss"]);
    Ok(())
}

#[test]
fn a_run_that_dies_straight_after_resuming_from_a_path_continues_from_there() -> Result<()> {
    let (old, new) = (saved_run(), tempfile::tempdir()?);
    let step_2 = old.path().join("checkpoints/previous");
    for dir in [new.path(), old.path()] {
        let dying = each_step::<()>(|_, _| anyhow::bail!("pre-empted"));
        assert!(
            silent()
                .run_dir(dir)
                .resume(step_2.clone())
                .callback(dying)
                .build()?
                .fit(noisy::task(), noisy::data())
                .is_err()
        );
        let rerun = continuing(dir).max_steps(4).build()?.fit(noisy::task(), noisy::data())?;
        assert_eq!(rerun.task.seen()[0].0, 2);
    }
    assert_eq!(fs::read_to_string(old.path().join("metrics.csv"))?.lines().count(), 5);
    Ok(())
}

#[test]
fn a_folder_takes_a_fit_after_a_first_validation_and_auto_never_erases_a_finished_run() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let untrained = quiet().max_steps(0).build()?.fit(noisy::task(), noisy::data())?.model;
    let builder = || silent().run_dir(dir.path()).enable_checkpointing(false).max_steps(2);
    let mut trainer = builder().build()?;
    trainer.validate(noisy::task(), &untrained, noisy::data())?;
    trainer.fit(noisy::task(), noisy::data())?;
    assert_refused(
        builder().resume("auto").build()?.fit(noisy::task(), noisy::data()),
        &["no checkpoint to resume"],
    );
    Ok(())
}

#[test]
fn last_never_means_another_runs_after_a_fit_that_wrote_nothing() -> Result<()> {
    let root = tempfile::tempdir()?;
    silent().default_root_dir(root.path()).max_steps(1).build()?.fit(steady(), numbers(1))?;
    let mut trainer = quiet().default_root_dir(root.path()).max_steps(1).build()?;
    trainer.fit(steady(), numbers(1))?;
    assert_refused(trainer.test(steady(), "last", numbers(1)), &["no run folder"]);
    Ok(())
}

#[test]
fn a_hook_can_save_when_the_fit_ends() -> Result<()> {
    struct Farewell;

    impl Callback for Farewell {
        fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
            Ok(ctx.save_weights("final")?)
        }
    }

    let dir = tempfile::tempdir()?;
    continuing(dir.path()).max_steps(2).callback(Farewell).build()?.fit(steady(), numbers(1))?;
    assert!(!Checkpoint::open(dir.path().join("checkpoints/final"))?.is_resumable());
    Ok(())
}
