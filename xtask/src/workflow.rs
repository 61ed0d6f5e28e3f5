//! What the jobs on GitHub need from their runners. `actionlint` checks only how they are written.

use regex::Regex;

/// The lines of the job that has a step with `command`, up to and with that step, less the comments.
fn job_until(command: &str) -> String {
    let workflow = include_str!("../../.github/workflows/ci.yml");
    let lines: Vec<_> = workflow.lines().filter(|line| !line.trim_start().starts_with('#')).collect();
    let end = lines.iter().position(|line| line.ends_with(command));
    let end = end.unwrap_or_else(|| panic!("no job runs `{command}`"));
    let name = Regex::new(r"^  [\w-]+:$").unwrap();
    lines[lines[..end].iter().rposition(|line| name.is_match(line)).unwrap()..=end].join("\n")
}

#[test]
fn the_checks_run_where_users_may_make_namespaces() {
    let job = job_until("cargo xtask ci");
    assert!(job.contains("sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0"), "{job}");
}

#[test]
fn the_cluster_tests_run_as_root() {
    let job = job_until("cargo xtask cluster");
    assert!(job.lines().last().unwrap().contains("run: sudo "), "{job}");
}

#[test]
fn the_readmes_example_runs_on_windows_and_macos() {
    let job = job_until("--example readme");
    assert!(["windows-", "macos-", "shell: bash"].iter().all(|part| job.contains(part)), "{job}");
    // The job joins all of its blocks of Rust into one program.
    assert_eq!(include_str!("../../README.md").matches("```rust").count(), 1);
}
