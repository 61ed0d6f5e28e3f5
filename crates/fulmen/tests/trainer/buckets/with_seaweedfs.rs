//! Each test has a server of its own.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use burn::nn::{Linear, LinearConfig};
use burn::store::bridge;
use fulmen::TrainerBuilder;
use fulmen::callbacks::{ModelCheckpoint, WeightAveraging};
use fulmen::checkpoint::{Checkpoint, Export, Load};
use fulmen::loggers::TensorBoardLogger;
use fulmen::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::server::{KEY_ID, SECRET, Server, run_in_namespace};
use crate::support::noisy::{self, values};
use crate::support::process::{Part, part, signal};
use crate::support::*;

const RUN: &str = "s3://runs/team/run";
const INDEX: &str = "team/run/checkpoints/index.json";

/// `test` gets the server. The parts that it starts are jobs, named `STRATEGY STEPS RUN_DIR`.
fn with_server(test: impl FnOnce(&mut Server, &Path) -> Result<()>) -> Result<()> {
    match part() {
        None => run_in_namespace(),
        Some((name, folder)) if name == "test" => test(&mut Server::start(&folder), &folder),
        Some((name, folder)) => job(&name, &folder),
    }
}

fn job(name: &str, folder: &Path) -> Result<()> {
    let [strategy, steps, run] = name.split(' ').collect::<Vec<_>>()[..] else { unreachable!() };
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let note = folder.join("stepping");
    let builder = silent().run_dir(run).resume("auto").strategy(strategy).devices(if strategy == "single" {
        1
    } else {
        2
    });
    let builder = builder.max_steps(steps.parse::<u64>()?).log_every_n_steps(1).checkpoint_every_n_steps(2);
    let builder =
        builder.callback(ModelCheckpoint::min("val_loss").save_top_k(2)).callback(WeightAveraging::ema(0.8));
    let builder =
        builder.logger(TensorBoardLogger::new()).callback(each_step(move |_, _| Ok(fs::write(&note, "")?)));
    builder.build()?.fit(noisy::task(), noisy::data())?;
    Ok(())
}

/// A job on a machine with an empty disk, which is the folder that comes with it.
fn start(name: &str, variables: &[&str]) -> (Part, tempfile::TempDir) {
    let disk = tempfile::tempdir().unwrap();
    let own =
        ["TMPDIR", "HOME", "XDG_CACHE_HOME"].map(|variable| format!("{variable}={}", disk.path().display()));
    let words =
        ["env", "--chdir", disk.path().to_str().unwrap()].into_iter().chain(own.iter().map(String::as_str));
    let wrapper = Vec::from_iter(words.chain(variables.iter().copied()));
    (Part::start(&wrapper, name, disk.path(), Duration::from_secs(300)), disk)
}

fn start_and_await_a_step(name: &str, variables: &[&str]) -> (Part, tempfile::TempDir) {
    let (job, disk) = start(name, variables);
    job.wait_until(|| disk.path().join("stepping").exists());
    (job, disk)
}

fn saved_step(checkpoint: &str) -> Result<u64> {
    Ok(Checkpoint::open(format!("{RUN}/checkpoints/{checkpoint}"))?.progress().global_step())
}

fn bits(checkpoint: &Path) -> Vec<Vec<u8>> {
    let tensors = Checkpoint::open(checkpoint).unwrap().into_weights().unwrap();
    tensors.into_iter().map(|tensor| bridge::into_data(tensor).unwrap().as_bytes().to_vec()).collect()
}

/// Finishes the run, and compares all of it with one that never left the disk.
fn assert_ends_as_unbroken(server: &Server, folder: &Path, strategy: &str, steps: u64) {
    let local = folder.join("unbroken");
    for run in [RUN, local.to_str().unwrap()] {
        let (job, _disk) = start(&format!("{strategy} {steps} {run}"), &[]);
        job.finish().assert_success();
    }
    let index = server.json(INDEX);
    let names = index["checkpoints"].as_object().unwrap();
    assert_eq!(names.len(), local.join("checkpoints").read_dir().unwrap().count());
    for name in names.keys().filter(|name| *name != "previous") {
        let [ours, theirs] = [Path::new(RUN), &local].map(|run| bits(&run.join("checkpoints").join(name)));
        assert!(ours == theirs, "the weights in `{name}` differ from the unbroken run's");
    }
    assert!(server.get("team/run/metrics.csv") == fs::read(local.join("metrics.csv")).ok());
    assert!(server.json("team/run/summary.json")["status"] == "completed" && index["owner"].is_null());
    for key in server.keys("team/run/checkpoints/.saves/").iter().filter(|key| !key.ends_with('/')) {
        let is_in = |folder: &serde_json::Value| key.contains(&format!("/{}/", folder.as_str().unwrap()));
        assert!(names.values().any(is_in), "{key} belongs to no checkpoint");
    }
}

fn survives_kills(strategy: &'static str, kills: usize) -> Result<()> {
    with_server(|server, folder| {
        let (rng, mut reached) = (&mut ChaCha8Rng::seed_from_u64(0), 0);
        for _ in 0..kills {
            let name = format!("{strategy} 100000 {RUN}");
            // Some die while they take the run over, or resume.
            let is_early = rng.random_bool(0.2);
            let (job, _disk) = if is_early { start(&name, &[]) } else { start_and_await_a_step(&name, &[]) };
            if !is_early && rng.random() {
                let last = || server.json(INDEX)["checkpoints"]["last"].clone();
                let before = last();
                job.wait_until(|| last() != before);
            }
            thread::sleep(Duration::from_millis(if is_early {
                rng.random_range(450..750)
            } else {
                rng.random_range(0..300)
            }));
            assert!(job.is_running(), "{}", job.finish().stderr);
            signal(-job.leader().as_raw_pid(), libc::SIGKILL);
            job.finish();
            let step =
                if server.json(INDEX)["checkpoints"]["last"].is_null() { 0 } else { saved_step("last")? };
            assert!(step >= reached, "`last` was at {reached}, and is now at {step}");
            reached = step;
        }
        assert!(reached > 0, "no attempt saved anything");
        assert_ends_as_unbroken(server, folder, strategy, reached + 5);
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn a_run_that_is_killed_50_times_resumes_bit_for_bit_from_an_empty_disk() -> Result<()> {
    survives_kills("single", 50)
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn so_does_a_sharded_one() -> Result<()> {
    survives_kills("sharded", 8)
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn so_does_a_fully_sharded_one() -> Result<()> {
    survives_kills("fsdp", 8)
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn a_run_outlasts_a_restart_of_the_server_and_a_longer_outage_fails_it_cleanly() -> Result<()> {
    with_server(|server, folder| {
        let name = format!("single 100000 {RUN}");
        let (job, _disk) = start_and_await_a_step(&name, &[]);
        job.wait_until(|| saved_step("last").is_ok());
        server.kill();
        server.restart();
        let before = saved_step("last")?;
        job.wait_until(|| saved_step("last").is_ok_and(|step| step > before + 4));
        signal(job.leader().as_raw_pid(), libc::SIGTERM);
        let outcome = job.finish();
        outcome.assert_success();
        assert!(outcome.stderr.contains("which is retried"), "{}", outcome.stderr);

        let (before, (job, _disk)) =
            (saved_step("last")?, start_and_await_a_step(&name, &["FULMEN_STORE_TIMEOUT=2"]));
        server.kill();
        let outcome = job.finish();
        let has_cause =
            ["the store has failed for 2s", "refused"].iter().all(|words| outcome.stderr.contains(words));
        assert!(!outcome.status.success() && has_cause, "{}", outcome.stderr);
        server.restart();
        assert!(saved_step("last")? >= before);
        assert_ends_as_unbroken(server, folder, "single", saved_step("last")? + 5);
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn two_jobs_cannot_share_a_run_even_if_the_first_was_only_frozen() -> Result<()> {
    with_server(|server, folder| {
        let (first, _disk) =
            start_and_await_a_step(&format!("single 100000 {RUN}"), &["FULMEN_STORE_LEASE=3"]);
        first.wait_until(|| saved_step("last").is_ok());
        assert_refused(
            silent().run_dir(RUN).resume("auto").build()?.fit(noisy::task(), noisy::data()),
            &["live run"],
        );

        signal(first.leader().as_raw_pid(), libc::SIGSTOP);
        thread::sleep(Duration::from_millis(500));
        assert_ends_as_unbroken(server, folder, "single", saved_step("last")? + 9);
        let state = || [INDEX, "team/run/metrics.csv", "team/run/summary.json"].map(|key| server.get(key));
        let before = state();
        signal(first.leader().as_raw_pid(), libc::SIGCONT);
        let outcome = first.finish();
        assert!(outcome.stderr.contains("another job has taken the run over"), "{}", outcome.stderr);
        assert!(state() == before && saved_step("last").is_ok() && saved_step("previous").is_ok());
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn wrong_credentials_fail_at_once_and_none_is_printed_or_stored() -> Result<()> {
    with_server(|server, _| {
        for variable in ["AWS_SECRET_ACCESS_KEY=hunter2", "AWS_ACCESS_KEY_ID=hunter2"] {
            let (job, _disk) = start(&format!("single 2 {RUN}"), &[variable]);
            let said = job.finish().stderr;
            assert!(said.contains("check the credentials") && !said.contains("retried"), "{said}");
            assert!(![KEY_ID, SECRET, "hunter2"].iter().any(|secret| said.contains(secret)), "{said}");
        }
        let (job, _disk) = start(&format!("single 2 {RUN}"), &[]);
        job.finish().assert_success();
        for key in server.keys("team/").iter().filter(|key| !key.ends_with('/')) {
            let content = String::from_utf8_lossy(&server.get(key).unwrap()).into_owned();
            assert!(!content.contains(KEY_ID) && !content.contains(SECRET), "{key}");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn runs_move_between_a_disk_and_a_bucket() -> Result<()> {
    with_server(|server, folder| {
        super::assert_announces_saves(Path::new("s3://runs/announced"))?;
        let fit = |builder: TrainerBuilder, epochs: u64| {
            builder.max_epochs(epochs).build()?.fit(scoring(&[3.0, 1.0, 2.0, 4.0, 5.0]), one_and_one())
        };
        let on_disk = fit(silent().run_dir(folder.join("first")), 2)?;
        let in_bucket = fit(silent().run_dir(RUN).resume(on_disk.last_checkpoint.unwrap()), 3)?;
        assert_eq!((in_bucket.run_dir, saved_step("best")?), (Some(RUN.into()), 2));
        assert_refused(fit(silent().run_dir(RUN), 4), &[RUN, "holds an earlier run"]);
        let back = fit(silent().run_dir(folder.join("back")).resume(in_bucket.last_checkpoint.unwrap()), 4)?;
        assert_eq!(Checkpoint::open(back.best_checkpoint.unwrap())?.progress().global_step(), 2);

        // As `aws s3 sync` would copy it.
        server.put("copied", &folder.join("back"));
        let copied = fit(silent().run_dir("s3://runs/copied/").resume("auto"), 5)?;
        assert_eq!((copied.task.seen().len(), copied.model.values()[0]), (1, -5.0));
        silent().run_dir("s3://runs/copied").build()?.validate(steady(), "best", numbers(1))?;
        let logs = String::from_utf8(server.get("copied/metrics.csv").unwrap())?;
        assert_eq!(
            Vec::from_iter(logs.lines().map(|row| row.split(',').next().unwrap())),
            ["step", "4", "5"]
        );
        let mut shouted = silent().resume(" S3://runs/copied//checkpoints/last").max_epochs(9).build()?;
        assert_eq!(shouted.plan(numbers(1))?.total_steps(), Some(9.into()));

        assert_fails(Checkpoint::open(RUN), &["it is a run folder"]);
        assert_fails(fit(silent().run_dir("s3://runs/unused").resume("last"), 1), &["no such checkpoint"]);
        assert_eq!(server.keys("unused/"), ["unused/checkpoints/index.json"]);
        assert_refused(fit(silent().run_dir("s3://runs"), 1), &["a whole bucket"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn large_weights_load_from_a_checkpoint_a_file_or_a_folder_of_shards() -> Result<()> {
    with_server(|server, folder| {
        // Several parts of an upload, and several blocks of a download.
        let model = |device: &Device| LinearConfig::new(2500, 2500).init(device);
        let task = Script::new(model, |net: &Linear, _, _| Ok(net.weight.val().sum().into()));
        let fitted = silent().run_dir(RUN).max_steps(1).build()?.fit(task, numbers(1))?;
        let last = fitted.last_checkpoint.unwrap();
        let export = || Export::from_checkpoint(Checkpoint::open(&last)?);
        export()?.to_file(folder.join("one.safetensors"))?;
        export()?.to_shards(folder.join("shards"), 1 << 20)?;
        server.put("weights/one.safetensors", &folder.join("one.safetensors"));
        server.put("weights/shards", &folder.join("shards"));

        let exported = ["one.safetensors", "shards", "shards/model.safetensors.index.json"];
        let exported = exported.map(|name| Load::from_path(format!("s3://runs/weights/{name}")).pytorch());
        for load in exported.into_iter().chain([Load::from_path(&last)]) {
            assert!(values(&load.into_model(model(&Device::flex()))?.model) == values(&fitted.model));
        }
        assert_fails(Load::from_path("s3://runs/weights/none").into_model(fitted.model), &["no such object"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs SeaweedFS and network namespaces"]
fn losing_the_local_copy_or_the_index_loses_nothing_more() -> Result<()> {
    with_server(|server, _| {
        let builder = |steps: u64| silent().run_dir(RUN).resume("auto").max_steps(steps).log_every_n_steps(1);
        builder(2).build()?.fit(noisy::task(), noisy::data())?;
        let cleaner = each_step(|ctx, _| Ok(fs::remove_dir_all(ctx.run_dir().unwrap())?));
        assert_fails(
            builder(4).callback(cleaner).build()?.fit(noisy::task(), noisy::data()),
            &["was removed"],
        );
        assert!(server.get("team/run/metrics.csv").is_some() && saved_step("last")? == 2);

        server.delete(INDEX);
        let before = server.keys("team/");
        assert_fails(builder(4).build()?.fit(noisy::task(), noisy::data()), &["has saves but no index.json"]);
        assert_eq!(server.keys("team/"), before);
        Ok(())
    })
}
