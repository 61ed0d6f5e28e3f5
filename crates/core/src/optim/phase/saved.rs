//! A phase in a checkpoint.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use burn::optim::{StateSink, StateSource};
use burn::store::bridge;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::{BuiltGroup, Phase};
use crate::checkpoint::{Archive, SavedState, Stash};
use crate::model::Layout;
use crate::precision::LossScale;
use crate::run::Ranks;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedPhase {
    pub(crate) name: String,
    updates: u64,
    forced_factor: Option<f64>,
    loss_scale: Option<LossScale>,
    schedules: Vec<Option<SavedState>>,
    /// The optimizer of each parameter that has state.
    optimizers: BTreeMap<String, String>,
    /// After a sharded run, the rank whose file has that state.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shards: BTreeMap<String, usize>,
}

impl SavedPhase {
    /// Turns the list of this rank's states into that of all ranks'. A collective.
    pub(crate) fn list_shards(&mut self, ranks: &Ranks) -> crate::error::Result<()> {
        for (rank, theirs) in ranks.gather(std::mem::take(&mut self.optimizers))?.into_iter().enumerate() {
            self.shards.extend(theirs.keys().map(|path| (path.clone(), rank)));
            self.optimizers.extend(theirs);
        }
        Ok(())
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = usize> {
        self.shards.values().copied()
    }
}

impl Phase {
    pub(crate) fn save(&self, layout: &Layout, stash: &mut Stash) -> Result<SavedPhase> {
        let mut optimizers = BTreeMap::new();
        for ((parameter, state), group) in layout.parameters.iter().zip(&self.states).zip(&self.membership) {
            let (Some(state), Some(group)) = (state.clone(), group) else { continue };
            let BuiltGroup { rule, optimizer, .. } = &self.groups[*group];
            optimizers.insert(parameter.path().to_owned(), (*rule).to_owned());
            let (optimizer, prefix) = (optimizer.clone(), self.state_prefix(parameter.path()));
            stash.defer(move |sink: &mut StateSink| optimizer.state_flatten(&prefix, &state, sink));
        }
        let mut schedules = Vec::new();
        for (index, schedule) in self.schedules.iter().enumerate() {
            schedules.push(schedule.save()?.map(|state| stash.keep(&self.schedule_prefix(index), state)));
        }
        Ok(SavedPhase {
            name: self.name.clone(),
            updates: self.updates,
            forced_factor: self.forced_factor,
            loss_scale: self.loss_scale,
            schedules,
            optimizers,
            shards: BTreeMap::new(),
        })
    }

    /// Restores all but the parameters' states.
    pub(crate) fn load(&mut self, saved: &SavedPhase, archive: &Archive, layout: &Layout) -> Result<()> {
        for (path, rule) in &saved.optimizers {
            if let (_, Some(group)) = self.find(path, layout)? {
                ensure!(group.rule == rule, "`{path}` was trained with {rule}, and now has {}", group.rule);
            }
        }
        (self.updates, self.forced_factor) = (saved.updates, saved.forced_factor);
        self.loss_scale = self.loss_scale.map(|initial| saved.loss_scale.unwrap_or(initial));
        for (index, state) in saved.schedules.iter().enumerate() {
            let Some(state) = state else { continue };
            let state = archive.state(&self.schedule_prefix(index), state);
            let schedule = self.schedules.get_mut(index);
            schedule
                .with_context(|| format!("it has the state of a schedule {}, which is gone", index + 1))?
                .load(&state)?;
        }
        Ok(())
    }

    /// Restores the states that this rank keeps, out of those that were saved in `shard` or in none.
    pub(crate) fn load_states<'a>(
        &mut self,
        saved: &SavedPhase,
        (shard, archive): (Option<usize>, &Archive),
        layout: &Layout,
        home: impl Fn(&str) -> &'a Device,
    ) -> Result<()> {
        for (path, rule) in &saved.optimizers {
            let (index, Some(group)) = self.find(path, layout)? else { continue };
            let is_own = self.shards.as_ref().is_none_or(|shards| shards.is_own(index));
            if !is_own || saved.shards.get(path).copied() != shard {
                continue;
            }
            let prefix = self.state_prefix(path);
            let mut source = StateSource::new(archive.scalars_under(&prefix));
            for (name, tensor) in archive.tensors_under(&prefix) {
                source.insert_tensor(name.clone(), bridge::to_data(tensor)?);
            }
            let rank = layout.parameters[index].shape().len();
            let state = group.optimizer.state_unflatten(rank, &prefix, &mut source, home(path));
            self.states[index] =
                Some(state.with_context(|| format!("{rule} cannot read its state of `{path}`"))?);
        }
        Ok(())
    }

    /// A parameter's index, and its group if this phase updates it.
    fn find(&self, path: &str, layout: &Layout) -> Result<(usize, Option<&BuiltGroup>)> {
        let index = layout.index_of(path).with_context(|| format!("the model has no parameter `{path}`"))?;
        Ok((index, self.membership[index].map(|group| &self.groups[group])))
    }

    fn state_prefix(&self, path: &str) -> String {
        format!("optimizer/{}/{path}/state", self.name)
    }

    fn schedule_prefix(&self, index: usize) -> String {
        format!("schedule/{}/{index}/state", self.name)
    }
}
