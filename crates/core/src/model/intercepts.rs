//! Puts an [`Intercept`] before a copy's parameters, so that a step can gather them or report their gradients.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::module::{LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterizer};
use burn::tensor::{DType, Device, Tensor};
use fulmen_autodiff::internal::{Erased, Intercept, Source, erase, typed};

use super::place::detach_to;
use crate::weights::LORA_FACTORS;

/// Takes a parameter's path, and its type if it has a value.
pub(crate) type SourceOf<'a> = &'a dyn Fn(&str, Option<DType>) -> Option<Arc<dyn Source>>;

/// Takes a slot.
pub(crate) type SourceAt<'a> = &'a dyn Fn(usize) -> Option<Arc<dyn Source>>;

pub(super) struct Attach<'a>(pub(super) SourceOf<'a>);

impl Reparameterizer for Attach<'_> {
    type Reparam = Intercept;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Intercept>) {
        let source = (self.0)(path, param.is_initialized().then(|| param.dtype()));
        (param, Some(Intercept { source, adapter: None }))
    }
}

/// Only `materialize` removes an adapter. It is made cheap by giving the adapted weights one element meanwhile.
pub(super) fn intercept_adapters<M: Module>(
    module: M,
    scales: &BTreeMap<String, f32>,
    source_of: SourceOf<'_>,
) -> M {
    let mut adapters = Adapters { scales, source_of, path: Vec::new(), taken: HashMap::new() };
    module.map(&mut adapters).materialize().apply_reparameterization(adapters)
}

struct Adapters<'a> {
    scales: &'a BTreeMap<String, f32>,
    source_of: SourceOf<'a>,
    path: Vec<String>,
    taken: HashMap<String, Box<dyn Any>>,
}

impl Adapters<'_> {
    fn take<const D: usize>(&mut self, path: &str) -> Param<Tensor<D>> {
        *self.taken.remove(path).and_then(|param| param.downcast().ok()).expect("the mapper has taken it")
    }
}

impl ModuleMapper for Adapters<'_> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let path = self.path.join(".");
        if !self
            .scales
            .contains_key(LORA_FACTORS.iter().find_map(|factor| path.strip_suffix(factor)).unwrap_or(&path))
        {
            return param;
        }
        let stand_in =
            Param::initialized(param.id, Tensor::zeros([1; D], &param.lazy_device().without_autodiff()));
        self.taken.insert(path, Box::new(param));
        stand_in
    }
}

impl Reparameterizer for Adapters<'_> {
    type Reparam = Intercept;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Intercept>) {
        let Some(&scale) = self.scales.get(path) else { return (param, None) };
        let (base, [a, b]) =
            (self.take::<D>(path), LORA_FACTORS.map(|factor| self.take(&format!("{path}{factor}"))));
        let source = (self.source_of)(path, Some(base.dtype()));
        (base, Some(Intercept { source, adapter: Some(LoraAdapter { a, b, scale: scale.into() }) }))
    }
}

#[derive(Default)]
pub(super) struct Leaves(pub(super) Vec<(ParamId, Option<Erased>)>);

impl ModuleVisitor for Leaves {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push((param.id, param.is_require_grad().then(|| erase(param.base()))));
    }
}

/// Makes each slot that has a source read that at its first use, also one by a visitor, and keep the value.
pub(super) struct Lazily<'a> {
    pub(super) slot: usize,
    pub(super) source_at: SourceAt<'a>,
}

impl ModuleMapper for Lazily<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.slot += 1;
        let Some(source) = (self.source_at)(self.slot - 1) else { return param };
        let read = move |device: &Device, wants_gradient| {
            let value = detach_to(typed::<D>(source.read()), device);
            if wants_gradient { value.require_grad() } else { value }
        };
        Param::uninitialized(param.id, read, param.lazy_device(), param.is_require_grad(), param.lazy_shape())
    }
}
