use std::fs;
use std::path::Path;
use std::time::Duration;

use fulmen_callbacks::Profiler;
use fulmen_core::{Activity, Stage, Trainer};
use serde_json::Value;
use tempfile::tempdir;

use crate::harness::*;

fn events(path: &Path) -> Vec<Value> {
    serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap()["traceEvents"]
        .as_array()
        .unwrap()
        .clone()
}

fn count(trainer: &Trainer, stage: Stage, activity: &str) -> u64 {
    let table = trainer.callback::<Profiler>().unwrap().table(stage).unwrap();
    let row = table.lines().find(|row| row.starts_with(activity)).unwrap();
    row.split_whitespace().nth(3).unwrap().parse().unwrap()
}

#[test]
fn the_table_and_the_trace_agree_and_a_test_gets_its_own() {
    let dir = tempdir().unwrap();
    let mut trainer = builder(dir.path(), 3).callback(Profiler::new()).build().unwrap();
    trainer.fit(climb(&[]), data()).unwrap();
    trainer.test(climb(&[]), "last", items(5)).unwrap();

    let events_of_fit = events(&dir.path().join("trace-fit.json"));
    let durations = |name: &str| -> Vec<_> {
        events_of_fit
            .iter()
            .filter(|event| event["name"] == name)
            .map(|event| event["dur"].as_f64().unwrap())
            .collect()
    };
    for name in ["data", "forward", "backward", "reduction", "optimizer", "hooks"] {
        assert_eq!(durations(name).len() as u64, count(&trainer, Stage::Fit, name), "{name}");
    }
    let traced =
        Duration::from_nanos(durations("forward").iter().map(|micros| (micros * 1e3).round() as u64).sum());
    assert_eq!(trainer.callback::<Profiler>().unwrap().total(Stage::Fit, Activity::Forward), traced);
    assert_eq!((count(&trainer, Stage::Fit, "forward"), count(&trainer, Stage::Test, "evaluation")), (6, 5));
    assert!(!events(&dir.path().join("trace-test.json")).is_empty());
}

#[test]
fn the_trace_is_bounded_and_outlives_a_failure() {
    let dir = tempdir().unwrap();
    let mut trainer =
        bare(9).callback(Profiler::new().max_trace_events(10).trace_dir(dir.path())).build().unwrap();
    assert!(trainer.fit(Climb { before_step: fail_after_three, ..climb(&[]) }, data()).is_err());
    assert_eq!(events(&dir.path().join("trace-fit.json")).len(), 10);
    assert_eq!(count(&trainer, Stage::Fit, "optimizer"), 3);
}

#[test]
fn the_table_counts_every_step_across_a_resume() {
    let updates = cut_at_every_step(
        || climb(&[]),
        &data(),
        |dir| builder(dir, 2).callback(Profiler::new()),
        |trainer, _| count(trainer, Stage::Fit, "optimizer"),
    );
    assert_eq!(updates, 4);
}
