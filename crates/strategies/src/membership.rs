//! The job that a thread's runs share.
//!
//! A worker runs this program from the top, so one spawned for a second `fit` would join at the first.
//! The job therefore lasts as long as the thread that started it, which in a test binary is one test.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, process};

use anyhow::Result;
use fulmen_collectives::Error::RanksLost;
use fulmen_collectives::internal::{forget_failure, share_failure};
use fulmen_collectives::{Group, Job, JobSpec};
use fulmen_core::internal::refuse;
use fulmen_core::{Error, Place};

/// How much longer than their longest time between two collectives a failing rank waits for the others.
const GRACE: Duration = Duration::from_secs(3);

thread_local! {
    static CURRENT: RefCell<Option<Membership>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub(crate) struct Membership(Arc<Mutex<State>>);

struct State {
    /// `None` once the job has failed and its workers have ended.
    job: Option<Job>,
    spec: JobSpec,
    /// The run that is ending has failed.
    has_failed: bool,
    last_collective: Instant,
    /// The longest time between two collectives of this run.
    longest_pause: Duration,
    /// The previous run left the spawned ranks waiting for the next.
    has_parked_workers: bool,
}

impl Membership {
    pub(crate) fn join(spec: &JobSpec) -> Result<(Self, Place)> {
        let membership = match CURRENT.with_borrow(Clone::clone) {
            Some(membership) => membership,
            None => Self::start(spec)?,
        };
        membership.reenter(spec)?;
        let place = membership.with_group(|group| {
            group.set_timeout(spec.timeout);
            // A joiner learns which ranks share its cores when it enters.
            Ok(if group.is_joining() {
                Place::new(group.rank(), group.local_rank(), 1)
            } else {
                place_of(group)?
            })
        })?;
        forget_failure();
        Ok((membership, place))
    }

    fn start(spec: &JobSpec) -> Result<Self> {
        let job = Job::start(spec.clone()).map_err(classify)?;
        let state = State {
            job: Some(job),
            spec: spec.clone(),
            has_failed: false,
            last_collective: Instant::now(),
            longest_pause: Duration::ZERO,
            has_parked_workers: false,
        };
        let membership = Self(Arc::new(Mutex::new(state)));
        CURRENT.set(Some(membership.clone()));
        Ok(membership)
    }

    fn reenter(&self, later: &JobSpec) -> Result<()> {
        let mut state = self.lock();
        let JobSpec { nodes, processes_per_node, min_ranks, .. } = state.spec;
        if (nodes, processes_per_node) != (later.nodes, later.processes_per_node) {
            refuse!(
                "this program's job has {nodes} node(s) of {processes_per_node} process(es), and a later trainer asks \
                 for {} of {}; give all its trainers the same devices and num_nodes",
                later.nodes,
                later.processes_per_node
            );
        }
        if min_ranks != later.min_ranks {
            refuse!("this program's trainers share one job, but differ in min_ranks; give all the same");
        }
        state.spec.timeout = later.timeout;
        (state.last_collective, state.longest_pause) = (Instant::now(), Duration::ZERO);
        if std::mem::take(&mut state.has_parked_workers) {
            despite_losses(state.group()?, |group| group.broadcast(0, &mut Vec::new()))?;
        }
        Ok(())
    }

    pub(crate) fn with_group<T>(&self, call: impl FnOnce(&mut Group) -> Result<T>) -> Result<T> {
        let mut state = self.lock();
        state.longest_pause = state.longest_pause.max(state.last_collective.elapsed());
        let group = state.group()?;
        let outcome = call(group)
            .inspect_err(|error| error.downcast_ref().into_iter().for_each(|it| warn_of_loss(group, it)));
        state.last_collective = Instant::now();
        outcome
    }

    /// Fails the run on all ranks. The job outlives it, unless some rank is stuck or gone.
    pub(crate) fn abort(&self, cause: &str) {
        let mut state = self.lock();
        state.has_failed = true;
        let (patience, is_elastic) = (state.patience(), state.spec.min_ranks.is_some());
        match state.group() {
            // The ranks of such a job may differ from round to round.
            Ok(group) if is_elastic => group.abort(cause),
            Ok(group) => group.cancel(cause, patience),
            Err(_) => {}
        }
    }

    /// Ends a run. With `parks_workers`, a spawned rank does not return until rank 0 starts another
    /// run, and exits here if it never does.
    pub(crate) fn leave(self, parks_workers: bool) {
        let mut state = self.lock();
        let (patience, timeout) = (state.patience(), state.spec.timeout);
        // Rank 0 may be saving a checkpoint of the failure.
        let recover =
            |group: &mut Group| group.recover(if group.rank() == 0 { patience } else { timeout }).is_ok();
        let is_broken = std::mem::take(&mut state.has_failed) && !state.group().is_ok_and(recover);
        // A new process starts at the top of the program, so it could not be in a later run.
        state.group().into_iter().for_each(Group::admit_no_more);
        let is_parking = parks_workers && state.job.as_ref().is_some_and(Job::is_spawned);
        state.has_parked_workers = parks_workers && !is_parking;
        let woken = state.job.as_mut().filter(|_| is_parking).map(|job| (job.group().rank(), park(job)));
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
        if is_broken || exit_status.is_some() {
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
    fn patience(&self) -> Duration {
        self.spec.timeout.min(2 * self.longest_pause.max(self.last_collective.elapsed()) + GRACE)
    }

    fn group(&mut self) -> Result<&mut Group> {
        let Some(job) = &mut self.job else {
            refuse!("an earlier run of this program failed and its ranks have ended; run it again");
        };
        Ok(job.group())
    }
}

fn park(job: &mut Job) -> fulmen_collectives::Result<Option<Vec<u8>>> {
    loop {
        match job.wait() {
            Err(RanksLost(_)) => {}
            outcome => return outcome,
        }
    }
}

/// Counts the ranks that run on this one's cores, since a launcher may have bound each to its own. A collective.
pub(crate) fn place_of(group: &mut Group) -> fulmen_collectives::Result<Place> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    let allowed = status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
    let own = (read("/proc/sys/kernel/hostname") + allowed).into_bytes();
    let all = despite_losses(group, |group| group.all_gather_bytes(&own))?;
    Ok(Place::new(group.rank(), group.local_rank(), all.iter().filter(|theirs| **theirs == own).count()))
}

pub(crate) fn despite_losses<T>(
    group: &mut Group,
    mut collective: impl FnMut(&mut Group) -> fulmen_collectives::Result<T>,
) -> fulmen_collectives::Result<T> {
    loop {
        match collective(group) {
            Err(error @ RanksLost(_)) => warn_of_loss(group, &error),
            outcome => return outcome,
        }
    }
}

fn warn_of_loss(group: &Group, error: &fulmen_collectives::Error) {
    if matches!(error, RanksLost(_)) && group.rank() == 0 {
        tracing::warn!("{error}; going on with {}", group.world_size());
    }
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
