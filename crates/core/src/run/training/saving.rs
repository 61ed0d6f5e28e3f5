//! Takes the run's state as one value, and hands it to the writer.

use std::collections::{BTreeMap, BTreeSet};

use burn::store::burn_pack;

use super::Training;
use super::validation::Validated;
use crate::checkpoint::{BEST, LAST, Record, RunState, SavedWeights, Snapshot, Writer, Writers};
use crate::current_hook::CALLER;
use crate::data::{Bookmarks, DataSize};
use crate::engine::SavedEngine;
use crate::error::Result;
use crate::metrics::Parts;
use crate::model::Model;
use crate::requests::{Label, Requests};
use crate::run::hooks::hook;
use crate::run::warn_on;
use crate::state::TensorSink;
use crate::{Activity, StopReason};

impl Training<'_> {
    /// Carries out the ranks' agreed requests. A collective.
    pub(super) fn save(&mut self, requests: Requests) -> Result<()> {
        self.save_as(requests, true)
    }

    fn save_as(&mut self, requests: Requests, is_exact: bool) -> Result<()> {
        if let Some(writer) = &mut self.writer {
            writer.poll()?;
        }
        self.announce_saves()?;
        let is_idle = !requests.saves() && requests.removals.is_empty();
        let has_diverged = matches!(self.run.ctx.stopped, Some(StopReason::Diverged(_)));
        if is_idle || has_diverged || !self.run.ctx.options.enable_checkpointing {
            return Ok(());
        }
        self.flags.is_saved |= requests.checkpoints.contains(LAST);
        let epoch_sums = self.epoch_values.merged(&self.run.ctx.engine.mesh)?;
        self.share_bookmarks()?;
        self.wait_for_writer()?;
        self.announce_saves()?;
        self.write(requests, epoch_sums, is_exact)
    }

    /// A collective.
    pub(super) fn share_bookmarks(&mut self) -> Result<()> {
        if let DataSize::Stream { .. } = self.feed.loader.size() {
            self.feed.bookmarks = self.run.mesh().merge(self.feed.bookmarks.clone(), Bookmarks::merge)?;
        }
        Ok(())
    }

    /// Saves what `on_fit_end` asked for. Its weights may no longer be training's, so `last` stays.
    pub(super) fn save_after_fit(&mut self) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let mut requests = ctx.engine.mesh.merge(std::mem::take(&mut ctx.requests), Requests::merge)?;
        requests.checkpoints.remove(LAST);
        self.save_as(requests, false)?;
        self.wait_for_writer()?;
        self.announce_saves()
    }

    /// Calls the hook for each checkpoint that has become complete. Only rank 0 has any.
    pub(super) fn announce_saves(&mut self) -> Result<()> {
        let completed =
            self.writer.as_mut().map(|writer| std::mem::take(&mut writer.completed)).unwrap_or_default();
        completed
            .iter()
            .try_for_each(|(name, progress)| hook!(self.run, on_checkpoint_complete, name, progress))
    }

    /// Saves what `on_exception` asked for, with no help from the other ranks.
    pub(super) fn save_after_error(&mut self) -> Result<()> {
        let mut requests = std::mem::take(&mut self.run.ctx.requests);
        // `last` is what a rerun continues from, so a doubtful state must not replace it.
        requests.checkpoints.remove(LAST);
        let writers = self.run.ctx.engine.checkpoint_writers();
        if writers == Writers::EveryRankWithWeights && requests.saves() {
            self.run.mesh().warn(format_args!(
                "nothing is saved after the error, since under `fsdp` that takes all ranks"
            ));
            return self.wait_for_writer_alone();
        }
        // A state that every rank must write a part of cannot be saved by one.
        if self.flags.is_mid_update || writers == Writers::EveryRank {
            requests.weights.append(&mut requests.checkpoints);
        }
        if requests.saves() {
            let epoch_sums = self.epoch_values.parts()?;
            warn_on(self.wait_for_writer_alone());
            warn_on(self.announce_saves());
            self.write(requests, epoch_sums, false)?;
        }
        self.wait_for_writer_alone()
    }

    /// A collective.
    pub(super) fn wait_for_writer(&mut self) -> Result<()> {
        self.flags.is_writing = false;
        self.writer.as_mut().map_or(Ok(()), Writer::wait)
    }

    pub(super) fn wait_for_writer_alone(&mut self) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), Writer::wait_alone)
    }

    fn write(&mut self, requests: Requests, epoch_sums: Parts, is_exact: bool) -> Result<()> {
        let Requests { checkpoints, mut weights, labels, mut removals, .. } = requests;
        weights.retain(|name| !checkpoints.contains(name));
        removals.retain(|name| !checkpoints.contains(name) && !weights.contains(name));
        // A resumed run only rewinds its logs, so they must never be behind a checkpoint.
        self.run.recorder.flush()?;

        let mut snapshots = self.snapshots(weights, &labels, None, false)?;
        let mut sink = TensorSink::default();
        if !checkpoints.is_empty() {
            let state = self.capture(epoch_sums, &mut sink)?;
            snapshots.extend(self.snapshots(checkpoints, &labels, Some(state), is_exact)?);
        }
        if let Some(writer) = &mut self.writer {
            writer.start(snapshots, sink, removals.into_iter().collect())?;
            self.flags.is_writing = true;
        }
        self.run.ctx.lap(Activity::Checkpoint);
        Ok(())
    }

    /// Whether the model no longer has the weights that earned the score for which `name` is saved.
    fn needs_scored_weights(&self, name: &str, label: Option<&Label>) -> bool {
        let metric = label.and_then(|label| label.score.as_ref()).map(|(monitor, _)| monitor.name());
        let validated = self.validated.as_ref().filter(|_| metric.is_some() || name == BEST);
        validated.is_some_and(|validated| validated.scored_other_weights(metric, &self.run.ctx.engine.model))
    }

    /// One snapshot for the names that need other weights than the model has, and one for the rest.
    pub(super) fn snapshots(
        &self,
        names: BTreeSet<String>,
        labels: &BTreeMap<String, Label>,
        run: Option<RunState>,
        is_exact: bool,
    ) -> Result<Vec<Snapshot>> {
        let ctx = &self.run.ctx;
        let mut split: (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| self.needs_scored_weights(name, labels.get(name)));
        // It depends on the names that a rank has logged, and all must write their shards of the same snapshots.
        if ctx.engine.model.part().is_some() {
            split = ctx.engine.mesh.broadcast(split)?;
        }
        let snapshot = |(names, scored): (Vec<String>, Option<&Model>)| {
            let is_resumable = run.is_some();
            let evaluated = (scored.is_none() && !is_resumable).then(|| ctx.model_to_evaluate());
            let model = scored.or(evaluated.as_ref()).unwrap_or(&ctx.engine.model);
            let training = scored.filter(|_| is_resumable).map(|_| &ctx.engine.model);
            let mut omitted = model.omitted();
            omitted.retain(|path, _| training.is_none_or(|training| training.omits(path)));
            // A hook's weights may differ from the base in one rank's part alone.
            if model.part().is_some() {
                let all = ctx.engine.mesh.gather(omitted.clone())?;
                omitted.retain(|path, _| all.iter().all(|theirs| theirs.contains_key(path)));
            }
            let kept = |all: Vec<burn_pack::Tensor>| {
                all.into_iter().filter(|it| !omitted.contains_key(&it.name)).collect()
            };
            let tensors = |model: &Model| SavedWeights {
                whole: kept(model.saved_tensors()),
                shards: kept(model.saved_shards()),
            };
            let (weights, training_weights) = (tensors(model), training.map(tensors));
            let record = Record {
                labels: names
                    .iter()
                    .filter_map(|name| Some((name.clone(), labels.get(name)?.clone())))
                    .collect(),
                names,
                is_exact,
                progress: ctx.progress.clone(),
                run: run.clone(),
                sharded: model.sharded_shapes(),
                omitted,
                ..Record::default()
            };
            Ok(Snapshot { record, weights, training_weights })
        };
        let (scored, plain) = split;
        [(scored, self.validated.as_ref().map(Validated::model)), (plain, None)]
            .into_iter()
            .filter(|(names, _)| !names.is_empty())
            .map(snapshot)
            .collect()
    }

    pub(super) fn capture(&mut self, epoch_sums: Parts, sink: &mut TensorSink) -> Result<RunState> {
        let ctx = &mut self.run.ctx;
        let callbacks = self.run.hooks.save(ctx, sink)?;
        let SavedEngine { phases, other_ranks, gradient_sync } =
            ctx.engine.save_state(&ctx.progress, sink)?;
        let ctx = &self.run.ctx;
        // Once the caller's own request has stopped the run it is dropped, since no hook could withdraw it on resume.
        let is_spent = matches!(ctx.stopped, Some(StopReason::Requested(_)));
        let mut stop_requests = self.stop_requests.clone();
        stop_requests.retain(|request| !is_spent || request.owner.as_deref() != Some(CALLER));
        Ok(RunState {
            seed: ctx.options.seed,
            training_data: self.feed.loader.size(),
            data_fingerprint: self.feed.loader.fingerprint.clone(),
            bookmarks: self.feed.bookmarks.clone(),
            frozen: ctx.engine.model.layout().frozen_paths(),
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
            gradient_sync,
            other_ranks,
            has_given_up_overlap: ctx.engine.has_given_up_overlap,
            halvings: Some(self.feed.halvings()).filter(|&halvings| halvings > 0),
        })
    }
}
