//! Takes the run's state as one value, and hands it to the writer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::training::Training;
use super::{Run, RunFolder, call_hook, listeners, warn_on};
use crate::checkpoint::{BEST, LAST, Record, RunState, Save, SavedState, Shard, Snapshot, TensorSink};
use crate::current_hook::{CALLER, keys_of};
use crate::error::{Result, guard_hook, refuse};
use crate::metrics::Parts;
use crate::model::Model;
use crate::optim::SavedPhase;
use crate::requests::Label;
use crate::requests::Requests;
use crate::{Activity, Callback, StopReason};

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
        let is_idle = !requests.saves() && requests.removals.is_empty();
        let has_diverged = matches!(self.run.ctx.stopped, Some(StopReason::Diverged(_)));
        if is_idle || has_diverged || !self.run.ctx.options.enable_checkpointing {
            return Ok(());
        }
        self.flags.is_saved |= requests.checkpoints.contains(LAST);
        let epoch_sums = self.epoch_values.merged(&self.run.ctx.mesh)?;
        self.wait_for_writer()?;
        self.write(requests, epoch_sums, is_exact)
    }

    /// Saves what `on_fit_end` asked for. Its weights may no longer be training's, so `last` stays.
    pub(super) fn save_after_fit(&mut self) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let mut requests = ctx.mesh.merge(std::mem::take(&mut ctx.requests), Requests::merge)?;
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
        if requests.saves() {
            let epoch_sums = self.epoch_values.parts()?;
            warn_on(self.wait_for_writer_alone());
            self.write(requests, epoch_sums, false)?;
        }
        self.wait_for_writer_alone()
    }

    /// A collective in a sharded run: rank 0 waits for the others' shards where it hears of their failure.
    pub(super) fn wait_for_writer(&mut self) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        if self.run.is_sharded() {
            if !self.run.ctx.mesh.is_first() {
                writer.wait(Duration::ZERO)?;
            }
            self.run.ctx.mesh.barrier()?;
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
        match ctx.mesh.gather(RunFolder::is_visible(dir))?.iter().position(|sees| !sees) {
            Some(rank) => refuse!(
                "rank {rank} cannot see {}, where each rank of a sharded run writes its part of a checkpoint; \
                 put run_dir on a file system that all nodes share",
                dir.display()
            ),
            None => Ok(()),
        }
    }

    fn write(&mut self, requests: Requests, epoch_sums: Parts, is_exact: bool) -> Result<()> {
        let Requests { checkpoints, mut weights, labels, mut removals, .. } = requests;
        weights.retain(|name| !checkpoints.contains(name));
        removals.retain(|name| !checkpoints.contains(name) && !weights.contains(name));
        // A resumed run only rewinds its logs, so they must never be behind a checkpoint.
        self.run.flush_loggers()?;

        let mut snapshots = self.snapshots(weights, &labels, None, false);
        let (mut tensor_sink, mut shard) = (TensorSink::default(), None);
        if !checkpoints.is_empty() {
            let state = self.capture(epoch_sums, &mut tensor_sink)?;
            shard = self.split_off_shard(&mut tensor_sink)?;
            snapshots.extend(self.snapshots(checkpoints, &labels, Some(state), is_exact));
        }
        if let Some(writer) = &mut self.writer {
            if self.run.ctx.mesh.is_first() {
                writer.start(Save {
                    snapshots,
                    tensor_sink,
                    shard,
                    removals: removals.into_iter().collect(),
                })?;
            } else if let Some(shard) = shard {
                writer.start_shard(shard)?;
            }
        }
        self.run.ctx.timeline.lap(Activity::Checkpoint);
        Ok(())
    }

    /// A collective in a sharded run.
    fn split_off_shard(&self, tensor_sink: &mut TensorSink) -> Result<Option<Shard>> {
        let Some(writer) = self.writer.as_ref().filter(|_| self.run.is_sharded()) else { return Ok(None) };
        let mesh = &self.run.ctx.mesh;
        let folder = if mesh.is_first() { writer.store.stage_shards()? } else { Default::default() };
        let (folder, tensor_sink) = (mesh.broadcast(folder)?, tensor_sink.take_optimizer_states());
        Ok(Some(Shard { folder, rank: mesh.place.rank, ranks: mesh.size(), tensor_sink }))
    }

    /// The weights that earned the score for which `name` is saved, if the model no longer has them.
    fn scored_weights(&self, name: &str, label: Option<&Label>) -> Option<&Model> {
        let metric = label.and_then(|label| label.score.as_ref()).map(|(monitor, _)| monitor.name());
        let validated = self.validated.as_ref().filter(|_| metric.is_some() || name == BEST)?;
        validated.weights_behind(metric, &self.run.ctx.model)
    }

    /// One snapshot for the names that need other weights than the model has, and one for the rest.
    fn snapshots(
        &self,
        names: BTreeSet<String>,
        labels: &BTreeMap<String, Label>,
        run: Option<RunState>,
        is_exact: bool,
    ) -> Vec<Snapshot> {
        let ctx = &self.run.ctx;
        let weights_of = |name: &String| self.scored_weights(name, labels.get(name));
        let (scored, plain): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| weights_of(name).is_some());
        let snapshot = |names: Vec<String>| {
            let (scored, is_resumable) = (weights_of(&names[0]), run.is_some());
            let evaluated = (scored.is_none() && !is_resumable).then(|| ctx.model_to_evaluate());
            let model = scored.or(evaluated.as_ref()).unwrap_or(&ctx.model);
            let training = scored.filter(|_| is_resumable).map(|_| &ctx.model);
            let mut omitted = model.omitted();
            omitted.retain(|path, _| training.is_none_or(|training| training.omits(path)));
            let tensors = |model: &Model| {
                model
                    .saved_tensors()
                    .into_iter()
                    .filter(|tensor| !omitted.contains_key(&tensor.name))
                    .collect()
            };
            let (weights, training_weights) = (tensors(model), training.map(tensors));
            let record = Record {
                version: None,
                sequence: 0,
                labels: names
                    .iter()
                    .filter_map(|name| Some((name.clone(), labels.get(name)?.clone())))
                    .collect(),
                names,
                supersedes: Vec::new(),
                is_exact,
                progress: ctx.progress.clone(),
                run: run.clone(),
                scalars: BTreeMap::new(),
                pytorch: Default::default(),
                omitted,
            };
            Snapshot { record, weights, training_weights }
        };
        [scored, plain].into_iter().filter(|names| !names.is_empty()).map(snapshot).collect()
    }

    fn capture(&mut self, epoch_sums: Parts, tensor_sink: &mut TensorSink) -> Result<RunState> {
        let callbacks = self.run.capture_callbacks(tensor_sink)?;
        let ctx = &self.run.ctx;
        let phases = || ctx.phases.iter().map(|phase| phase.save(ctx.model.layout(), tensor_sink)).collect();
        let mut phases: Vec<SavedPhase> = guard_hook(|| "saving a schedule".to_owned(), phases)?;
        if self.run.is_sharded() {
            phases.iter_mut().try_for_each(|phase| phase.list_shards(&ctx.mesh))?;
        }
        // The caller's request has done its work once the run has stopped, and nobody could withdraw it.
        let is_spent = matches!(ctx.stopped, Some(StopReason::Requested(_)));
        let mut stop_requests = self.stop_requests.clone();
        stop_requests.retain(|request| !is_spent || request.owner.as_deref() != Some(CALLER));
        Ok(RunState {
            seed: ctx.options.seed,
            training_data: self.feed.loader.size(),
            frozen: ctx.model.layout().frozen_paths(),
            phases,
            callbacks,
            metrics: ctx.metrics.clone(),
            epoch_sums,
            stop_request: stop_requests.first().map(|request| request.reason.clone()),
            epoch_has_started: self.flags.epoch_has_started,
            has_validated: self.flags.has_validated,
            validated_at: self.validated_at,
            planned_steps: Some(self.plan().planned_steps(&ctx.progress)),
            settings: Some(self.present_settings()),
            constants: self.run.constants.clone(),
            listeners: Some(ctx.current_hook.keys.clone()),
            overrides: Some(ctx.overrides.clone()),
            stop_requests: Some(stop_requests),
            unfinished: self.unfinished.clone(),
        })
    }
}

impl Run<'_> {
    fn capture_callbacks(&mut self, tensor_sink: &mut TensorSink) -> Result<BTreeMap<String, SavedState>> {
        let (mut saved, keys) = (BTreeMap::new(), self.state_keys());
        let callbacks = listeners(self.task.hooks(), &mut self.trainer.callbacks);
        for (index, (key, callback)) in keys.into_iter().zip(callbacks).enumerate() {
            self.ctx.current_hook.enter(index, "on_save_checkpoint");
            let save = |callback: &mut dyn Callback| callback.on_save_checkpoint(&mut self.ctx);
            if let Some(state) = call_hook(callback, "on_save_checkpoint", save)? {
                saved.insert(key.clone(), tensor_sink.keep(&state_prefix(&key), state));
            }
        }
        self.ctx.current_hook.leave();
        Ok(saved)
    }

    /// A callback may have settled on its name only in `setup`.
    pub(super) fn state_keys(&mut self) -> Vec<String> {
        keys_of(listeners(self.task.hooks(), &mut self.trainer.callbacks).map(|callback| callback.name()))
    }
}

pub(super) fn state_prefix(key: &str) -> String {
    format!("callback/{key}/state")
}
