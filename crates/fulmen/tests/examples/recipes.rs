//! The examples that each show one way to use the library.

use std::fs;

use rustix::process::Signal;

use crate::process::{Scratch, sentences};

/// The number that follows `lead`, at its last occurrence.
fn number_after(text: &str, lead: &str) -> f64 {
    let word = text.rsplit_once(lead).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {lead:?} in:\n{text}"))
}

#[test]
fn k_fold_scores_each_fold_of_a_table_with_a_column_of_names() {
    let scratch = Scratch::new();
    let row = |row: i32| format!("house {row};{},5;{}\n", 3 * row, row);
    scratch.write("a.csv", "name;price;size\n".to_owned() + &String::from_iter((0..60).map(row)));
    let report = scratch.run("k_fold --data a.csv --label-column price --ignore-column name --folds 3");
    assert_eq!(report.matches("fold ").count(), 3, "{report}");
    // The mean price alone scores 52.
    assert!(number_after(&report, "RMSE ") < 10.0, "{report}");
}

#[test]
fn a_signal_ends_all_the_folds() {
    let scratch = Scratch::new();
    let mut running = scratch.start("k_fold --folds 200");
    running.run_until(|| !scratch.logged_steps("runs/version_1").is_empty());
    assert!(!running.stop_with(Signal::TERM).success());
    assert!(!scratch.path("runs/version_9").exists());
}

#[test]
fn a_student_learns_from_its_teacher_under_ddp_spawn() {
    let report = Scratch::new().run("distill --strategy ddp_spawn --devices 2");
    assert!(number_after(&report, "accuracy ") > 0.8, "{report}");
    assert_eq!(number_after(&report, "student: "), 75.0);
}

#[test]
fn a_token_stream_resumes_exactly_under_ddp() {
    let scratch = Scratch::new();
    scratch.write("a.txt", sentences(150));
    scratch.write("b.txt", sentences(140));
    let train = "token_stream --shards a.txt b.txt --strategy ddp --devices 2 --stop-after 16000tokens";
    for signal in [Signal::TERM, Signal::KILL] {
        let before = scratch.logged_steps("cut").len();
        let mut running = scratch.start(&format!("{train} --run-dir cut --resume auto"));
        running.run_until(|| scratch.logged_steps("cut").len() > before + 2);
        assert!(!running.stop_with(signal).success());
    }
    scratch.run(&format!("{train} --run-dir cut --resume auto"));
    scratch.run(&format!("{train} --run-dir unbroken"));
    let state = |run: &str| fs::read(scratch.path(run).join("checkpoints/last/state.safetensors")).unwrap();
    assert!(scratch.have_equal_weights("cut", "unbroken") && state("cut") == state("unbroken"));
    assert_eq!(scratch.read("cut/metrics.csv"), scratch.read("unbroken/metrics.csv"));
    scratch.refuses("token_stream --sample-every 9token", 2, &["did you mean `tokens`?"]);
    scratch.refuses("token_stream --max-steps 3", 2, &["needs a budget", "stop_after"]);
}

#[test]
fn a_wrapped_strategy_sees_every_gradient() {
    // Three weights of four bytes, at each of 20 steps.
    assert!(Scratch::new().run("extend").starts_with("240 bytes reduced"));
}

#[test]
fn ppo_learns_to_balance_alone_and_under_ddp() {
    let scratch = Scratch::new();
    for (run, flags) in [("alone", ""), ("ddp", "--strategy ddp --devices 2")] {
        scratch.run(&format!("ppo --max-steps 1 --run-dir {run} {flags}"));
        assert!(scratch.metric(run, "episode_length") < 40.0);
        scratch.run(&format!("ppo --max-steps 25 --run-dir {run} --resume auto {flags}"));
        assert!(
            scratch.metric(run, "episode_length") > 150.0,
            "{}",
            scratch.read(&format!("{run}/metrics.csv"))
        );
    }
    scratch.run("ppo --max-steps 25 --run-dir unbroken --strategy ddp --devices 2");
    assert!(scratch.have_equal_weights("ddp", "unbroken"));
}

#[test]
fn a_sweep_prunes_and_finds_good_values() {
    let report = Scratch::new().run("sweep --trials 6");
    assert!(report.contains("pruned after 1 ") && number_after(&report, " with ") < 0.05, "{report}");
}

#[test]
fn a_sweep_survives_failed_trials_and_a_kill_under_ddp() {
    let scratch = Scratch::new();
    let sweep = "sweep --devices 2 --trials 8 --max-lr 1e30 --dir";
    let report = scratch.run(&format!("{sweep} unbroken"));
    let after_failure = report.split_once("failed: ").unwrap_or_else(|| panic!("none failed:\n{report}")).1;
    assert!(after_failure.contains("completed"), "{report}");

    let mut running = scratch.start(&format!("{sweep} cut"));
    running.run_until(|| scratch.path("cut/trial_2/checkpoints/last").exists());
    assert!(!running.stop_with(Signal::KILL).success());
    let rest = scratch.run(&format!("{sweep} cut"));
    assert!(!rest.is_empty() && rest.len() < report.len() && report.ends_with(&rest), "{report}\n{rest}");
}
