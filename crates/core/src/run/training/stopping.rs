//! The boundary between two steps, where the ranks agree on whether to stop and what to save.

use super::Training;
use crate::StopReason;
use crate::checkpoint::LAST;
use crate::error::{Error, Result};
use crate::requests::{Requests, StopRequest};
use crate::run::signals::Signals;

impl Training<'_> {
    pub(super) fn stop_or_save(&mut self) -> Result<()> {
        self.flags.is_mid_update = false;
        self.run.recorder.poll_folder()?;
        let mut requests = self.merge_requests()?;
        self.run.ctx.stopped = self.run.ctx.stopped.take().or_else(|| self.reason_to_stop(requests.signal));
        if self.needs_last_validation() {
            let is_whole = self.validate_at_end()?;
            requests = requests.merge(self.merge_requests()?);
            if !is_whole {
                self.run.ctx.stopped = requests.signal.map(StopReason::Signal);
            }
        }
        if let Some(unfinished) = &mut self.unfinished {
            unfinished.postpone(&mut requests);
        }

        let ctx = &mut self.run.ctx;
        let step = ctx.progress.global_step;
        let is_due = ctx.options.checkpoint_every_n_steps.is_some_and(|n| step > 0 && step.is_multiple_of(n));
        if (is_due || ctx.stopped.is_some()) && !self.flags.is_saved {
            requests.checkpoints.insert(LAST.to_owned());
        }
        let saves = requests.saves() && ctx.options.enable_checkpointing;
        if saves || ctx.stopped.is_some() {
            self.run.recorder.require_folder()?;
        }
        if (saves || requests.may_have_diverged || ctx.stopped.is_some())
            && let Some(path) = self.divergence.find(&ctx.engine, step)?
        {
            ctx.stopped = Some(StopReason::Diverged(path));
        }
        let saved = self.save(requests);
        self.validated = None;
        saved
    }

    /// Merges all ranks' requests. Those to stop go into `stop_requests`, and the rest are returned. A collective.
    pub(super) fn merge_requests(&mut self) -> Result<Requests> {
        let ctx = &mut self.run.ctx;
        ctx.requests.signal = self.signals.as_ref().and_then(Signals::received);
        let mut requests = if ctx.engine.mesh.is_elastic() {
            self.merge_among_changing_ranks()?
        } else {
            ctx.engine.mesh.merge(std::mem::take(&mut ctx.requests), Requests::merge)?
        };
        for (key, reason) in std::mem::take(&mut requests.stops) {
            let owner = Some(key);
            match reason {
                Some(_) if self.stop_requests.iter().any(|held| held.owner == owner) => {}
                Some(reason) => self.stop_requests.push(StopRequest { owner, reason }),
                None => self.stop_requests.retain(|held| held.owner.is_some() && held.owner != owner),
            }
        }
        Ok(requests)
    }

    /// A pre-empted rank gets a signal. It then leaves, unless rank 0 has one too or too few would be left.
    fn merge_among_changing_ranks(&mut self) -> Result<Requests> {
        let ctx = &mut self.run.ctx;
        let mesh = &ctx.engine.mesh;
        let all =
            mesh.gather((std::mem::take(&mut ctx.requests), mesh.place.local_rank, mesh.has_joiners()))?;
        self.flags.has_joiners = all[0].2;
        // A node's other ranks end with its first, which may have spawned them and be the only one to be told.
        let of_rank = |of_node: &mut Option<i32>, (requests, local_rank, _): &(Requests, usize, bool)| {
            *of_node = if *local_rank == 0 { requests.signal } else { *of_node };
            Some(requests.signal.or(*of_node))
        };
        let signals = Vec::from_iter(all.iter().scan(None, of_rank));
        let staying = signals.iter().filter(|signal| signal.is_none()).count();
        let goes_on = signals[0].is_none() && Some(staying) >= ctx.options.min_ranks;
        if let Some(signal) = signals.get(mesh.rank()).copied().flatten().filter(|_| goes_on) {
            mesh.withdraw();
            return Err(Error::Signal(signal));
        }
        let merged =
            all.into_iter().map(|(requests, ..)| requests).fold(Requests::default(), Requests::merge);
        Ok(Requests { signal: merged.signal.filter(|_| !goes_on), ..merged })
    }

    fn reason_to_stop(&self, signal: Option<i32>) -> Option<StopReason> {
        let (options, progress) = (&self.run.ctx.options, &self.run.ctx.progress);
        let may_stop = progress.epoch >= options.min_epochs && progress.global_step >= options.min_steps;
        let limit = self.limits.iter().find(|span| progress.reached(span)).cloned().map(StopReason::Limit);
        let request = self.stop_requests.first().filter(|_| may_stop);
        let done = limit.or(request.map(|request| StopReason::Requested(request.reason.clone())));
        done.filter(|_| self.unfinished.is_none()).or(signal.map(StopReason::Signal))
    }
}
