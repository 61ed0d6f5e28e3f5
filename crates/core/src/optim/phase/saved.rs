//! A phase in a checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use burn::optim::{StateSink, StateSource};
use burn::store::bridge;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::{BuiltGroup, Phase};
use crate::comm::Mesh;
use crate::model::{Layout, Model};
use crate::precision::LossScale;
use crate::state::{SavedState, TensorSink, TensorSource};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedPhase {
    pub(crate) name: String,
    updates: u64,
    pub(crate) forced_factor: Option<f64>,
    loss_scale: Option<LossScale>,
    schedules: Vec<Option<SavedState>>,
    /// The key of each of those that has state. The first release saved none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    schedule_keys: Vec<String>,
    /// The optimizer of each parameter that has state.
    optimizers: BTreeMap<String, String>,
    /// After a sharded run, the rank whose file has that state.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shards: BTreeMap<String, usize>,
    /// Whether the states' tensors are flattened, as `fsdp` keeps them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_flat: bool,
}

impl SavedPhase {
    /// Turns the list of this rank's states into that of all ranks'. A collective.
    pub(crate) fn list_shards(&mut self, mesh: &Mesh) -> crate::error::Result<()> {
        for (rank, theirs) in mesh.gather(std::mem::take(&mut self.optimizers))?.into_iter().enumerate() {
            self.shards.extend(theirs.keys().map(|path| (path.clone(), rank)));
            self.optimizers.extend(theirs);
        }
        Ok(())
    }

    /// Notes that all of these states are in the file of `rank`.
    pub(crate) fn assign_to_shard(&mut self, rank: usize) {
        self.shards = self.optimizers.keys().map(|path| (path.clone(), rank)).collect();
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = usize> {
        self.shards.values().copied()
    }
}

impl Phase {
    pub(crate) fn save(&self, model: &Model, tensor_sink: &mut TensorSink) -> Result<SavedPhase> {
        let (layout, mut optimizers) = (model.layout(), BTreeMap::new());
        for ((parameter, state), group) in layout.parameters.iter().zip(&self.states).zip(&self.membership) {
            let (Some(state), Some(group)) = (state.clone(), group) else { continue };
            let BuiltGroup { rule, optimizer, .. } = &self.groups[*group];
            optimizers.insert(parameter.path().to_owned(), (*rule).to_owned());
            let (optimizer, prefix) = (optimizer.clone(), self.state_prefix(parameter.path()));
            tensor_sink.defer(move |sink: &mut StateSink| optimizer.state_flatten(&prefix, &state, sink));
        }
        let (mut schedules, mut schedule_keys) = (Vec::new(), Vec::new());
        for (index, schedule) in self.schedules.iter().enumerate() {
            let state = schedule.save()?.map(|state| tensor_sink.keep(&self.schedule_prefix(index), state));
            schedule_keys.extend(state.is_some().then(|| schedule.state_key()));
            schedules.push(state);
        }
        Ok(SavedPhase {
            name: self.name.clone(),
            updates: self.updates,
            forced_factor: self.forced_factor,
            loss_scale: self.loss_scale,
            schedules,
            schedule_keys,
            optimizers,
            shards: BTreeMap::new(),
            is_flat: model.part().is_some(),
        })
    }

    /// Restores all but the parameters' states and a hook's rate, and names the schedules that are gone.
    pub(crate) fn load(
        &mut self,
        saved: &SavedPhase,
        tensor_source: &TensorSource,
        layout: &Layout,
    ) -> Result<Vec<String>> {
        for (path, rule) in &saved.optimizers {
            if let (_, Some(group)) = self.find(path, layout)? {
                ensure!(group.rule == rule, "`{path}` was trained with {rule}, and now has {}", group.rule);
            }
        }
        self.updates = saved.updates;
        self.loss_scale = self.loss_scale.map(|initial| saved.loss_scale.unwrap_or(initial));
        let states: Vec<_> = saved
            .schedules
            .iter()
            .enumerate()
            .filter_map(|(index, state)| Some((index, state.as_ref()?)))
            .collect();
        let owners = match &saved.schedule_keys[..] {
            [] => self.owners_by_position(states.iter().map(|(index, _)| *index))?,
            keys => self.owners_by_key(keys),
        };
        let mut gone = Vec::new();
        for (nth, ((index, state), owner)) in states.into_iter().zip(owners).enumerate() {
            let state = tensor_source.state(&self.schedule_prefix(index), state);
            if let Some(schedule) = owner.and_then(|owner| self.schedules.get_mut(owner)) {
                schedule.load(&state)?;
                if schedule.save()?.is_some() {
                    continue;
                }
            }
            gone.push(
                saved.schedule_keys.get(nth).cloned().unwrap_or_else(|| format!("number {}", index + 1)),
            );
        }
        Ok(gone)
    }

    fn owners_by_key(&self, keys: &[String]) -> Vec<Option<usize>> {
        let mut free: Vec<_> = self.schedules.iter().map(|schedule| Some(schedule.state_key())).collect();
        let mut take = |key: &String| {
            let index = free.iter().position(|free| free.as_ref() == Some(key))?;
            free[index].take().map(|_| index)
        };
        keys.iter().map(&mut take).collect()
    }

    /// Schedules without state may have come and gone around those that have some.
    fn owners_by_position(&self, saved: impl ExactSizeIterator<Item = usize>) -> Result<Vec<Option<usize>>> {
        let mut stateful = Vec::new();
        for (index, schedule) in self.schedules.iter().enumerate() {
            stateful.extend(schedule.save()?.map(|_| Some(index)));
        }
        Ok(if stateful.len() == saved.len() { stateful } else { saved.map(Some).collect() })
    }

    /// Restores the states that this rank keeps, out of those that were saved in `shard` or in none.
    pub(crate) fn load_states<'a>(
        &mut self,
        saved: &SavedPhase,
        (shard, tensor_source): (Option<usize>, &TensorSource),
        model: &Model,
        is_own: impl Fn(usize) -> bool,
        device_of: impl Fn(&str) -> &'a Device,
    ) -> Result<()> {
        let (layout, part) = (model.layout(), model.part());
        for (path, rule) in &saved.optimizers {
            let (index, Some(group)) = self.find(path, layout)? else { continue };
            let parameter = &layout.parameters[index];
            let range = part.filter(|_| model.is_sharded(index)).map(|part| part.range_of(parameter));
            if !is_own(index)
                || range.as_ref().is_some_and(Range::is_empty)
                || saved.shards.get(path).copied() != shard
            {
                continue;
            }
            let prefix = self.state_prefix(path);
            let mut source = StateSource::new(tensor_source.scalars_under(&prefix));
            for (name, tensor) in tensor_source.tensors_under(&prefix) {
                let shaped = || tensor.clone().reshaped(parameter.shape());
                let data = match range.clone() {
                    Some(range) => shaped()?.read(range)?,
                    None if saved.is_flat => bridge::into_data(shaped()?.whole())?,
                    None => bridge::into_data(tensor.whole())?,
                };
                source.insert_tensor(name.clone(), data);
            }
            let rank = Model::stored_shape(part, parameter).len();
            let state = group.optimizer.state_unflatten(rank, &prefix, &mut source, device_of(path));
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
