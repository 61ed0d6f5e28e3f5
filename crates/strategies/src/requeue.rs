//! Puts a pre-empted SLURM job back in the queue.

use anyhow::Result;
use fulmen_collectives::SlurmJob;
use fulmen_core::checkpoint::LAST;
use fulmen_core::internal::checkpoint_exists;
use fulmen_core::options::Resume;
use fulmen_core::{Callback, Context, StopReason};

const PREEMPTION: Option<StopReason> = cfg_select! {
    unix => { Some(StopReason::Signal(libc::SIGUSR1)) }
    _ => { None }
};

/// Requeues the SLURM job once SIGUSR1 has stopped `fit` and its checkpoint is on disk. Ask SLURM for
/// the signal with `#SBATCH --signal=USR1@90`. SIGTERM never requeues, because `scancel` sends it, and
/// neither does a run that has no `run_dir` or `resume = "auto"` to find its checkpoint by.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[doc(alias = "auto_requeue")]
pub struct SlurmRequeue;

impl Callback for SlurmRequeue {
    fn teardown(&mut self, ctx: &mut Context) -> Result<()> {
        let is_preempted = ctx.stop_reason().is_some_and(|reason| Some(reason) == PREEMPTION.as_ref());
        let has_saved =
            || ctx.checkpoint_path(LAST).is_some_and(|last| checkpoint_exists(&last).unwrap_or(false));
        // Otherwise every requeued attempt would start from the beginning, and the job would never end.
        let would_resume = ctx.options().run_dir.is_some() || ctx.options().resume == Some(Resume::Auto);
        if is_preempted && would_resume && ctx.is_global_zero() && has_saved() {
            // The run itself is safe, so it still ends as interrupted and not as failed.
            match SlurmJob::detect().and_then(|job| job.map(|job| job.requeue().map(|()| job)).transpose()) {
                Ok(Some(job)) => tracing::info!("requeued SLURM job {}", job.id()),
                Ok(None) => {}
                Err(error) => tracing::warn!("{error}; submit the job again to resume it"),
            }
        }
        Ok(())
    }
}
