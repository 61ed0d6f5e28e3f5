//! Signals, kills and second runs never cost a run its exact result.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;

use crate::process::{Running, Scratch};

const TRAIN: &str = "classify --data a.csv --dropout 0.3 --global-batch-size 8 --log-every-n-steps 1";

/// Epochs of five steps, so that interruptions also meet validation and the best checkpoint.
fn with_small_table() -> Scratch {
    let (scratch, mut rng) = (Scratch::new(), ChaCha8Rng::seed_from_u64(1));
    let row =
        |row| format!("{},{},{}\n", rng.random::<f32>() + (row % 3) as f32, rng.random::<f32>(), row % 3);
    scratch.write("a.csv", (0..45).map(row).collect::<String>());
    scratch
}

fn newest_step(scratch: &Scratch) -> u64 {
    scratch.logged_steps("cut").last().copied().unwrap_or(0)
}

/// Starts or resumes the run `cut`, and returns once it has logged a new step. It has no limit, so
/// whatever comes next finds it training, however busy the machine is.
fn train_further(scratch: &Scratch, flags: &str) -> Running {
    let before = newest_step(scratch);
    let mut running = scratch.start(&format!(
        "{TRAIN} {flags} --run-dir cut --resume auto --checkpoint-every-n-steps 2 --max-steps unlimited"
    ));
    running.run_until(|| newest_step(scratch) > before);
    running
}

fn assert_finishes_as_if_unbroken(scratch: &Scratch, flags: &str) {
    let steps = newest_step(scratch) + 3;
    scratch.run(&format!("{TRAIN} {flags} --run-dir cut --resume auto --max-steps {steps}"));
    scratch.run(&format!("{TRAIN} {flags} --run-dir unbroken --max-steps {steps}"));
    assert!(scratch.have_equal_weights("cut", "unbroken"));
    assert_eq!(scratch.logged_steps("cut"), (1..=steps).collect::<Vec<_>>());
    assert_eq!(scratch.read("cut/metrics.csv"), scratch.read("unbroken/metrics.csv"));
}

fn survives_fifty_kills(flags: &str) {
    let (scratch, mut rng) = (with_small_table(), ChaCha8Rng::seed_from_u64(2));
    for _ in 0..50 {
        let running = train_further(&scratch, flags);
        thread::sleep(Duration::from_micros(rng.random_range(0..40_000)));
        assert_eq!(running.stop_with(Signal::KILL).signal(), Some(Signal::KILL.as_raw()));
    }
    assert_finishes_as_if_unbroken(&scratch, flags);
}

#[test]
fn fifty_kills_change_nothing_on_one_device() {
    survives_fifty_kills("--strategy single");
}

#[test]
fn fifty_kills_change_nothing_under_dp() {
    survives_fifty_kills("--strategy dp --devices 2");
}

#[test]
fn fifty_kills_change_nothing_under_ddp() {
    survives_fifty_kills("--strategy ddp --devices 2");
}

#[test]
fn a_signal_saves_exits_with_its_number_and_resumes_exactly() {
    for flags in ["", "--strategy ddp --devices 2"] {
        let scratch = with_small_table();
        for (signal, code) in
            [(Signal::TERM, 143), (Signal::INT, 130), (Signal::USR1, 128 + Signal::USR1.as_raw())]
        {
            assert_eq!(train_further(&scratch, flags).stop_with(signal).code(), Some(code), "{flags}");
            let saved = fulmen::checkpoint::Checkpoint::open(scratch.path("cut/checkpoints/last")).unwrap();
            assert_eq!(saved.progress().global_step(), newest_step(&scratch));
            assert_eq!(scratch.summary("cut")["status"], "interrupted");
        }
        assert_finishes_as_if_unbroken(&scratch, flags);
    }
}

#[test]
fn a_run_that_met_its_limit_goes_on_exactly_with_a_larger_one() {
    let scratch = with_small_table();
    scratch.run(&format!("{TRAIN} --run-dir cut --max-epochs 2"));
    assert_finishes_as_if_unbroken(&scratch, "");
}

#[test]
fn a_second_interrupt_does_not_wait_for_the_step() {
    let scratch = Scratch::new();
    scratch.write("a.txt", crate::process::sentences(20_000));
    // One step is the whole text: minutes of work.
    let mut running = scratch.start("transformer --data a.txt --run-dir a --accumulate-grad-batches 9999");
    running.run_until(|| scratch.path("a/summary.json").exists());
    assert_eq!(running.insist_with(Signal::INT).signal(), Some(Signal::INT.as_raw()));
    assert!(!scratch.weights_file("a").exists());
}

#[test]
fn a_folder_takes_one_live_run_and_is_never_overwritten() {
    let scratch = with_small_table();
    let running = train_further(&scratch, "");
    scratch.refuses(&format!("{TRAIN} --run-dir cut --resume auto"), 2, &["cut is in use by a live run"]);
    assert_eq!(running.stop_with(Signal::TERM).code(), Some(143));
    scratch.refuses(&format!("{TRAIN} --run-dir cut"), 2, &["cut holds an earlier run"]);
    assert_finishes_as_if_unbroken(&scratch, "");
}

#[test]
fn a_command_whose_configuration_lies_in_its_run_folder_resumes_and_is_tested() {
    let (scratch, config) = (with_small_table(), "run_dir = \"exp\"\nresume = \"auto\"\n");
    scratch.write("exp/config.toml", config);
    for steps in [5, 10] {
        scratch.run(&format!("{TRAIN} --config exp/config.toml --max-steps {steps}"));
        assert_eq!(scratch.read("exp/config.toml"), config);
        assert_eq!(scratch.logged_steps("exp"), Vec::from_iter(1..=steps));
    }
    assert!(scratch.run("classify validate --run-dir exp").contains("val_loss"));
}

#[test]
fn a_run_that_diverges_exits_with_1_and_can_be_resumed_at_a_lower_rate() {
    let scratch = with_small_table();
    let train = |flags: &str| format!("{TRAIN} --run-dir run --resume auto {flags}");
    scratch.run(&train("--max-steps 5"));
    let before = std::fs::read(scratch.weights_file("run")).unwrap();
    assert_eq!(scratch.output(&train("--max-steps 20 --lr 1e30")).status.code(), Some(1));
    assert_eq!(scratch.summary("run")["status"], "diverged");
    assert!(std::fs::read(scratch.weights_file("run")).unwrap() == before);
    scratch.run(&train("--max-steps 20"));
    assert!(scratch.metric("run", "val_loss").is_finite());
}
