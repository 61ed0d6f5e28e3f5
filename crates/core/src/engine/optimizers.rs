//! Builds the optimizers, and saves and restores their state and the gradient sync's.

use std::collections::{BTreeMap, BTreeSet};

use burn::tensor::FloatDType;

use super::{AnyTask, Engine, RankState};
use crate::checkpoint::{Checkpoint, RunState, SavedSync, Writers};
use crate::error::{Result, guard_hook};
use crate::optim::{Phase, SavedPhase};
use crate::precision::LossScale;
use crate::state::{TensorSink, TensorSource};
use crate::{Plan, Progress};

const SYNC_PREFIX: &str = "gradient_sync/state";

impl Engine {
    pub(crate) fn configure_optimizers(&mut self, task: &dyn AnyTask, plan: &Plan) -> Result<()> {
        let configure = || task.optimization(self.model.module(), plan);
        let optimization = guard_hook(|| "configure_optimizers".to_owned(), configure)?;
        let (layout, processor) = (self.model.layout(), &self.devices[0].processor);
        self.phases = Phase::all(optimization, layout, plan, &|settings| processor.fused_adam(settings))?;
        if self.options.precision.compute_dtype() == FloatDType::F16 {
            self.phases.iter_mut().for_each(|phase| phase.loss_scale = Some(LossScale::INITIAL));
        }
        self.mesh.require_agreement(|| {
            BTreeMap::from([
                ("the optimizers".to_owned(), self.describe_optimizers()),
                ("what is frozen".to_owned(), format!("{:?}", layout.frozen_paths())),
            ])
        })
    }

    pub(crate) fn describe_optimizers(&self) -> String {
        self.phases.iter().map(Phase::describe).collect::<Vec<_>>().join("; ")
    }

    /// Call it before the first update, once hooks have frozen what they will.
    pub(crate) fn prepare_sync(&mut self, progress: &Progress) -> Result<()> {
        self.call_sync(progress, |sync, ctx| sync.prepare(ctx))
    }

    /// The ranks that have a part of a checkpoint to write.
    pub(crate) fn checkpoint_writers(&self) -> Writers {
        if self.sync.rank_state() == RankState::Sharded { Writers::EveryRank } else { Writers::FirstRank }
    }

    /// Whether [`save_state`](Self::save_state) needs no other rank, and so works after a failure.
    pub(crate) fn can_save_alone(&self) -> bool {
        self.sync.rank_state() == RankState::Replicated
    }

    pub(crate) fn save_state(
        &mut self,
        progress: &Progress,
        sink: &mut TensorSink,
    ) -> Result<(Vec<SavedPhase>, Option<SavedSync>)> {
        let save = || self.phases.iter().map(|phase| phase.save(self.model.layout(), sink)).collect();
        let mut phases: Vec<SavedPhase> = guard_hook(|| "saving a schedule".to_owned(), save)?;
        if self.checkpoint_writers() == Writers::EveryRank {
            phases.iter_mut().try_for_each(|phase| phase.list_shards(&self.mesh))?;
        }
        let state = self.call_sync(progress, |sync, ctx| sync.save(ctx))?;
        let name = self.sync.name();
        Ok((
            phases,
            state.map(|state| SavedSync { name: name.to_owned(), state: sink.keep(SYNC_PREFIX, state) }),
        ))
    }

    /// The checkpoint may come from any strategy and any number of ranks. A collective.
    pub(crate) fn load_state(
        &mut self,
        saved: &RunState,
        source: &TensorSource,
        checkpoint: &mut Checkpoint,
    ) -> anyhow::Result<()> {
        // The checkpoint may have changed what is frozen.
        self.prepare_sync(checkpoint.progress())?;
        for (phase, saved) in self.phases.iter_mut().zip(&saved.phases) {
            for key in phase.load(saved, source, self.model.layout())? {
                self.mesh.warn(format_args!(
                    "the checkpoint has the state of a schedule `{key}`, which this run does not have"
                ));
            }
        }
        self.load_optimizer_states(&saved.phases, None, source)?;
        // One shard at a time, so that no rank holds the whole state.
        for shard in saved.phases.iter().flat_map(SavedPhase::shards).collect::<BTreeSet<_>>() {
            let source = source.with_tensors(checkpoint.shard(shard, &self.mesh)?);
            self.load_optimizer_states(&saved.phases, Some(shard), &source)?;
        }
        match &saved.gradient_sync {
            Some(SavedSync { name, state }) if name == self.sync.name() => {
                let state = source.state(SYNC_PREFIX, state);
                self.call_sync(checkpoint.progress(), |sync, ctx| sync.load(&state, ctx))?;
            }
            Some(SavedSync { name, .. }) => self.mesh.warn(format_args!(
                "the checkpoint has the state of a gradient sync `{name}`, which this run does not have"
            )),
            None => {}
        }
        Ok(())
    }

    fn load_optimizer_states(
        &mut self,
        saved: &[SavedPhase],
        shard: Option<usize>,
        source: &TensorSource,
    ) -> anyhow::Result<()> {
        let device_of = |path: &str| &self.devices[self.executor.device_of(path)].device;
        for (index, (phase, saved)) in self.phases.iter_mut().zip(saved).enumerate() {
            let is_own = |parameter| self.sync.keeps_optimizer_state(index, parameter);
            phase.load_states(saved, (shard, source), self.model.layout(), is_own, device_of)?;
        }
        Ok(())
    }
}
