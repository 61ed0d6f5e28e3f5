//! A logger writes no more than a multiple of what it is given. Linux counts the bytes for each thread.

use std::fs;
use std::path::Path;

use fulmen_core::logger::{Logger, Status};
use fulmen_loggers::{CsvLogger, CurvesLogger, JsonLinesLogger, TensorBoardLogger, WandbLogger};
use tempfile::tempdir;

use crate::harness::{at, open, read, resume, train};

fn bytes_written(work: impl FnOnce()) -> u64 {
    let total = || -> u64 {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
    };
    let before = total();
    work();
    total() - before
}

fn metrics(step: u64) -> Vec<(String, f64)> {
    (1..=20).map(|class| (format!("val_{class}"), 1.0 / (step + class) as f64)).collect()
}

/// A job that is 8 times as long would write 64 times as much if each step copied those before it.
fn assert_linear(job: impl Fn(&Path, u64)) {
    let [short, long] = [25, 200].map(|steps| bytes_written(|| job(tempdir().unwrap().path(), steps)));
    assert!(long < 16 * short, "25 steps wrote {short} bytes, and 200 wrote {long}");
}

fn checkpoint_at_every_step<L: Logger + Default>(dir: &Path, steps: u64) {
    let mut logger = resume(L::default(), dir, 0);
    for step in 1..=steps {
        logger.log_scalars(at(step), &metrics(step)).unwrap();
        logger.flush().unwrap();
    }
    logger.close(Status::Completed).unwrap();
}

/// A stream's epoch ends like this: its scores come after the last step has been logged.
fn repeat_every_step<L: Logger + Default>(dir: &Path, steps: u64) {
    let mut logger = resume(L::default(), dir, 0);
    for step in 1..=steps {
        train(&mut logger, step..=step, 0.0);
        logger.flush().unwrap();
        logger.log_scalars(at(step), &metrics(step)).unwrap();
        logger.flush().unwrap();
    }
    logger.close(Status::Completed).unwrap();
}

macro_rules! linear {
    ($($test:ident: $job:expr,)*) => {
        $(#[test]
        fn $test() {
            assert_linear($job);
        })*
    };
}

linear! {
    a_checkpoint_adds_only_its_own_steps_to_the_curves: checkpoint_at_every_step::<CurvesLogger>,
    a_checkpoint_adds_only_its_own_steps_to_the_csv: checkpoint_at_every_step::<CsvLogger>,
    a_checkpoint_adds_only_its_own_steps_to_the_json_lines: checkpoint_at_every_step::<JsonLinesLogger>,
    a_checkpoint_adds_only_its_own_steps_to_the_events: checkpoint_at_every_step::<TensorBoardLogger>,
    a_checkpoint_adds_only_its_own_steps_to_the_wandb_log: checkpoint_at_every_step::<WandbLogger>,
    a_repeated_step_does_not_copy_the_csv: repeat_every_step::<CsvLogger>,
    a_repeated_step_does_not_copy_the_json_lines: repeat_every_step::<JsonLinesLogger>,
}

#[test]
fn the_saved_curves_stay_small_however_many_checkpoints_there_are() {
    let dir = tempdir().unwrap();
    let mut logger = open(CurvesLogger::new(), dir.path());
    for step in 1..=20_000 {
        train(&mut logger, step..=step, 0.0);
        logger.flush().unwrap();
    }
    // Twice 512 points of 128 bytes.
    assert!(read(dir.path(), ".curves.json").len() < 128 << 10);
}
