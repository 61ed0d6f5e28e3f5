//! `cargo xtask ci` and `cargo xtask cluster`.

use std::env;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::api::{self, Crates, Mode};
use crate::optional::{Action, CLUSTER_TESTS, GLOO, JUNIT, MPI, OPTIONAL, Optional};
use crate::shell::{self, Shell};
use crate::{layers, modules, report, setup};

const CLUSTER_PACKAGES: &[&str] = &[
    "g++",
    "iproute2",
    "libclang-dev",
    "libgloo-dev",
    "libopenmpi-dev",
    "munge",
    "openmpi-bin",
    "slurm-wlm",
];

type Check = fn(&Ci) -> Result<()>;

/// The checks that need only a Rust toolchain.
const REQUIRED: &[(&str, Check)] = &[
    ("fmt", |ci| ci.shell.run(&["cargo", "fmt", "--all", "--check"])),
    ("clippy", |ci| ci.shell.run(&ci.cargo(&["clippy"], &["--all-targets", "--", "-Dwarnings"]))),
    ("test", |ci| ci.tests("ci", &[])),
    ("doctest", |ci| ci.shell.run(&ci.cargo(&["test"], &["--doc"]))),
    ("doc", |ci| {
        // The examples bring in the dev-dependencies, and so the very build of burn that clippy checked.
        let words = ci.cargo(&["doc"], &["--no-deps", "--lib", "--examples"]);
        shell::run(ci.shell.command(&words).env("RUSTDOCFLAGS", "-Dwarnings"))
    }),
    ("api", |ci| api::run(ci.shell, Crates::ButAccelerators(ci.features()), Mode::Check)),
    ("layers", |ci| layers::check(ci.shell).and_then(|()| modules::check(&ci.shell.root))),
];

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    let optional = OPTIONAL.iter().filter(|check| !matches!(check.action, Action::Assists));
    REQUIRED.iter().map(|(name, _)| *name).chain(optional.map(|check| check.name))
}

/// Runs the checks named in `only`, or all. A failure does not stop the later ones.
pub(crate) fn run(shell: &Shell, only: &[String]) -> Result<()> {
    report::environment(shell);
    let ci = Ci::probe(shell);
    let is_wanted = |name: &str| only.is_empty() || only.iter().any(|wanted| wanted == name);
    let (present, absent): (Vec<_>, Vec<_>) =
        OPTIONAL.iter().filter(|check| is_wanted(check.name)).partition(|check| ci.has(check.name));

    let mut tally = Tally { skipped: absent.iter().map(|check| check.name).collect(), ..Tally::default() };
    for (name, check) in REQUIRED.iter().filter(|(name, _)| is_wanted(name)) {
        tally.record(name, || check(&ci));
    }
    for check in &present {
        match check.action {
            Action::Commands(commands) => {
                tally.record(check.name, || commands.iter().try_for_each(|words| shell.run(words)));
            }
            Action::Call(call) => tally.record(check.name, || call(shell)),
            Action::Tests(_) | Action::Assists => {}
        }
    }
    let with_tests: Vec<_> = present.into_iter().filter(|check| !filters(check).is_empty()).collect();
    if !with_tests.is_empty() {
        let names: Vec<_> = with_tests.iter().map(|check| check.name).collect();
        let name = format!("tests with {}", names.join(", "));
        tally.record(&name, || ci.tests("optional", &selection(&with_tests, &ci.absent)));
    }
    tally.conclude(env::var("CI").is_ok_and(|value| value == "true"))
}

/// `cargo xtask cluster`: the tests that set up a SLURM cluster, or MPI across network namespaces.
pub(crate) fn cluster(shell: &Shell) -> Result<()> {
    ensure!(
        shell.read(&["id", "-u"])? == "0",
        "the cluster tests make namespaces and run slurmd; run them as root"
    );
    setup::debian_packages(shell, CLUSTER_PACKAGES)?;
    report::environment(shell);
    Ci::probe(shell).tests("optional", &[&["--ignored"], CLUSTER_TESTS].concat())?;
    // One test is about a build without Gloo or MPI.
    shell.run(&[
        "cargo",
        "test",
        "--locked",
        "--package=fulmen-collectives",
        "--tests",
        "--",
        "--ignored",
        "two_hosts",
    ])
}

pub(crate) struct Ci<'a> {
    shell: &'a Shell,
    absent: Vec<&'static Optional>,
}

impl<'a> Ci<'a> {
    pub(crate) fn probe(shell: &'a Shell) -> Self {
        let is_absent = |check: &&Optional| {
            let version = shell.read(check.probe).ok();
            report::line(check.name, version.as_deref());
            version.is_none()
        };
        Self { shell, absent: OPTIONAL.iter().filter(is_absent).collect() }
    }

    fn has(&self, name: &str) -> bool {
        self.absent.iter().all(|check| check.name != name)
    }

    pub(crate) fn features(&self) -> &'static str {
        match (self.has(GLOO), self.has(MPI)) {
            (true, true) => "--features=images,mlflow,models,object-store,parquet,wandb,gloo,mpi",
            (true, false) => "--features=images,mlflow,models,object-store,parquet,wandb,gloo",
            (false, true) => "--features=images,mlflow,models,object-store,parquet,wandb,mpi",
            (false, false) => "--features=images,mlflow,models,object-store,parquet,wandb",
        }
    }

    /// Every command gets the same packages and features, since each other set builds burn again.
    pub(crate) fn cargo<'w>(&self, verb: &[&'w str], rest: &[&'w str]) -> Vec<&'w str> {
        [&["cargo"], verb, &["--workspace", "--locked", self.features()], rest].concat()
    }

    /// With nextest, the report is `target/nextest/PROFILE/junit.xml`.
    fn tests(&self, profile: &str, selection: &[&str]) -> Result<()> {
        if self.has(JUNIT) {
            let options = ["--config-file=.ci/nextest.toml", "--profile", profile, "--"];
            return self.shell.run(&self.cargo(&["nextest", "run"], &[&options, selection].concat()));
        }
        // `--tests` leaves out the doctests, but also the examples that some tests start.
        self.shell.run(&self.cargo(&["build"], &["--examples"]))?;
        self.shell.run(&self.cargo(&["test"], &[&["--tests", "--no-fail-fast", "--"], selection].concat()))
    }
}

fn filters(check: &Optional) -> &'static [&'static str] {
    if let Action::Tests(filters) = check.action { filters } else { &[] }
}

/// The test harness's arguments for the ignored tests of `wanted`, less those that also need `absent`.
fn selection(wanted: &[&Optional], absent: &[&Optional]) -> Vec<&'static str> {
    let wanted = wanted.iter().flat_map(|check| filters(check)).copied();
    let unwanted = absent.iter().flat_map(|check| filters(check)).chain(CLUSTER_TESTS);
    ["--ignored"].into_iter().chain(wanted).chain(unwanted.flat_map(|filter| ["--skip", filter])).collect()
}

#[derive(Default)]
pub(crate) struct Tally {
    lines: Vec<String>,
    failed: Vec<String>,
    skipped: Vec<&'static str>,
}

impl Tally {
    pub(crate) fn record(&mut self, name: &str, check: impl FnOnce() -> Result<()>) {
        println!("\n== {name}");
        let start = Instant::now();
        let outcome = check();
        if let Err(error) = &outcome {
            eprintln!("{error:#}");
            self.failed.push(name.to_owned());
        }
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.lines.push(format!("{verdict:<8} {name} ({:.0} s)", start.elapsed().as_secs_f64()));
    }

    pub(crate) fn conclude(self, must_skip_nothing: bool) -> Result<()> {
        println!("\n== summary");
        self.lines.iter().for_each(|line| println!("  {line}"));
        self.skipped.iter().for_each(|name| println!("  skipped  {name} (see `cargo xtask setup`)"));
        ensure!(self.failed.is_empty(), "failed: {}", self.failed.join("; "));
        let skipped = self.skipped.join(", ");
        ensure!(skipped.is_empty() || !must_skip_nothing, "CI=true allows no skip, but skipped {skipped}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skip_fails_only_in_ci() {
        let tally = || Tally { skipped: vec!["mypy"], ..Tally::default() };
        tally().conclude(false).unwrap();
        assert!(tally().conclude(true).unwrap_err().to_string().contains("mypy"));
    }

    #[test]
    fn a_failure_outlasts_later_successes() {
        let mut tally = Tally::default();
        tally.record("first", || anyhow::bail!("on purpose"));
        tally.record("second", || Ok(()));
        assert_eq!(tally.conclude(false).unwrap_err().to_string(), "failed: first");
    }

    #[test]
    fn a_test_that_also_needs_an_absent_tool_is_left_out() {
        let named = |name| OPTIONAL.iter().find(|check| check.name == name).unwrap();
        let words = selection(&[named("resnet18")], &[named("mlflow"), named("ruff")]);
        assert_eq!(words[..4], ["--ignored", "with_resnet18", "--skip", "with_mlflow"]);
    }
}
