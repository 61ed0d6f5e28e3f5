//! The engine's part of a checkpoint: the optimizers' state, the gradient sync's, and that of independent ranks.

use std::collections::BTreeSet;

use super::{Engine, RankState};
use crate::checkpoint::{Checkpoint, RunState, SavedSync, Writers};
use crate::error::{Result, guard_hook};
use crate::optim::SavedPhase;
use crate::state::{SavedState, TensorSink, TensorSource};
use crate::{Progress, State, Tensors};

const SYNC_PREFIX: &str = "gradient_sync/state";

/// The fields of a [`RunState`] that the engine fills.
pub(crate) struct SavedEngine {
    pub(crate) phases: Vec<SavedPhase>,
    pub(crate) other_ranks: Vec<Vec<SavedPhase>>,
    pub(crate) gradient_sync: Option<SavedSync>,
}

fn rank_prefix(rank: usize) -> String {
    format!("rank/{rank}/")
}

impl Engine {
    /// The ranks that have a part of a checkpoint to write.
    pub(crate) fn checkpoint_writers(&self) -> Writers {
        match self.sync.rank_state() {
            RankState::Replicated => Writers::FirstRank,
            RankState::Sharded | RankState::Independent => Writers::EveryRank,
            RankState::FullySharded => Writers::EveryRankWithWeights,
        }
    }

    /// A collective, if every rank writes.
    pub(crate) fn save_state(&mut self, progress: &Progress, sink: &mut TensorSink) -> Result<SavedEngine> {
        let save = || self.phases.iter().map(|phase| phase.save(&self.model, sink)).collect();
        let mut phases: Vec<SavedPhase> = guard_hook(|| "saving a schedule".to_owned(), save)?;
        let mut other_ranks = Vec::new();
        match self.sync.rank_state() {
            RankState::Replicated | RankState::FullySharded => {}
            RankState::Sharded => phases.iter_mut().try_for_each(|phase| phase.list_shards(&self.mesh))?,
            RankState::Independent => {
                phases.iter_mut().for_each(|phase| phase.assign_to_shard(self.mesh.rank()));
                other_ranks = self.mesh.gather(phases.clone())?.split_off(1);
                self.save_own_weights(sink);
            }
        }
        let state = self.call_sync(progress, |sync, ctx| sync.save(ctx))?;
        let name = self.sync.name();
        let gradient_sync =
            state.map(|state| SavedSync { name: name.to_owned(), state: sink.keep(SYNC_PREFIX, state) });
        Ok(SavedEngine { phases, other_ranks, gradient_sync })
    }

    /// The checkpoint may come from any strategy and any number of ranks. A collective.
    pub(crate) fn load_state(
        &mut self,
        saved: &RunState,
        source: &TensorSource,
        checkpoint: &mut Checkpoint,
    ) -> anyhow::Result<()> {
        self.has_given_up_overlap = saved.has_given_up_overlap;
        // The checkpoint may have changed what is frozen.
        self.prepare_sync(checkpoint.progress())?;
        for (phase, saved) in self.phases.iter_mut().zip(&saved.phases) {
            for key in phase.load(saved, source, self.model.layout())? {
                self.mesh.warn(format_args!(
                    "the checkpoint has the state of a schedule `{key}`, which this run does not have"
                ));
            }
        }
        let other_ranks = self.usable_states(&saved.other_ranks);
        let own = self.mesh.rank().checked_sub(1).and_then(|index| other_ranks.get(index));
        self.load_optimizer_states(&saved.phases, None, source)?;
        // One shard at a time, so that no rank holds the whole state.
        let shards = saved.phases.iter().flat_map(SavedPhase::shards).chain(1..=other_ranks.len());
        for shard in shards.collect::<BTreeSet<_>>() {
            let tensors = checkpoint.shard(shard, &self.mesh)?;
            match own {
                None => {
                    self.load_optimizer_states(&saved.phases, Some(shard), &source.of_shard(tensors, ""))?
                }
                Some(phases) if shard == self.mesh.rank() => {
                    let source = source.of_shard(tensors, &rank_prefix(shard));
                    self.load_optimizer_states(phases, Some(shard), &source)?;
                    self.load_own_weights(&source)?;
                }
                Some(_) => {}
            }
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

    /// The saved states of the `other_ranks`, if this run has the same independent ranks.
    fn usable_states<'a>(&self, other_ranks: &'a [Vec<SavedPhase>]) -> &'a [Vec<SavedPhase>] {
        let ranks = other_ranks.len() + 1;
        if ranks == 1 || (ranks == self.mesh.size() && self.sync.rank_state() == RankState::Independent) {
            return other_ranks;
        }
        self.mesh.warn(format_args!(
            "the checkpoint has separate weights and optimizer state for each of {ranks} ranks; this run goes on \
             from rank 0's, and drops the others"
        ));
        &[]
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
            phase.load_states(saved, (shard, source), &self.model, is_own, device_of)?;
        }
        Ok(())
    }

    /// Rank 0's weights are the checkpoint's own, so it has none to add.
    fn save_own_weights(&self, sink: &mut TensorSink) {
        if !self.mesh.is_first() {
            let mut state = State::new(1, &()).expect("nothing is always valid");
            let weights = self
                .model
                .tensors(|parameter| parameter.dtype.is_float() && !self.model.omits(parameter.path()));
            weights.iter().for_each(|(parameter, tensor)| state.insert_tensor(parameter.path(), tensor));
            sink.keep_in_shard(&rank_prefix(self.mesh.rank()), state);
        }
    }

    fn load_own_weights(&mut self, source: &TensorSource) -> anyhow::Result<()> {
        let state = source.state(&rank_prefix(self.mesh.rank()), &SavedState::default());
        let mut weights = Tensors::empty(self.model.layout().clone());
        for path in state.tensors.keys() {
            weights.set(path, state.tensor(path, &self.devices[self.executor.device_of(path)].device)?)?;
        }
        self.model.set_tensors(&weights);
        Ok(())
    }
}
