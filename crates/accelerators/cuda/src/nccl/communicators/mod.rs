//! One process's NCCL communicators. None of their calls blocks, so every wait can be given up.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result, ensure};

use super::api::{Address, Api, Config, F32, Handle, SUCCESS, SUM, UniqueId};
use super::watchdog::Watchdog;

/// How long to wait for NCCL to release a communicator.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

/// A GPU, and a stream on it that only NCCL uses.
pub(super) trait GpuStream {
    /// Makes this GPU the calling thread's current device.
    fn make_current(&self) -> Result<()>;
    fn stream(&self) -> Handle;
    fn is_idle(&self) -> Result<bool>;
}

#[derive(Clone, Copy)]
pub(super) enum Collective {
    AllReduce,
    Reduce { root: usize },
    Broadcast { root: usize },
}

struct Communicator(Handle);

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Communicator {}

pub(super) struct Communicators<G> {
    api: Api,
    watchdog: Watchdog,
    gpus: Vec<G>,
    /// One for each GPU, until a collective fails.
    live: Vec<Communicator>,
}

impl<G: GpuStream> Communicators<G> {
    /// Joins the job as process `rank` of `processes`, which all have the same number of GPUs.
    pub(super) fn join(
        api: Api,
        watchdog: Watchdog,
        gpus: Vec<G>,
        rank: usize,
        processes: usize,
    ) -> Result<Self> {
        let own = if rank == 0 { api.unique_id()?.0.to_vec() } else { Vec::new() };
        let id = UniqueId((watchdog.gather)(&own)?[0][..].try_into().context("rank 0 sent no NCCL id")?);
        let (size, first) = (c_int::try_from(processes * gpus.len())?, c_int::try_from(rank * gpus.len())?);
        // NCCL may write to these until its work has finished or has been aborted, so they outlive `joined`.
        let mut handles = vec![ptr::null_mut(); gpus.len()];
        let mut config = Config::nonblocking();
        let mut joined = Self { api, watchdog, gpus, live: Vec::new() };
        let started = in_a_group(&api, || {
            for ((gpu, handle), rank) in joined.gpus.iter().zip(&mut handles).zip(first..) {
                gpu.make_current()?;
                // SAFETY: both pointers outlive the work that this starts.
                api.has_finished(unsafe { (api.init_rank)(handle, size, id, rank, &mut config) })?;
            }
            Ok(())
        });
        joined.live = handles.iter().copied().filter(|handle| !handle.is_null()).map(Communicator).collect();
        started?;
        ensure!(joined.live.len() == joined.gpus.len(), "NCCL made no communicator; set FULMEN_NCCL=off");
        joined.wait()?;
        Ok(joined)
    }

    /// Runs a collective over `count` f32 values, and returns when it has finished on all ranks.
    ///
    /// # Safety
    ///
    /// For each GPU, `buffers` must have a source and a destination of that length in its memory, which nothing
    /// else writes to until this returns.
    pub(super) unsafe fn run(
        &mut self,
        collective: Collective,
        buffers: &[[Address; 2]],
        count: usize,
    ) -> Result<()> {
        ensure!(!self.live.is_empty(), "an earlier NCCL collective failed; start the run again");
        let api = self.api;
        let started = in_a_group(&api, || {
            for ((gpu, &Communicator(handle)), &[from, to]) in self.gpus.iter().zip(&self.live).zip(buffers) {
                gpu.make_current()?;
                let stream = gpu.stream();
                // SAFETY: the communicator is live, and the caller vouches for the buffers.
                api.has_finished(unsafe {
                    match collective {
                        Collective::AllReduce => (api.all_reduce)(from, to, count, F32, SUM, handle, stream),
                        Collective::Reduce { root } => {
                            (api.reduce)(from, to, count, F32, SUM, root.try_into()?, handle, stream)
                        }
                        Collective::Broadcast { root } => {
                            (api.broadcast)(from, to, count, F32, root.try_into()?, handle, stream)
                        }
                    }
                })?;
            }
            Ok(())
        });
        // A kernel that waits for a lost peer must be stopped before its buffers are freed.
        started.and_then(|()| self.wait()).inspect_err(|_| self.abort())
    }

    fn wait(&self) -> Result<()> {
        self.watchdog.wait(|| {
            let mut are_all_done = true;
            for (gpu, &Communicator(handle)) in self.gpus.iter().zip(&self.live) {
                let mut status = SUCCESS;
                // SAFETY: the communicator is live, and it writes one status.
                self.api.has_finished(unsafe { (self.api.get_async_error)(handle, &mut status) })?;
                // Until the call has finished, its kernel may not be on the stream yet.
                are_all_done &= self.api.has_finished(status)? && gpu.is_idle()?;
            }
            Ok(are_all_done)
        })
    }
}

impl<G> Communicators<G> {
    /// Each abort gets a thread, since it may wait for the process's other aborts, or never return.
    fn abort(&mut self) {
        let (running, all_ended) = mpsc::channel::<()>();
        for communicator in self.live.drain(..) {
            let (api, running) = (self.api, running.clone());
            // Without a thread the communicator is leaked, which is better than a hang.
            let _ = thread::Builder::new().name("fulmen-nccl-abort".to_owned()).spawn(move || {
                let (communicator, _running) = (communicator, running);
                // SAFETY: the communicator is live, and nothing uses it again.
                unsafe { (api.abort)(communicator.0) };
            });
        }
        drop(running);
        let _ = all_ended.recv_timeout(ABORT_TIMEOUT);
    }
}

impl<G> Drop for Communicators<G> {
    /// No work is left on any rank, and unlike `ncclCommDestroy` an abort does not wait for the peers.
    fn drop(&mut self) {
        self.abort();
    }
}

/// One thread can only drive several GPUs if NCCL sees their calls together.
fn in_a_group(api: &Api, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: it takes no arguments, and the group is ended on this thread whatever `calls` returns.
    api.has_finished(unsafe { (api.group_start)() })?;
    let outcome = calls();
    // SAFETY: this thread has started a group.
    let ended = api.has_finished(unsafe { (api.group_end)() });
    outcome.and(ended).map(drop)
}

#[cfg(test)]
mod tests;
