//! Turns a module into placeholders and this rank's shards, a tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::store::{bridge, burn_pack};
use burn::tensor::{Bool, DType, Device, FloatDType, Int, Tensor};
use fulmen_autodiff::internal::{erase, flat};

use super::flat::placeholder;
use super::{Layout, Part};
use crate::error::{Error, Result};
use crate::precision::recast;
use crate::weights::{Fingerprints, Pieces, fingerprint, has_mappers};

/// It draws or reads lazy weights in the order in which one device does.
pub(crate) struct Splitter {
    pub(super) part: Part,
    pub(super) dtype: FloatDType,
    device: Device,
    /// Of the whole tensors that have been split, if they are wanted.
    fingerprints: Option<Fingerprints>,
    by_path: HashMap<String, Option<Tensor<1>>>,
    /// The following last for one pass over the module.
    selection: Selection,
    first_paths: HashMap<ParamId, String>,
    path: Vec<String>,
    failure: Option<String>,
}

/// What a pass splits.
pub(crate) enum Selection {
    /// The tensors that are lazy or trainable. A buffer is neither, and nothing else shows one before it has a value.
    Evident,
    /// The lazy ones, of which only the shard is read.
    Saved(BTreeMap<String, Pieces>),
    /// Whatever is shardable and still whole.
    Remaining(Arc<Layout>),
}

impl Splitter {
    pub(crate) fn new(part: Part, dtype: FloatDType, device: Device, needs_fingerprints: bool) -> Self {
        Self {
            part,
            dtype,
            device,
            fingerprints: needs_fingerprints.then(Fingerprints::new),
            by_path: HashMap::new(),
            selection: Selection::Evident,
            first_paths: HashMap::new(),
            path: Vec::new(),
            failure: None,
        }
    }

    /// Starts a pass over the module.
    pub(crate) fn select(&mut self, selection: Selection) {
        (self.selection, self.first_paths) = (selection, HashMap::new());
    }

    /// The fingerprints of all `tensors`, of which those that have been split are placeholders by now. Later passes
    /// take none.
    pub(crate) fn take_fingerprints(&mut self, tensors: &[burn_pack::Tensor]) -> Result<Fingerprints> {
        self.require_success()?;
        let mut all = self.fingerprints.take().unwrap_or_default();
        for tensor in tensors.iter().filter(|it| !self.by_path.contains_key(&it.name)) {
            all.insert(tensor.name.clone(), fingerprint(tensor).map_err(Error::Config)?);
        }
        Ok(all)
    }

    /// Each parameter's shard.
    pub(super) fn finish(mut self, layout: &Layout) -> Result<Vec<Option<Tensor<1>>>> {
        self.require_success()?;
        Ok(layout.parameters.iter().map(|it| self.by_path.remove(it.path()).flatten()).collect())
    }

    pub(crate) fn require_success(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::Config(failure)))
    }

    fn shard<const D: usize>(
        &mut self,
        path: &str,
        param: &Param<Tensor<D>>,
    ) -> Result<Option<Tensor<1>>, String> {
        if let Selection::Saved(saved) = &self.selection
            && let Some(pieces) = saved.get(path)
        {
            let range = self.part.range(pieces.elements());
            let data = (!range.is_empty())
                .then(|| pieces.read(range))
                .transpose()
                .map_err(|cause| format!("{cause:#}"))?;
            return Ok(data.map(|data| Tensor::from_data(data, (&self.device, pieces.dtype()))));
        }
        let whole = param.base().without_autodiff();
        if !whole.dtype().is_float() || whole.dtype() == DType::F64 {
            let kind = if whole.dtype() == DType::F64 { "in f64" } else { "quantized" };
            return Err(format!(
                "`{path}` is {kind}, and `fsdp` shards only f32 and 16-bit weights; choose `ddp`"
            ));
        }
        if let Some(all) = &mut self.fingerprints {
            all.insert(path.to_owned(), fingerprint(&bridge::from_tensor(&whole, String::new(), None))?);
        }
        Ok(self.part.of(flat(erase(whole))).map(|shard| shard.to_device(&self.device)))
    }

    fn keep(&mut self, path: String, id: ParamId, shard: Option<Tensor<1>>) -> Result<(), String> {
        let (mut shard, first) =
            (shard.map(|it| recast(it, self.dtype)), self.first_paths.entry(id).or_insert(path.clone()));
        if *first != path {
            let [own, other] = [&shard, &self.by_path[first]].map(|it| it.as_ref().map(Tensor::to_data));
            if own.as_ref().map(|it| it.as_bytes()) != other.as_ref().map(|it| it.as_bytes()) {
                return Err(format!(
                    "`{first}` and `{path}` have one id and different values, and `fsdp` keeps one; give each its own"
                ));
            }
            shard.clone_from(&self.by_path[first]);
        }
        self.by_path.insert(path, shard);
        Ok(())
    }
}

impl ModuleMapper for Splitter {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (path, id, shape) = (self.path.join("."), param.id, param.lazy_shape());
        let is_selected = match &self.selection {
            Selection::Evident => {
                !param.is_initialized() || param.is_require_grad() || self.first_paths.contains_key(&id)
            }
            Selection::Saved(_) => !param.is_initialized(),
            Selection::Remaining(layout) => {
                let is_shardable =
                    layout.index_of(&path).is_some_and(|index| layout.parameters[index].is_shardable());
                is_shardable && !self.by_path.contains_key(&path)
            }
        };
        if !is_selected || shape.num_elements() == 0 || self.failure.is_some() {
            return param;
        }
        self.failure = self.shard(&path, &param).and_then(|shard| self.keep(path, id, shard)).err();
        let stand_in = |device| Tensor::from_bridge(placeholder(&shape, device, self.dtype.into()));
        match param.is_initialized() {
            true => param.map(|_| stand_in(&self.device)),
            false => param.clone().transform_for_load(stand_in(&param.lazy_device()), id),
        }
    }

    // These stay whole, but may draw random numbers too.
    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|tensor| tensor)
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        param.map(|tensor| tensor)
    }
}

/// Why the module cannot be sharded, if that shows without reading it.
pub(super) fn obstacle(module: &impl Module) -> Option<String> {
    let mut search = Obstacle::default();
    module.visit(&mut search);
    search.found
}

#[derive(Default)]
struct Obstacle {
    path: Vec<String>,
    found: Option<String>,
}

impl ModuleVisitor for Obstacle {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == "Reparameterization" && name != "lora" {
            let path = self.path.join(".");
            self.found.get_or_insert(format!(
                "`{path}` has the reparameterization `{name}`, and burn's do not nest"
            ));
        }
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if has_mappers(param) {
            let path = self.path.join(".");
            self.found.get_or_insert(format!(
                "`{path}` is saved in another layout than it is used in, as with `LinearLayout::Col`"
            ));
        }
    }
}
