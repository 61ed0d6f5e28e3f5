//! One start of a run's job, watched from outside.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::case::{Kind, Mishap};
use crate::support::process::{Outcome, Part};

/// Every process of a job must be gone within this, which is only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Attempt {
    job: Part,
    notes: PathBuf,
}

impl Attempt {
    pub(super) fn start(wrapper: &[String], part: &str, folder: &Path) -> Self {
        let notes = Self::notes(folder);
        _ = fs::remove_dir_all(&notes);
        fs::create_dir(&notes).unwrap();
        let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
        Self { job: Part::start(&wrapper, part, folder, PATIENCE), notes }
    }

    pub(super) fn notes(folder: &Path) -> PathBuf {
        folder.join("notes")
    }

    /// The process and the latest step of each rank that has finished one in this attempt.
    fn ranks(&self) -> Vec<(Pid, u64)> {
        let read = |rank: usize| {
            let note = fs::read_to_string(self.notes.join(rank.to_string())).ok()?;
            let (process, step) = note.split_once(' ')?;
            Some((Pid::from_raw(process.parse().ok()?)?, step.parse().ok()?))
        };
        (0..).map_while(read).collect()
    }

    /// Waits for the mishap's moment in a run that resumed at step `from`. False if the job ended first.
    pub(super) fn await_moment(&self, mishap: Mishap, from: u64) -> bool {
        let step = || self.ranks().first().map_or(from, |&(_, step)| step);
        self.job.wait_until(|| step() >= from + mishap.after_steps);
        thread::sleep(Duration::from_micros(mishap.delay_micros));
        self.job.is_running()
    }

    pub(super) fn signal(&self, Mishap { kind, victim, .. }: Mishap) {
        let ranks = self.ranks();
        let victim = || ranks[victim % ranks.len()].0;
        // A job that ends by itself just now is no failure.
        _ = match kind {
            Kind::KillJob => kill_process_group(self.job.leader(), Signal::KILL),
            Kind::KillRank => kill_process(victim(), Signal::KILL),
            Kind::Signal(signal) => kill_process(victim(), signal),
            Kind::FullDisk | Kind::KillBeforeRenames(_) => Ok(()),
        };
    }

    /// Waits until no process is left. It also gives the last step that rank 0 finished.
    pub(super) fn finish(self) -> (Outcome, Option<u64>) {
        self.job.wait_until(|| false);
        let step = self.ranks().first().map(|&(_, step)| step);
        (self.job.finish(), step)
    }
}
