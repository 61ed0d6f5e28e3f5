//! Processes that join a job by hand.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use fulmen::TrainerBuilder;
use fulmen::callbacks::{LambdaCallback, ModelCheckpoint, StagedUnfreezing, WeightAveraging};
use fulmen::prelude::*;

use super::ledger::{self, assert_same_run};
use crate::support::noisy::values;
use crate::support::process::{Part, leave, part, pick_up};
use crate::support::*;

fn train(builder: TrainerBuilder) -> Result<Vec<f32>, fulmen::Error> {
    let builder = builder
        .callback(ModelCheckpoint::min("val_loss").save_top_k(2))
        .callback(WeightAveraging::ema(0.8))
        .callback(StagedUnfreezing::new([(1, "input")]));
    let task = ledger::task(Duration::ZERO, |_| ());
    Ok(values(&builder.build()?.fit(task, (numbers(43).shuffle(), numbers(29)))?.model))
}

/// Rank 0 stays in step 9 until the file `go` exists, and each process notes that it has planned its run.
fn node(role: &str, folder: &Path) -> Result<()> {
    let (go, paused) = (folder.join("go"), folder.join("paused"));
    let pace = each_step(move |ctx, _| {
        while ctx.is_global_zero() && ctx.progress().global_step() == 9 && !go.exists() {
            fs::write(&paused, "")?;
            thread::sleep(Duration::from_millis(5));
        }
        // Time to be noticed.
        thread::sleep(Duration::from_millis(if ctx.world_size() == 2 { 40 } else { 0 }));
        Ok(ctx.world_size())
    });
    let talkative = role == "talkative";
    let start = LambdaCallback::new()
        .on_fit_start(move |ctx| Ok(if talkative { ctx.broadcast(()) } else { ctx.barrier() }?));
    let builder = ledger::builder(&folder.join("broken"), 40).num_nodes(2).min_ranks(1).callback(pace);
    let builder = builder.callback(start).gradient_clip_val(if role == "different" { 2.0 } else { 1.0 });
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
    leave(folder, role, &train(builder)?);
    Ok(())
}

#[test]
fn a_joiner_takes_all_state_from_rank_0_and_one_that_does_not_fit_harms_nobody() -> Result<()> {
    if let Some((role, folder)) = part() {
        return node(&role, &folder);
    }
    let (folder, port) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let folder = folder.path();
    let start = |node: usize, role| {
        let variables = [format!("NODE_RANK={node}"), format!("MASTER_PORT={port}")];
        let interface =
            if role == "unreachable" { "GLOO_SOCKET_IFNAME=none0" } else { "GLOO_SOCKET_IFNAME=" };
        let wrapper = ["env", "MASTER_ADDR=127.0.0.1", &variables[0], &variables[1], interface];
        Part::start(&wrapper, role, folder, Duration::from_secs(120))
    };
    let members = [start(0, "first"), start(1, "second")];
    members[0].wait_until(|| folder.join("paused").exists());
    let joiners = [start(2, "joiner"), start(3, "different"), start(4, "talkative"), start(5, "unreachable")];
    let connections = || {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        rows.filter(|row| row[1].ends_with(&format!(":{port:04X}")) && row[3] == "01").count()
    };
    members[0].wait_until(|| connections() == 6);
    thread::sleep(Duration::from_millis(500));
    fs::write(folder.join("go"), "")?;

    let [joiner, different, talkative, unreachable] = joiners.map(Part::finish);
    members.map(Part::finish).iter().chain([&joiner]).for_each(|outcome| outcome.assert_success());
    assert!(different.stderr.contains("differ in the option `gradient_clip_val`"), "{}", different.stderr);
    assert!(talkative.stderr.contains("`ctx.is_joining()`"), "{}", talkative.stderr);
    assert!(unreachable.stderr.contains("set GLOO_SOCKET_IFNAME"), "{}", unreachable.stderr);
    assert_eq!(pick_up::<Vec<f32>>(folder, "joiner"), pick_up::<Vec<f32>>(folder, "first"));
    train(ledger::builder(&folder.join("unbroken"), 40).gradient_clip_val(1.0))?;
    assert_same_run(&folder.join("broken"), &folder.join("unbroken"));
    Ok(())
}
