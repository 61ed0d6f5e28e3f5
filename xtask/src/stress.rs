//! `cargo xtask soak` and `cargo xtask fuzz`: long runs of tests that `ci` runs briefly.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::ci::Ci;
use crate::optional::GLOO;
use crate::programs;
use crate::shell::{self, Shell};

const SOAK: &str = "soak::with_unshare_broken_runs_end_as_unbroken_ones";
const SOAK_OF_LOST_RANKS: &str =
    "elastic::soak::with_hosts_runs_that_lose_and_gain_ranks_end_as_unbroken_ones";
/// The test program and the name of each fuzz test.
const FUZZ_TESTS: [(&str, &str); 6] = [
    ("trainer", "fuzz::a_damaged_manifest_is_refused_or_harmless"),
    ("trainer", "fuzz::a_damaged_idx_file_is_refused_or_whole"),
    ("trainer", "fuzz::a_damaged_table_is_refused_or_whole"),
    ("trainer", "fuzz::a_damaged_table_is_refused_or_whole_under_explicit_settings"),
    ("trainer", "fuzz::a_damaged_file_of_texts_is_refused_or_whole"),
    ("fulmen_collectives", "local::rendezvous::fuzz::only_a_true_greeting_gets_the_memory"),
];

pub(crate) fn soak(shell: &Shell, runs: u64, first_seed: u64, loses_ranks: bool) -> Result<()> {
    let (ci, name) = (Ci::probe(shell), if loses_ranks { SOAK_OF_LOST_RANKS } else { SOAK });
    ensure!(!loses_ranks || ci.features().contains(GLOO), "--lost-ranks needs Gloo; run `cargo xtask setup`");
    let [program] = programs::build(shell, &build_tests(&ci), ["trainer"])?;
    let mut test = shell.command(&[&program.to_string_lossy(), "--ignored", "--nocapture", "--exact", name]);
    shell::run(test.env("FULMEN_SOAK_RUNS", runs.to_string()).env("FULMEN_SOAK_SEED", first_seed.to_string()))
}

pub(crate) fn fuzz(shell: &Shell, seconds: u64) -> Result<()> {
    const CASES: u64 = 5000;
    let programs = programs::build(shell, &build_tests(&Ci::probe(shell)), FUZZ_TESTS.map(|(name, _)| name))?;
    for (program, (_, test)) in programs.iter().zip(FUZZ_TESTS) {
        let (start, mut seed) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_secs(seconds) {
            seed += 1;
            let (cases, own_seed) =
                (format!("FULMEN_FUZZ_CASES={CASES}"), format!("FULMEN_FUZZ_SEED={seed}"));
            let words =
                ["env", &cases, &own_seed, &program.to_string_lossy(), "--nocapture", "--exact", test];
            ensure!(shell.read(&words)?.contains(" 1 passed"), "there is no test `{test}`");
        }
        println!("{test}: {} cases", seed * CASES);
    }
    Ok(())
}

fn build_tests(ci: &Ci) -> Vec<&'static str> {
    ci.cargo(&["test"], &["--no-run", "--lib", "--test=trainer"])
}
