//! A model of which this rank holds a part. Its module then has placeholders, and the values lie beside it.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use burn::store::{bridge, burn_pack};
use burn::tensor::{DType, Tensor};
use fulmen_autodiff::internal::{Erased, Source, reshape};
use serde::{Deserialize, Serialize};

use super::flat::unflatten;
use super::splitter::{Selection, Splitter};
use super::{AnyModule, Model, Parameter, Part, Tensors};
use crate::error::{Error, Result, raise};
use crate::precision::widen;

/// Which values of the weights to gather.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Variant {
    /// Those that a hook has given for evaluation, where there are any.
    pub(crate) is_for_evaluation: bool,
    /// In the type that steps compute in, and not the one that they are kept in.
    pub(crate) is_cast: bool,
}

/// Gets whole weights from the ranks' shards. One rank may call it alone.
pub(crate) trait Gatherer: Send + Sync {
    /// It changes whenever the values do.
    fn version(&self, variant: Variant) -> u64;

    fn gather(&self, variant: Variant, parameter: usize) -> Result<Tensor<1>>;
}

#[derive(Clone)]
pub(crate) struct Shards {
    pub(crate) part: Part,
    /// For each parameter. There is none for a buffer, which is whole, or for an empty range.
    pub(crate) values: Vec<Option<Tensor<1>>>,
    pub(super) lora_scales: Arc<BTreeMap<String, f32>>,
    pub(super) gatherer: Option<Arc<dyn Gatherer>>,
    pub(super) is_for_evaluation: bool,
}

impl Model {
    pub(crate) fn shards(&self) -> Option<&Shards> {
        self.shards.as_ref()
    }

    /// Gives `splitter` whatever it has not seen of `module`, and takes all its shards.
    pub(crate) fn sharded(module: &dyn AnyModule, mut splitter: Splitter) -> Result<Self> {
        let mut model = Self::new(module, splitter.dtype);
        splitter.select(Selection::Remaining(model.layout.clone()));
        let module = model.take().split(&mut splitter).training_copy();
        let (part, values) = (splitter.part, splitter.finish(&model.layout)?);
        let lora_scales = Arc::new(module.translation().lora_scales());
        model.shards = Some(Shards { part, values, lora_scales, gatherer: None, is_for_evaluation: false });
        model.module = Some(module);
        Ok(model)
    }

    pub(crate) fn gather_with(&mut self, gatherer: Arc<dyn Gatherer>) {
        self.view.take();
        self.shards.iter_mut().for_each(|shards| shards.gatherer = Some(gatherer.clone()));
    }

    /// For a copy that has been given the weights for evaluation, so that it gathers those.
    pub(crate) fn mark_for_evaluation(&mut self) {
        self.shards.iter_mut().for_each(|shards| shards.is_for_evaluation = true);
    }

    pub(crate) fn is_sharded(&self, index: usize) -> bool {
        self.shards.is_some() && self.layout.parameters[index].is_shardable()
    }

    /// The shape in which [`rewrite`](Self::rewrite) shows a parameter.
    pub(crate) fn stored_shape(part: Option<Part>, parameter: &Parameter) -> Vec<usize> {
        match part.filter(|_| parameter.is_shardable()) {
            Some(part) => vec![part.range_of(parameter).len()],
            None => parameter.shape.clone(),
        }
    }

    pub(crate) fn part(&self) -> Option<Part> {
        self.shards.as_ref().map(|shards| shards.part)
    }

    /// Where the parameter at `path` gets its value, if it is sharded. `dtype` is its placeholder's.
    pub(super) fn source(&self, path: &str, dtype: DType) -> Option<Arc<dyn Source>> {
        let index = self.layout.index_of(path).filter(|&index| self.is_sharded(index))?;
        let (shards, parameter) = (self.shards.as_ref()?, &self.layout.parameters[index]);
        let variant =
            Variant { is_for_evaluation: shards.is_for_evaluation, is_cast: dtype != parameter.dtype };
        let gatherer = shards.gatherer.clone().expect("the engine has set it");
        Some(Arc::new(Gathered {
            version: gatherer.version(variant),
            gatherer,
            variant,
            index,
            layout: self.layout.clone(),
        }))
    }

    /// Puts an intercept before each parameter but those that have a reparameterization, since those do not nest.
    pub(crate) fn intercept(&mut self) {
        self.module = Some(self.take().intercepted(&|path, dtype| self.source(path, dtype?)));
    }

    /// Goes back to the module of an earlier [`shared`](Self::shared) view.
    pub(crate) fn revert_to(&mut self, mut earlier: Self) {
        self.module = Some(earlier.take());
    }

    /// Replaces each LoRA adapter of a sharded model. It drops any other reparameterization, so it comes first.
    pub(crate) fn intercept_adapters(&mut self) {
        if let Some(scales) =
            self.shards.as_ref().map(|it| it.lora_scales.clone()).filter(|all| !all.is_empty())
        {
            self.module = Some(
                self.take().with_adapters_intercepted(&scales, &|path, dtype| self.source(path, dtype?)),
            );
        }
    }

    /// Each leaf that gets a gradient through an intercept, with its parameter.
    pub(crate) fn intercepted_leaves(&self) -> Vec<(Erased, usize)> {
        let ids: HashSet<_> = self.module().intercepts().into_iter().map(|(id, _)| id).collect();
        let slots = self.module().leaves().into_iter().zip(&self.layout.slots);
        slots.filter_map(|((id, leaf), &index)| Some((leaf.filter(|_| ids.contains(&id))?, index))).collect()
    }

    /// The same copy, which gathers each sharded weight at every use.
    pub(crate) fn gathering(mut self) -> Self {
        if self.shards.is_some() {
            self.intercept_adapters();
            self.intercept();
        }
        self
    }

    /// The module as a hook sees it, which gathers a sharded weight at its first use and keeps it.
    pub(crate) fn view(&self) -> &dyn AnyModule {
        let source_at = |slot: usize| {
            let parameter = &self.layout.parameters[self.layout.slots[slot]];
            self.source(parameter.path(), parameter.dtype)
        };
        match self.shards {
            Some(_) => self.view.get_or_init(|| self.module().shared_copy().lazily(&source_at)).as_ref(),
            None => self.module(),
        }
    }

    fn gather(&self, index: usize) -> Result<Tensor<1>> {
        let shards = self.shards.as_ref().expect("the parameter is sharded");
        let variant = Variant { is_for_evaluation: shards.is_for_evaluation, is_cast: false };
        shards.gatherer.as_ref().expect("the engine has set it").gather(variant, index)
    }

    /// The whole value of every float tensor.
    pub(crate) fn whole_tensors(&self) -> Result<Tensors> {
        let mut tensors = self
            .tensors_at(|index| self.layout.parameters[index].dtype.is_float() && !self.is_sharded(index));
        for index in (0..tensors.values.len()).filter(|&index| self.is_sharded(index)) {
            tensors.values[index] = Some(widen(self.gather(index)?));
        }
        tensors.part = None;
        Ok(tensors)
    }

    /// Makes the model whole.
    pub(crate) fn unshard(&mut self) -> Result<()> {
        if self.shards.is_none() {
            return Ok(());
        }
        let layout = self.layout.clone();
        let whole = (0..layout.parameters.len())
            .map(|index| self.is_sharded(index).then(|| self.gather(index)).transpose());
        let whole = whole.collect::<Result<Vec<_>>>()?;
        self.shards = None;
        self.rewrite(&|index| whole[index].is_some(), &mut |index, _| {
            unflatten(whole[index].clone().expect("it is wanted"), &layout.parameters[index].shape)
        });
        Ok(())
    }

    /// This rank's shards under burn-store's names, flattened.
    pub(crate) fn saved_shards(&self) -> Vec<burn_pack::Tensor> {
        let values = self.shards.iter().flat_map(|shards| self.layout.parameters.iter().zip(&shards.values));
        let of_paths = values.flat_map(|(parameter, shard)| parameter.paths.iter().zip(shard.iter().cycle()));
        of_paths.map(|(path, shard)| bridge::from_tensor(shard, path.clone(), None)).collect()
    }

    /// The whole shape of each of those.
    pub(crate) fn sharded_shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let sharded = self.layout.parameters.iter().filter(|it| self.shards.is_some() && it.is_shardable());
        sharded.flat_map(|it| it.paths.iter().map(|path| (path.clone(), it.shape.clone()))).collect()
    }
}

struct Gathered {
    gatherer: Arc<dyn Gatherer>,
    variant: Variant,
    version: u64,
    index: usize,
    layout: Arc<super::Layout>,
}

impl Source for Gathered {
    fn read(&self) -> Erased {
        let parameter = &self.layout.parameters[self.index];
        if self.gatherer.version(self.variant) != self.version {
            raise(Error::Config(format!(
                "`{}` has changed since this copy of the sharded model was made; take a new copy, or keep one \
                 with `materialize`",
                parameter.path()
            )));
        }
        let whole = self.gatherer.gather(self.variant, self.index).unwrap_or_else(|error| raise(error));
        reshape(whole, parameter.shape.clone().into())
    }
}

impl fmt::Debug for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the shards of `{}`", self.layout.parameters[self.index].path())
    }
}
