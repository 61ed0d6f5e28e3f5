//! The job that a thread's runs share.
//!
//! A worker runs this program from the top, so one spawned for a second `fit` would join at the first.
//! The job therefore lasts as long as the thread that started it, which in a test binary is one test.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, process};

use anyhow::Result;
use fulmen_collectives::internal::share_failure;
use fulmen_collectives::{Group, Job, JobSpec};
use fulmen_core::{Error, Place, Topology};

thread_local! {
    static CURRENT: RefCell<Option<Membership>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub(crate) struct Membership(Arc<Mutex<State>>);

struct State {
    /// `None` once the job has failed and its workers have ended.
    job: Option<Job>,
    nodes: usize,
    processes_per_node: usize,
    has_failed: bool,
    /// The previous run left the spawned ranks waiting for the next.
    has_parked_workers: bool,
}

impl Membership {
    pub(crate) fn join(topology: &Topology, timeout: Duration) -> Result<(Self, Place)> {
        let membership = match CURRENT.with_borrow(Clone::clone) {
            Some(membership) => membership,
            None => Self::start(topology, timeout)?,
        };
        membership.reenter(topology)?;
        let place = membership.with_group(|group| {
            group.set_timeout(timeout);
            Ok(Place::new(group.rank(), group.local_rank(), ranks_on_same_cores(group)?))
        })?;
        Ok((membership, place))
    }

    fn start(topology: &Topology, timeout: Duration) -> Result<Self> {
        let Topology { nodes, processes_per_node, .. } = *topology;
        let job = Job::start(JobSpec::new(nodes, processes_per_node).timeout(timeout)).map_err(classify)?;
        let state =
            State { job: Some(job), nodes, processes_per_node, has_failed: false, has_parked_workers: false };
        let membership = Self(Arc::new(Mutex::new(state)));
        CURRENT.set(Some(membership.clone()));
        Ok(membership)
    }

    fn reenter(&self, topology: &Topology) -> Result<()> {
        let mut state = self.lock();
        let State { nodes, processes_per_node, .. } = *state;
        if (nodes, processes_per_node) != (topology.nodes, topology.processes_per_node) {
            let problem = format!(
                "this program's job has {nodes} node(s) of {processes_per_node} process(es), and a later trainer asks \
                 for {} of {}; give all its trainers the same devices and num_nodes",
                topology.nodes, topology.processes_per_node
            );
            return Err(Error::Config(problem).into());
        }
        if std::mem::take(&mut state.has_parked_workers) {
            state.group()?.broadcast(0, &mut Vec::new())?;
        }
        Ok(())
    }

    pub(crate) fn with_group<T>(&self, call: impl FnOnce(&mut Group) -> Result<T>) -> Result<T> {
        call(self.lock().group()?)
    }

    pub(crate) fn abort(&self, cause: &str) {
        let mut state = self.lock();
        state.has_failed = true;
        if let Ok(group) = state.group() {
            group.abort(cause);
        }
    }

    /// Ends a run. With `parks_workers`, a spawned rank does not return until rank 0 starts another
    /// run, and exits here if it never does.
    pub(crate) fn leave(self, parks_workers: bool) {
        let mut state = self.lock();
        let is_parking = parks_workers && state.job.as_ref().is_some_and(Job::is_spawned);
        state.has_parked_workers = parks_workers && !is_parking;
        let woken = state.job.as_mut().filter(|_| is_parking).map(|job| (job.group().rank(), job.wait()));
        let exit_status = match woken {
            None | Some((_, Ok(Some(_)))) => None,
            Some((_, Ok(None))) => Some(0),
            Some((rank, Err(error))) => {
                // This rank exits below, so its program never gets the error to print.
                if !share_failure(&error.to_string()) {
                    let _ = writeln!(io::stderr(), "error: rank {rank}: {error}");
                }
                Some(1)
            }
        };
        if state.has_failed || exit_status.is_some() {
            // Dropping the job ends and reaps the ranks that this process spawned.
            state.job = None;
        }
        drop(state);
        if let Some(status) = exit_status {
            process::exit(status);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn group(&mut self) -> Result<&mut Group> {
        let gone = || {
            anyhow::anyhow!("an earlier run of this program failed and its ranks have ended; run it again")
        };
        self.job.as_mut().map(Job::group).ok_or_else(gone)
    }
}

/// How many ranks run on this one's cores. A launcher may have bound each to cores of its own.
fn ranks_on_same_cores(group: &mut Group) -> Result<usize> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let allowed = status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
    let own = (read("/proc/sys/kernel/hostname") + allowed).into_bytes();
    Ok(group.all_gather_bytes(&own)?.iter().filter(|theirs| **theirs == own).count())
}

/// A job that was asked for wrongly is a configuration error, and not a failure.
pub(crate) fn classify(error: fulmen_collectives::Error) -> Error {
    use fulmen_collectives::Error::{InvalidArgument, MissingVariable, NoTransport, Variable, WorldSize};
    match error {
        Variable { .. }
        | MissingVariable { .. }
        | WorldSize { .. }
        | NoTransport { .. }
        | InvalidArgument(_) => Error::Config(error.to_string()),
        failure => Error::Distributed(failure.into()),
    }
}
