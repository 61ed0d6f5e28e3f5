//! Reads and changes the model's weights for the loop and its hooks, whether or not they are sharded.

use super::Engine;
use super::initial_model::splitter_for;
use crate::Tensors;
use crate::error::Result;
use crate::model::{AnyModule, Model};

/// A sharded model of up to so many bytes is returned whole, unless `gather_model` says otherwise.
const LARGEST_GATHERED_MODEL: usize = 64 << 20;

impl Engine {
    /// Every change to a weight goes through this. For a sharded model it is a collective, and `change` must make none.
    pub(crate) fn change_weights<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let Some(sharded) = self.sharded.clone() else { return Ok(change(self)) };
        sharded.withdraw()?;
        let (base, outcome) = (self.model.base(), change(self));
        sharded.publish(&mut self.model);
        // A weight may have changed in one rank's part alone, and all must agree on what checkpoints leave out.
        if !base.is_empty() {
            let now = self.model.base();
            let changed = Vec::from_iter(base.keys().filter(|path| !now.contains_key(*path)).cloned());
            self.model.remove_from_base(self.mesh.gather(changed)?.concat());
        }
        Ok(outcome)
    }

    /// Returns `weights` as this rank is to keep them.
    pub(crate) fn evaluate_with(&self, weights: Option<Tensors>) -> Result<Option<Tensors>> {
        let Some(sharded) = &self.sharded else { return Ok(weights) };
        let own = weights.map(|weights| weights.in_part(self.model.part()).into_owned());
        sharded.publish_for_evaluation(own.clone()).map(|()| own)
    }

    /// A hook's `module` with values in place of any placeholders.
    pub(crate) fn whole_module(&self, module: Box<dyn AnyModule>) -> Box<dyn AnyModule> {
        match &self.sharded {
            Some(_) if !module.intercepts().is_empty() => module.materialized(),
            _ => module,
        }
    }

    /// Places or shards a hook's `module` as the model is.
    pub(crate) fn model_from(&self, module: Box<dyn AnyModule>) -> Result<Model> {
        let dtype = self.options.precision.weight_dtype();
        let Some(part) = self.model.part() else {
            return Ok(Model::new(self.executor.place(module, &self.devices).as_ref(), dtype));
        };
        let mut splitter = splitter_for(module.as_ref(), part, dtype, &self.devices[0], false)?;
        Model::sharded(module.split(&mut splitter).as_ref(), splitter)
    }

    /// All ranks' shares of `tensors` together. A collective, unless they are whole.
    pub(crate) fn gather(&self, tensors: &Tensors) -> Result<Tensors> {
        let (mut whole, parameters) = (tensors.clone(), &tensors.layout.parameters);
        if !tensors.is_partial() {
            return Ok(whole);
        }
        let own = tensors.indices().filter(|&index| !parameters[index].is_buffer());
        let mut present = self.mesh.gather(own.collect::<Vec<_>>())?.concat();
        present.sort_unstable();
        present.dedup();
        (whole.is_remote, whole.part) = (None, None);
        whole.finish_deferred();
        let Some(sharded) = &self.sharded else {
            whole.fill_with_zeros(&present, |_| self.device());
            return whole.exchange(&present, |list| self.group.all_reduce_list(list)).map(|()| whole);
        };
        let shards =
            present.iter().map(|&index| (parameters[index].elements(), whole.values[index].take())).collect();
        let gathered =
            sharded.sharding().gather(shards, (self.device(), burn::tensor::DType::F32), &self.group)?;
        whole.put(&present, gathered);
        Ok(whole)
    }

    /// Makes a sharded model whole at the end of a `fit`, if that is wanted. A collective.
    pub(crate) fn gather_result(&mut self) -> Result<()> {
        let bytes: usize = self.model.layout().parameters.iter().map(crate::Parameter::bytes).sum();
        if self.sharded.is_some() && self.options.gather_model.unwrap_or(bytes <= LARGEST_GATHERED_MODEL) {
            self.model.unshard()?;
        }
        Ok(())
    }
}
