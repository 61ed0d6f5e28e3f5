//! What the CSV and JSON Lines loggers both promise.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use fulmen_core::logger::{Logger, RunInfo, Status};
use fulmen_loggers::{CsvLogger, JsonLinesLogger};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{awkward_values, eventually, log, open, read, resume, train};

/// Each row as `{"step": .., "epoch": .., "metrics": {..}}`.
type Parse = fn(&Path) -> Vec<Value>;

fn parse_json_lines(dir: &Path) -> Vec<Value> {
    read(dir, "metrics.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn parse_csv(dir: &Path) -> Vec<Value> {
    let mut reader = csv::Reader::from_path(dir.join("metrics.csv")).unwrap();
    let header = reader.headers().unwrap().clone();
    let number = |cell: &str| serde_json::from_str::<Value>(cell).unwrap();
    let rows = reader.records().map(Result::unwrap).map(|record| {
        let cells = header.iter().zip(&record).skip(2).filter(|(_, cell)| !cell.is_empty());
        let metrics: Value = cells.map(|(name, cell)| (name, number(cell))).collect();
        json!({ "step": number(&record[0]), "epoch": number(&record[1]), "metrics": metrics })
    });
    rows.collect()
}

fn row(step: u64, metrics: Value) -> Value {
    json!({ "step": step, "epoch": step / 10, "metrics": metrics })
}

macro_rules! suite {
    ($($test:ident,)*) => {
        mod in_csv {
            $(#[test]
            fn $test() {
                super::$test::<super::CsvLogger>("metrics.csv", super::parse_csv);
            })*
        }
        mod in_json_lines {
            $(#[test]
            fn $test() {
                super::$test::<super::JsonLinesLogger>("metrics.jsonl", super::parse_json_lines);
            })*
        }
    };
}

suite! {
    a_resume_has_each_step_once_wherever_the_file_was_cut,
    any_value_may_be_cut_short,
    a_step_that_comes_again_merges_into_its_row,
    a_kill_while_the_last_row_is_replaced_loses_nothing,
    a_step_that_comes_again_keeps_an_edit_of_the_live_file,
    rows_appear_without_a_flush,
    killed_runs_end_with_each_step_once,
}

fn a_resume_has_each_step_once_wherever_the_file_was_cut<L: Logger + Default>(file: &str, parse: Parse) {
    let dir = tempdir().unwrap();
    let mut logger = resume(L::default(), dir.path(), 0);
    train(&mut logger, 1..=9, 0.25);
    logger.flush().unwrap();
    let checkpointed = read(dir.path(), file).len();
    train(&mut logger, 10..=11, 0.25);
    logger.close(Status::Failed).unwrap();
    let whole = read(dir.path(), file);

    let loss = |step: u64| step as f64 + if step <= 9 { 0.25 } else { 0.5 };
    let expected: Vec<_> = (1..=12).map(|step| row(step, json!({ "loss": loss(step) }))).collect();
    for cut in checkpointed..=whole.len() {
        fs::write(dir.path().join(file), &whole[..cut]).unwrap();
        logger = resume(logger, dir.path(), 9);
        train(&mut logger, 10..=12, 0.5);
        logger.close(Status::Completed).unwrap();
        assert_eq!(parse(dir.path()), expected, "cut at byte {cut}");
    }
}

fn any_value_may_be_cut_short<L: Logger + Default>(file: &str, parse: Parse) {
    let dir = tempdir().unwrap();
    let mut logger = open(L::default(), dir.path());
    train(&mut logger, 1..=1, 0.5);
    log(&mut logger, 2, &[("é\u{1}", -1.5e-9), ("b", f64::NAN), ("c", f64::NEG_INFINITY), ("d", 1e300)]);
    logger.close(Status::Failed).unwrap();
    let whole = read(dir.path(), file);
    for cut in whole.trim_end().rfind('\n').unwrap() + 1..whole.len() {
        // A power cut can leave zeros in place of the rest.
        for rest in [&[][..], &[0; 4]] {
            fs::write(dir.path().join(file), [&whole.as_bytes()[..cut], rest].concat()).unwrap();
            resume(L::default(), dir.path(), 1).close(Status::Completed).unwrap();
            assert_eq!(parse(dir.path()), [row(1, json!({ "loss": 1.5 }))], "cut at byte {cut}");
        }
    }
}

fn a_step_that_comes_again_merges_into_its_row<L: Logger + Default>(_: &str, parse: Parse) {
    let dir = tempdir().unwrap();
    let mut logger = open(L::default(), dir.path());
    log(&mut logger, 1, &[("a", 1.0), ("b", 1.0)]);
    log(&mut logger, 3, &[("a", 0.0)]);
    log(&mut logger, 3, &[("b", 3.0)]);
    logger.flush().unwrap();
    log(&mut logger, 3, &[("a", 3.0)]);
    logger.close(Status::Completed).unwrap();
    let mut logger = open(logger, dir.path());
    log(&mut logger, 2, &[("a", 2.0)]);
    log(&mut logger, 3, &[("test", 9.0)]);
    logger.close(Status::Completed).unwrap();

    let last = json!({ "a": 3.0, "b": 3.0, "test": 9.0 });
    let expected = [row(1, json!({ "a": 1.0, "b": 1.0 })), row(2, json!({ "a": 2.0 })), row(3, last)];
    assert_eq!(parse(dir.path()), expected);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

fn a_kill_while_the_last_row_is_replaced_loses_nothing<L: Logger + Default>(file: &str, parse: Parse) {
    let written = |steps| {
        let dir = tempdir().unwrap();
        let mut logger = open(L::default(), dir.path());
        for step in steps {
            log(&mut logger, step, &[("a", 0.125), ("b", 0.375)]);
        }
        logger.close(Status::Completed).unwrap();
        read(dir.path(), file)
    };
    let (before, whole, backup) = (written(9..=9), written(9..=10), written(10..=10));
    let expected = [9, 10].map(|step| row(step, json!({ "a": 0.125, "b": 0.375 })));
    let dir = tempdir().unwrap();
    for cut in before.len()..=whole.len() {
        fs::write(dir.path().join(file), &whole[..cut]).unwrap();
        fs::write(dir.path().join(format!(".{file}.last")), &backup).unwrap();
        resume(L::default(), dir.path(), 10).close(Status::Completed).unwrap();
        assert_eq!(parse(dir.path()), expected, "cut at byte {cut}");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}

fn a_step_that_comes_again_keeps_an_edit_of_the_live_file<L: Logger + Default>(file: &str, parse: Parse) {
    let dir = tempdir().unwrap();
    let mut logger = open(L::default(), dir.path());
    train(&mut logger, 1..=2, 0.5);
    logger.flush().unwrap();
    fs::write(dir.path().join(file), read(dir.path(), file).replace('\n', "\r\n\r\n")).unwrap();
    train(&mut logger, 2..=3, 0.25);
    logger.close(Status::Completed).unwrap();
    let expected = [(1, 1.5), (2, 2.25), (3, 3.25)].map(|(step, loss)| row(step, json!({ "loss": loss })));
    assert_eq!(parse(dir.path()), expected);
}

fn rows_appear_without_a_flush<L: Logger + Default>(file: &str, _: Parse) {
    let dir = tempdir().unwrap();
    let mut logger = open(L::default(), dir.path());
    train(&mut logger, 1..=3, 0.25);
    eventually("the third row", || read(dir.path(), file).contains("3.25").then_some(()));
}

/// The test runs itself as the process to kill. New names and repeated steps keep the file being replaced.
fn killed_runs_end_with_each_step_once<L: Logger + Default>(_: &str, parse: Parse) {
    const DIR: &str = "FULMEN_TEST_KILLED_RUN";
    let checkpoint =
        |dir: &Path| fs::read_to_string(dir.join("step")).map_or(0, |text| text.parse().unwrap());
    let name = |step: u64| format!("m{}", step / 40);
    if let Some(dir) = env::var_os(DIR) {
        let (dir, start) = (Path::new(&dir), checkpoint(Path::new(&dir)));
        let mut logger = resume(L::default(), dir, start);
        for step in start + 1..start + 5000 {
            log(&mut logger, step, &[(&name(step), step as f64)]);
            if step % 3 == 0 {
                logger.flush().unwrap();
            }
            log(&mut logger, step, &[("again", 0.5)]);
            if step % 7 == 0 {
                logger.flush().unwrap();
                fs::write(dir.join("next"), step.to_string()).unwrap();
                fs::rename(dir.join("next"), dir.join("step")).unwrap();
            }
        }
        return;
    }

    let dir = tempdir().unwrap();
    for round in 0..10 {
        let before = checkpoint(dir.path());
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact"]).env(DIR, dir.path());
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        eventually("a checkpoint", || (checkpoint(dir.path()) > before).then_some(()));
        thread::sleep(Duration::from_micros(round * 700));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    let last = checkpoint(dir.path());
    resume(L::default(), dir.path(), last).close(Status::Completed).unwrap();
    let expected = (1..=last).map(|step| row(step, json!({ name(step): step as f64, "again": 0.5 })));
    assert_eq!(parse(dir.path()), expected.collect::<Vec<_>>());
}

#[test]
fn json_lines_keep_any_name_and_value_across_a_resume() {
    let dir = tempdir().unwrap();
    let mut logger = open(JsonLinesLogger::new(), dir.path());
    log(&mut logger, 1, &awkward_values());
    log(&mut logger, 2, &[("a", f64::NAN), ("b", f64::INFINITY), ("c", f64::NEG_INFINITY), ("d", 0.1 + 0.2)]);
    logger.close(Status::Interrupted).unwrap();
    let saved = format!("\u{feff}{}", read(dir.path(), "metrics.jsonl").replace('\n', "\r\n\r\n"));
    fs::write(dir.path().join("metrics.jsonl"), saved.trim_end()).unwrap();
    resume(logger, dir.path(), 2).close(Status::Completed).unwrap();

    let odd = json!({ "a": "NaN", "b": "Infinity", "c": "-Infinity", "d": 0.1 + 0.2 });
    assert_eq!(parse_json_lines(dir.path()), [row(1, awkward_values().into_iter().collect()), row(2, odd)]);
}

#[test]
fn a_damaged_json_line_is_refused_and_kept() {
    let dir = tempdir().unwrap();
    let text = "{\"step\":1,\"epoch\":0,\"metrics\":{}}\noops\n";
    fs::write(dir.path().join("metrics.jsonl"), text).unwrap();
    let error = JsonLinesLogger::new().open(&RunInfo::new(dir.path())).unwrap_err();
    assert!(error.to_string().contains("metrics.jsonl, line 2"), "{error}");
    assert_eq!(read(dir.path(), "metrics.jsonl"), text);
}
