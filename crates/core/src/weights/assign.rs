//! Puts tensors into a module's slots.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId, Parameter};
use burn::store::{bridge, burn_pack};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Device, Int, Tensor};

use super::slots::has_mappers;

/// What goes into one slot, in its saved shape.
pub(super) struct Value {
    pub(super) tensor: burn_pack::Tensor,
    /// Whether the first use of the same tied weight gets this value too.
    pub(super) is_shared: bool,
}

/// `values` has an entry for each slot. Lazy ones are read at their first use.
pub(super) fn assign<M: Module>(module: M, values: Vec<Option<Value>>, is_lazy: bool) -> Result<M, String> {
    let mut assign = Assign { values: values.into_iter(), is_lazy, tied: HashMap::new(), failure: None };
    let module = module.map(&mut assign);
    assign.failure.map_or(Ok(module), Err)
}

struct Assign {
    values: std::vec::IntoIter<Option<Value>>,
    is_lazy: bool,
    /// The tensors made so far, so that all uses of a tied weight share one.
    tied: HashMap<ParamId, Box<dyn Any>>,
    failure: Option<String>,
}

fn read<const D: usize, K: Basic>(value: burn_pack::Tensor, device: &Device) -> Result<Tensor<D, K>, String> {
    let (name, dtype) = (value.name.clone(), value.dtype);
    let data = bridge::into_data(value).map_err(|cause| format!("cannot read `{name}`: {cause}"))?;
    Ok(Tensor::from_data(data, (device, dtype)))
}

impl Assign {
    fn eagerly<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
        value: Option<burn_pack::Tensor>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let id = param.id;
        match value.map(|value| read(value, &param.lazy_device())) {
            Some(Ok(tensor)) => return param.transform_for_load(tensor, id),
            Some(Err(failure)) => _ = self.failure.get_or_insert(failure),
            None => {}
        }
        param
    }
}

fn lazily<const D: usize>(param: Param<Tensor<D>>, value: burn_pack::Tensor) -> Param<Tensor<D>> {
    let (id, device, shape) = (param.id, param.lazy_device(), value.shape.clone());
    // burn tells whether a parameter is frozen only once it has a value.
    let stand_in = param.transform_for_load(Tensor::zeros([1; D], &device), id);
    let is_trainable = stand_in.valid().train().is_require_grad();
    let load = move |device: &Device, wants_gradient| {
        let tensor: Tensor<D> = read(value, device).unwrap_or_else(|failure| panic!("{failure}"));
        if wants_gradient { tensor.require_grad() } else { tensor }
    };
    Param::uninitialized(id, load, device, is_trainable, shape)
}

impl ModuleMapper for Assign {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(Value { tensor: value, is_shared }) = self.values.next().flatten() else { return param };
        // A new lazy parameter could not be given the old one's mappers.
        if has_mappers(&param) {
            return self.eagerly(param, Some(value));
        }
        let twin = self.tied.get(&param.id).and_then(|twin| twin.downcast_ref::<Param<Tensor<D>>>());
        if let Some(twin) = twin.filter(|twin| is_shared && twin.lazy_shape() == value.shape) {
            return twin.clone();
        }
        let loaded = if self.is_lazy { lazily(param, value) } else { self.eagerly(param, Some(value)) };
        if is_shared {
            self.tied.insert(loaded.id, Box::new(loaded.clone()));
        }
        loaded
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let value = self.values.next().flatten().map(|value| value.tensor);
        self.eagerly(param, value)
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        let value = self.values.next().flatten().map(|value| value.tensor);
        self.eagerly(param, value)
    }
}
