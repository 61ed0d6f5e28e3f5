//! The few things that the trainer does to a module, behind one object-safe trait.
//!
//! A *slot* is the index of a float tensor in visiting order. Tied weights have several.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::store::{ModuleSnapshot, burn_pack};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, FloatDType, Gradients, Tensor};
use fulmen_autodiff::internal::{Erased, Intercept, erase, intercepts, leaf, typed};

use super::borrow::borrowing;
use super::intercepts::{Attach, Lazily, Leaves, SourceAt, SourceOf, intercept_adapters};
use super::layout::Layout;
use super::norms::{self, Calls, Counter, Counters, Norm};
use super::place::{DeviceOf, ParamInfo, param_infos, place};
use super::splitter::{Splitter, obstacle};
use crate::error::Result;
use crate::precision::recast;
use crate::weights::{Fingerprints, Load, Translation, has_cloned_statistics};

/// Something in a module that can be frozen.
#[derive(Clone, Copy)]
pub(crate) enum Freezable {
    Tensor(usize),
    /// The training flag of a dropout or batch-norm layer, in visiting order.
    Flag(usize),
}

/// What a rewrite puts into the slots.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NewValues {
    /// Each gets an autodiff leaf of its own.
    Lasting,
    /// They share a leaf, since making one takes most of a rewrite's time.
    StandIns,
}

type Reader<'a> = &'a mut dyn FnMut(usize, &dyn Fn() -> BridgeTensor);
type Change<'a> = &'a mut dyn FnMut(usize, BridgeTensor) -> BridgeTensor;

pub(crate) trait AnyModule: Any + Send {
    /// A copy that shares this module's autodiff leaves and its batch-norm statistics.
    fn shared_copy(&self) -> Box<dyn AnyModule>;
    fn evaluation_copy(&self) -> Box<dyn AnyModule>;
    fn training_copy(&self) -> Box<dyn AnyModule>;
    fn moved_to(self: Box<Self>, device: &Device) -> Box<dyn AnyModule>;
    fn place(self: Box<Self>, device_of: DeviceOf<'_>) -> Box<dyn AnyModule>;
    fn borrowing(self: Box<Self>, device: &Device, foreign: &dyn Fn(usize) -> bool) -> Box<dyn AnyModule>;
    fn param_infos(&self) -> Vec<ParamInfo>;
    fn layout(&self) -> Layout;
    fn constants(&self) -> Fingerprints;
    fn norms(&self) -> Vec<Norm>;
    /// Notes each use of the parameters at these paths.
    fn counting(
        self: Box<Self>,
        calls: BTreeMap<String, Arc<Calls>>,
        source_of: SourceOf<'_>,
    ) -> Box<dyn AnyModule>;
    /// Gives each parameter without a reparameterization an [`Intercept`].
    fn intercepted(self: Box<Self>, source_of: SourceOf<'_>) -> Box<dyn AnyModule>;
    fn with_adapters_intercepted(
        self: Box<Self>,
        scales: &BTreeMap<String, f32>,
        source_of: SourceOf<'_>,
    ) -> Box<dyn AnyModule>;
    fn intercepts(&self) -> Vec<(ParamId, Intercept)>;
    fn materialized(self: Box<Self>) -> Box<dyn AnyModule>;
    /// Each slot's id, and its leaf if it gets a gradient.
    fn leaves(&self) -> Vec<(ParamId, Option<Erased>)>;
    fn lazily(self: Box<Self>, source_at: SourceAt<'_>) -> Box<dyn AnyModule>;
    fn split(self: Box<Self>, splitter: &mut Splitter) -> Box<dyn AnyModule>;
    fn obstacle_to_sharding(&self) -> Option<String>;
    fn debug_text(&self) -> String;
    fn updated_variances(&self) -> BTreeSet<String>;
    fn with_plain_variances(self: Box<Self>) -> Box<dyn AnyModule>;
    /// Offers each slot's value as it is stored, without autodiff.
    fn read_stored(&self, reader: Reader<'_>);
    /// Gives each slot's gradient.
    fn take_gradients(&self, found: &mut Gradients, sink: &mut dyn FnMut(usize, Erased));
    /// `change` sees and returns values without autodiff.
    fn rewritten(
        self: Box<Self>,
        wanted: &dyn Fn(usize) -> bool,
        values: NewValues,
        change: Change<'_>,
    ) -> Box<dyn AnyModule>;
    /// `convert` sees tensors of any rank as `Tensor<1>`, so it may only change their type, device and
    /// autodiff state.
    fn converted(self: Box<Self>, convert: &dyn Fn(usize, Tensor<1>) -> Tensor<1>) -> Box<dyn AnyModule>;
    fn with_trainable(self: Box<Self>, setting: &dyn Fn(Freezable) -> Option<bool>) -> Box<dyn AnyModule>;
    fn saved_tensors(&self) -> Vec<burn_pack::Tensor>;
    fn translation(&self) -> Translation;
    /// Lazily takes exactly these `tensors` from `file`, and keeps its own values for those in `kept`.
    fn loaded(
        self: Box<Self>,
        file: &Path,
        tensors: Vec<burn_pack::Tensor>,
        kept: &Fingerprints,
    ) -> Result<Box<dyn AnyModule>>;
}

impl<M: Module + 'static> AnyModule for M {
    fn shared_copy(&self) -> Box<dyn AnyModule> {
        Box::new(self.clone())
    }

    fn evaluation_copy(&self) -> Box<dyn AnyModule> {
        Box::new(self.valid())
    }

    fn training_copy(&self) -> Box<dyn AnyModule> {
        Box::new(self.valid().train())
    }

    fn moved_to(self: Box<Self>, device: &Device) -> Box<dyn AnyModule> {
        Box::new((*self).fork(device))
    }

    fn place(self: Box<Self>, device_of: DeviceOf<'_>) -> Box<dyn AnyModule> {
        Box::new(place(*self, device_of))
    }

    fn borrowing(self: Box<Self>, device: &Device, foreign: &dyn Fn(usize) -> bool) -> Box<dyn AnyModule> {
        Box::new(borrowing(*self, device, foreign))
    }

    fn param_infos(&self) -> Vec<ParamInfo> {
        param_infos(self)
    }

    fn layout(&self) -> Layout {
        Layout::of(self)
    }

    fn constants(&self) -> Fingerprints {
        super::constants::find(self)
    }

    fn norms(&self) -> Vec<Norm> {
        norms::find(self)
    }

    fn counting(
        self: Box<Self>,
        calls: BTreeMap<String, Arc<Calls>>,
        source_of: SourceOf<'_>,
    ) -> Box<dyn AnyModule> {
        Box::new((*self).apply_reparameterization(Counters { calls, source_of }))
    }

    fn intercepted(self: Box<Self>, source_of: SourceOf<'_>) -> Box<dyn AnyModule> {
        Box::new((*self).apply_reparameterization(Attach(source_of)))
    }

    fn with_adapters_intercepted(
        self: Box<Self>,
        scales: &BTreeMap<String, f32>,
        source_of: SourceOf<'_>,
    ) -> Box<dyn AnyModule> {
        Box::new(intercept_adapters(*self, scales, source_of))
    }

    fn intercepts(&self) -> Vec<(ParamId, Intercept)> {
        intercepts(self)
    }

    fn materialized(self: Box<Self>) -> Box<dyn AnyModule> {
        Box::new((*self).materialize())
    }

    fn leaves(&self) -> Vec<(ParamId, Option<Erased>)> {
        let mut leaves = Leaves::default();
        self.visit(&mut leaves);
        leaves.0
    }

    fn lazily(self: Box<Self>, source_at: SourceAt<'_>) -> Box<dyn AnyModule> {
        Box::new((*self).map(&mut Lazily { slot: 0, source_at }))
    }

    fn split(self: Box<Self>, splitter: &mut Splitter) -> Box<dyn AnyModule> {
        Box::new((*self).map(splitter))
    }

    fn obstacle_to_sharding(&self) -> Option<String> {
        obstacle(self)
    }

    fn debug_text(&self) -> String {
        format!("{self:?}")
    }

    fn updated_variances(&self) -> BTreeSet<String> {
        norms::updated_variances(self)
    }

    fn with_plain_variances(self: Box<Self>) -> Box<dyn AnyModule> {
        Box::new(norms::with_plain_variances(*self))
    }

    fn read_stored(&self, reader: Reader<'_>) {
        self.visit(&mut Read { slot: 0, reader });
    }

    fn take_gradients(&self, found: &mut Gradients, sink: &mut dyn FnMut(usize, Erased)) {
        self.visit(&mut TakeGradients { slot: 0, found, sink });
    }

    fn rewritten(
        mut self: Box<Self>,
        wanted: &dyn Fn(usize) -> bool,
        values: NewValues,
        change: Change<'_>,
    ) -> Box<dyn AnyModule> {
        *self = (*self).map(&mut Rewrite { slot: 0, wanted, values, change, stand_in: None });
        self
    }

    fn converted(self: Box<Self>, convert: &dyn Fn(usize, Tensor<1>) -> Tensor<1>) -> Box<dyn AnyModule> {
        Box::new((*self).map(&mut Convert { slot: 0, convert }))
    }

    fn with_trainable(self: Box<Self>, setting: &dyn Fn(Freezable) -> Option<bool>) -> Box<dyn AnyModule> {
        Box::new((*self).map(&mut SetTrainable { slot: 0, flag: 0, is_in_counter: false, setting }))
    }

    fn saved_tensors(&self) -> Vec<burn_pack::Tensor> {
        self.collect(None, None, false)
    }

    fn translation(&self) -> Translation {
        Translation::of(self.valid())
    }

    fn loaded(
        self: Box<Self>,
        file: &Path,
        tensors: Vec<burn_pack::Tensor>,
        kept: &Fingerprints,
    ) -> Result<Box<dyn AnyModule>> {
        let module = if has_cloned_statistics(&*self) { self.valid().train() } else { *self };
        Ok(Box::new(Load::of_checkpoint(file).lazy().apply(tensors, kept, module)?.model))
    }
}

fn next(counter: &mut usize) -> usize {
    *counter += 1;
    *counter - 1
}

struct Read<'a> {
    slot: usize,
    reader: Reader<'a>,
}

impl ModuleVisitor for Read<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        (self.reader)(next(&mut self.slot), &|| param.val().without_autodiff().into_bridge());
    }
}

struct TakeGradients<'a> {
    slot: usize,
    found: &'a mut Gradients,
    sink: &'a mut dyn FnMut(usize, Erased),
}

impl ModuleVisitor for TakeGradients<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let slot = next(&mut self.slot);
        // A borrowed weight that no stage has used must not be copied now.
        if param.is_initialized()
            && let Some(gradient) = param.grad_remove(self.found)
        {
            (self.sink)(slot, erase(gradient));
        }
    }
}

struct Rewrite<'a, 'b> {
    slot: usize,
    wanted: &'a dyn Fn(usize) -> bool,
    values: NewValues,
    change: Change<'b>,
    stand_in: Option<Erased>,
}

impl ModuleMapper for Rewrite<'_, '_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let slot = next(&mut self.slot);
        if !(self.wanted)(slot) {
            return param;
        }
        param.map(|old| {
            let (is_trainable, checkpointing) =
                (old.is_require_grad(), old.gradient_checkpointing_strategy());
            let new = Tensor::from_bridge((self.change)(slot, old.without_autodiff().into_bridge()));
            let fits = |it: &&Erased| {
                (it.is_require_grad(), it.gradient_checkpointing_strategy()) == (is_trainable, checkpointing)
            };
            let new = self
                .stand_in
                .iter()
                .find(fits)
                .cloned()
                .unwrap_or_else(|| leaf(new, checkpointing, is_trainable));
            if self.values == NewValues::StandIns {
                self.stand_in.get_or_insert_with(|| new.clone());
            }
            typed(new)
        })
    }
}

struct Convert<'a> {
    slot: usize,
    convert: &'a dyn Fn(usize, Tensor<1>) -> Tensor<1>,
}

impl ModuleMapper for Convert<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let slot = next(&mut self.slot);
        param.map(|old| {
            Tensor::from_bridge((self.convert)(slot, Tensor::from_bridge(old.into_bridge())).into_bridge())
        })
    }
}

/// A copy in evaluation mode, with its floats in `dtype`.
pub(crate) fn evaluation_copy_in(module: &dyn AnyModule, dtype: FloatDType) -> Box<dyn AnyModule> {
    module.evaluation_copy().converted(&|_, tensor| recast(tensor, dtype))
}

struct SetTrainable<'a> {
    slot: usize,
    flag: usize,
    is_in_counter: bool,
    setting: &'a dyn Fn(Freezable) -> Option<bool>,
}

impl ModuleMapper for SetTrainable<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_in_counter = Counter::is_entered(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match (self.setting)(Freezable::Tensor(next(&mut self.slot))) {
            Some(on) if on != param.is_require_grad() => param.set_require_grad(on),
            _ => param,
        }
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        if self.is_in_counter {
            return flag;
        }
        match (self.setting)(Freezable::Flag(next(&mut self.flag))) {
            Some(on) => flag.with_value(on),
            None => flag,
        }
    }
}
