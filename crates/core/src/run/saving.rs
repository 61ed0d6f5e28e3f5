//! The run's state as one value: taking it, and putting it back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::ensure;

use super::placing::home;
use super::training::Training;
use super::{Run, RunFolder, call_hook, listeners, warn_on};
use crate::checkpoint::{Archive, Checkpoint, LAST, Record, RunState, SavedState, Shard, Snapshot, Stash};
use crate::context::Requests;
use crate::error::{Error, Result, guard, guard_hook, refuse};
use crate::metrics::{Ledger, Parts};
use crate::optim::SavedPhase;
use crate::{Activity, Callback, Stage};

/// How long a shard that has been written may take to show on a network file system.
const SHARD_DELAY: Duration = Duration::from_secs(120);
/// The same after a failure, when it may never come.
const SHARD_GRACE: Duration = Duration::from_secs(2);

impl Training<'_> {
    /// Carries out the ranks' agreed requests. A collective.
    pub(super) fn save(&mut self, requests: Requests) -> Result<()> {
        self.save_as(requests, true)
    }

    fn save_as(&mut self, requests: Requests, is_exact: bool) -> Result<()> {
        if let Some(writer) = &mut self.writer {
            writer.poll()?;
        }
        let is_idle =
            requests.checkpoints.is_empty() && requests.weights.is_empty() && requests.removals.is_empty();
        if is_idle || !self.run.ctx.options.enable_checkpointing {
            return Ok(());
        }
        self.flags.is_saved |= requests.checkpoints.contains(LAST);
        let epoch_sums = self.epoch_ledger.merged(&self.run.ctx.ranks)?;
        self.wait_for_writer()?;
        self.write(requests, epoch_sums, is_exact)
    }

    /// Saves what `on_fit_end` asked for. Its weights may no longer be training's, so `last` stays.
    pub(super) fn save_after_fit(&mut self) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let mut requests = ctx.ranks.merge(std::mem::take(&mut ctx.requests), Requests::merge)?;
        requests.checkpoints.remove(LAST);
        self.save_as(requests, false)?;
        self.wait_for_writer()
    }

    /// Saves what `on_exception` asked for, with no help from the other ranks.
    pub(super) fn save_after_error(&mut self) -> Result<()> {
        let mut requests = std::mem::take(&mut self.run.ctx.requests);
        // `last` is what a rerun continues from, so a doubtful state must not replace it.
        requests.checkpoints.remove(LAST);
        // Other ranks hold the rest of a sharded state.
        if self.flags.is_mid_update || self.run.is_sharded() {
            requests.weights.append(&mut requests.checkpoints);
        }
        if !requests.checkpoints.is_empty() || !requests.weights.is_empty() {
            let epoch_sums = self.epoch_ledger.parts()?;
            warn_on(self.wait_for_writer_alone());
            self.write(requests, epoch_sums, false)?;
        }
        self.wait_for_writer_alone()
    }

    /// A collective in a sharded run: rank 0 waits for the others' shards where it hears of their failure.
    pub(super) fn wait_for_writer(&mut self) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        if self.run.is_sharded() {
            if !self.run.ctx.ranks.is_first() {
                writer.wait(Duration::ZERO)?;
            }
            self.run.ctx.ranks.barrier()?;
        }
        writer.wait(SHARD_DELAY)
    }

    pub(super) fn wait_for_writer_alone(&mut self) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), |writer| writer.wait(SHARD_GRACE))
    }

    /// Finds out at the start, and not at the first save. A collective in a sharded run.
    pub(super) fn require_shared_folder(&self) -> Result<()> {
        let ctx = &self.run.ctx;
        let Some(dir) = ctx.run_dir().filter(|_| self.run.is_sharded() && self.writer.is_some()) else {
            return Ok(());
        };
        match ctx.ranks.gather(RunFolder::is_visible(dir))?.iter().position(|sees| !sees) {
            Some(rank) => refuse!(
                "rank {rank} cannot see {}, where each rank of a sharded run writes its part of a checkpoint; \
                 put run_dir on a file system that all nodes share",
                dir.display()
            ),
            None => Ok(()),
        }
    }

    fn write(&mut self, requests: Requests, epoch_sums: Parts, is_exact: bool) -> Result<()> {
        let Requests { checkpoints, mut weights, mut removals, .. } = requests;
        weights.retain(|name| !checkpoints.contains(name));
        removals.retain(|name| !checkpoints.contains(name) && !weights.contains(name));
        // A resumed run only rewinds its logs, so they must never be behind a checkpoint.
        self.run.flush_loggers()?;

        let mut snapshots = Vec::new();
        if !weights.is_empty() {
            snapshots.push(self.snapshot(weights, None, Stash::default(), false));
        }
        if !checkpoints.is_empty() {
            let mut stash = Stash::default();
            let state = self.capture(epoch_sums, &mut stash)?;
            let shard = self.split_off_shard(&mut stash)?;
            snapshots.push(Snapshot { shard, ..self.snapshot(checkpoints, Some(state), stash, is_exact) });
        }
        if let Some(writer) = &mut self.writer {
            if self.run.ctx.ranks.is_first() {
                writer.start(snapshots, removals.into_iter().collect())?;
            } else if let Some(shard) = snapshots.pop().and_then(|snapshot| snapshot.shard) {
                writer.start_shard(shard)?;
            }
        }
        self.run.ctx.timeline.lap(Activity::Checkpoint);
        Ok(())
    }

    /// A collective in a sharded run.
    fn split_off_shard(&self, stash: &mut Stash) -> Result<Option<Shard>> {
        let Some(writer) = self.writer.as_ref().filter(|_| self.run.is_sharded()) else { return Ok(None) };
        let ranks = &self.run.ctx.ranks;
        let folder = if ranks.is_first() { writer.store.stage_shards()? } else { Default::default() };
        let (folder, stash) = (ranks.broadcast(folder)?, stash.take_optimizer_states());
        Ok(Some(Shard { folder, rank: ranks.place.rank, ranks: ranks.size, stash }))
    }

    fn snapshot(
        &self,
        names: impl IntoIterator<Item = String>,
        run: Option<RunState>,
        stash: Stash,
        is_exact: bool,
    ) -> Snapshot {
        let ctx = &self.run.ctx;
        let (weights, omitted) =
            if run.is_some() { ctx.model.for_checkpoint() } else { ctx.model_to_evaluate().for_checkpoint() };
        let record = Record {
            version: None,
            sequence: 0,
            names: names.into_iter().collect(),
            supersedes: Vec::new(),
            is_exact,
            progress: ctx.progress.clone(),
            run,
            scalars: BTreeMap::new(),
            pytorch: Default::default(),
            omitted,
        };
        Snapshot { record, weights, stash, shard: None }
    }

    fn capture(&mut self, epoch_sums: Parts, stash: &mut Stash) -> Result<RunState> {
        let callbacks = self.run.capture_callbacks(stash)?;
        let ctx = &self.run.ctx;
        let phases = || ctx.phases.iter().map(|phase| phase.save(ctx.model.layout(), stash)).collect();
        let mut phases: Vec<SavedPhase> = guard_hook(|| "saving a schedule".to_owned(), phases)?;
        if self.run.is_sharded() {
            phases.iter_mut().try_for_each(|phase| phase.list_shards(&ctx.ranks))?;
        }
        Ok(RunState {
            seed: ctx.options.seed,
            training_data: self.feed.loader.size(),
            frozen: ctx.model.layout().frozen_paths(),
            phases,
            callbacks,
            metrics: ctx.metrics.clone(),
            epoch_sums,
            stop_request: self.stop_request.clone(),
            epoch_has_started: self.flags.epoch_has_started,
            has_validated: self.flags.has_validated,
        })
    }

    /// Restores everything but the weights and the progress, which the run started with.
    pub(super) fn restore(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        let archive = checkpoint.take_archive()?;
        let Some(state) = checkpoint.record.run.take() else {
            let reason = "it holds only weights and cannot be resumed; \
                          load it with `checkpoint::Load` in `configure_model`";
            return Err(Error::checkpoint(&checkpoint.path, reason));
        };
        guard(|| self.restore_optimization(&state, &archive, checkpoint)).map_err(|cause| {
            Error::unwrap_or(cause, |cause| Error::checkpoint(&checkpoint.path, format!("{cause:#}")))
        })?;
        self.run.ctx.metrics = state.metrics;
        if self.run.ctx.ranks.is_first() {
            self.epoch_ledger = Ledger::from_parts(state.epoch_sums);
        }
        self.stop_request = state.stop_request;
        self.flags.epoch_has_started = state.epoch_has_started;
        self.flags.has_validated = state.has_validated;
        self.elapsed_before = self.run.ctx.progress.elapsed;
        self.run.restore_callbacks(state.callbacks, &archive)
    }

    fn restore_optimization(
        &mut self,
        state: &RunState,
        archive: &Archive,
        checkpoint: &Checkpoint,
    ) -> anyhow::Result<()> {
        const FIX: &str = "change that back to resume, or start a new run from its weights";
        let ctx = &mut self.run.ctx;
        let (seed, data) = (ctx.options.seed, self.feed.loader.size());
        ensure!(
            state.seed == seed,
            "it was saved with seed {}, and the seed is now {seed}; {FIX}",
            state.seed
        );
        ensure!(
            state.training_data == data,
            "its training dataset had {}, and now has {data}; {FIX}",
            state.training_data
        );
        let saved: Vec<_> = state.phases.iter().map(|phase| &phase.name).collect();
        let present: Vec<_> = ctx.phases.iter().map(|phase| &phase.name).collect();
        ensure!(
            saved == present,
            "it was saved with the phases {saved:?}, and they are now {present:?}; {FIX}"
        );

        ctx.model.set_frozen(&state.frozen);
        self.run.shard_optimizers()?;
        let ctx = &mut self.run.ctx;
        let home = |path: &str| &home(&ctx.lanes, ctx.placement.as_ref(), path).device;
        for (phase, saved) in ctx.phases.iter_mut().zip(&state.phases) {
            phase.load(saved, archive, ctx.model.layout())?;
            phase.load_states(saved, (None, archive), ctx.model.layout(), home)?;
        }
        // One at a time, so that no rank holds the whole state.
        for shard in state.phases.iter().flat_map(SavedPhase::shards).collect::<BTreeSet<_>>() {
            let archive = archive.with_tensors(checkpoint.shard(shard, &ctx.ranks)?);
            for (phase, saved) in ctx.phases.iter_mut().zip(&state.phases) {
                phase.load_states(saved, (Some(shard), &archive), ctx.model.layout(), home)?;
            }
        }
        Ok(())
    }
}

impl Run<'_> {
    fn capture_callbacks(&mut self, stash: &mut Stash) -> Result<BTreeMap<String, SavedState>> {
        let mut saved = BTreeMap::new();
        for (key, callback) in keyed(listeners(self.task.hooks(), &mut self.trainer.callbacks)) {
            if let Some(state) = call_hook(callback, "on_save_checkpoint", |callback| {
                callback.on_save_checkpoint(&mut self.ctx)
            })? {
                saved.insert(key.clone(), stash.keep(&state_prefix(&key), state));
            }
        }
        Ok(saved)
    }

    pub(super) fn restore_callbacks(
        &mut self,
        mut saved: BTreeMap<String, SavedState>,
        archive: &Archive,
    ) -> Result<()> {
        let (is_fit, own_hooks) = (self.ctx.stage == Stage::Fit, usize::from(self.task.hooks().is_some()));
        for (index, (key, callback)) in
            keyed(listeners(self.task.hooks(), &mut self.trainer.callbacks)).enumerate()
        {
            if let Some(state) =
                saved.remove(&key).filter(|_| is_fit || index < own_hooks || callback.loads_for_evaluation())
            {
                let state = archive.state(&state_prefix(&key), &state);
                call_hook(callback, "on_load_checkpoint", |callback| {
                    callback.on_load_checkpoint(&mut self.ctx, &state)
                })?;
            }
        }
        for key in saved.keys().filter(|_| is_fit && self.ctx.ranks.is_first()) {
            tracing::warn!(
                "the checkpoint has the state of a callback `{key}`, which this run does not have"
            );
        }
        Ok(())
    }
}

/// Each listener under its name, with `#2` and so on after a name that is taken.
fn keyed<'a>(
    listeners: impl Iterator<Item = &'a mut dyn Callback>,
) -> impl Iterator<Item = (String, &'a mut dyn Callback)> {
    let mut uses = BTreeMap::new();
    listeners.map(move |callback| {
        let name = callback.name();
        let nth = *uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        (if nth == 1 { name } else { format!("{name}#{nth}") }, callback)
    })
}

fn state_prefix(key: &str) -> String {
    format!("callback/{key}/state")
}
