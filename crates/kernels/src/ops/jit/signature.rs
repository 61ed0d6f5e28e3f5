//! A call's tensors, and all else about its arguments that a function could branch on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::{slice, vec};

use burn::backend::DispatchTensor;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::kind::{Autodiff, Basic};
use burn::tensor::{Bool, DType, Device, GradientCheckpointingStrategy, Int, Tensor};
use fulmen_autodiff::internal::{Erased, erase, is_tracked, typed};

use super::input::{InputMapper, JitInput};

#[doc(hidden)]
pub trait Constant: Basic + Autodiff {}

impl Constant for Int {}
impl Constant for Bool {}

pub(super) struct Signature {
    hasher: DefaultHasher,
    device: Device,
    can_replay: bool,
    /// The module's tensors and then the input's, without autodiff.
    values: Vec<DispatchTensor>,
    strategies: Vec<Option<GradientCheckpointingStrategy>>,
    /// Those that want a gradient, by their place in `values`.
    tracked: Vec<(usize, Erased)>,
    flags: Vec<bool>,
}

impl Signature {
    /// There is none if a tensor is quantized or on another device.
    pub(super) fn of(module: &impl Module, input: &impl JitInput) -> Option<Self> {
        let mut signature = Self::on(input.device()?.without_autodiff());
        // burn prints a parameter as its id, and a plain field as its value.
        format!("{module:?}").hash(&mut signature.hasher);
        module.visit(&mut signature);
        input.clone().map_inputs(&mut signature);
        signature.can_replay.then_some(signature)
    }

    /// Of another module on the same device.
    pub(super) fn of_module(&self, module: &impl Module) -> Self {
        let mut signature = Self::on(self.device.clone());
        module.visit(&mut signature);
        signature
    }

    fn on(device: Device) -> Self {
        let (values, strategies, tracked, flags) = Default::default();
        Self { hasher: DefaultHasher::new(), device, can_replay: true, values, strategies, tracked, flags }
    }

    pub(super) fn key(&self, more: impl Hash) -> u64 {
        let mut hasher = self.hasher.clone();
        (more, &self.flags).hash(&mut hasher);
        hasher.finish()
    }

    /// The values, and the tracked tensors.
    pub(super) fn into_tensors(self) -> (Vec<DispatchTensor>, Vec<(usize, Erased)>) {
        (self.values, self.tracked)
    }

    fn add<const D: usize, K: Basic + Autodiff>(&mut self, tensor: Tensor<D, K>) {
        let (strategy, values) = (tensor.gradient_checkpointing_strategy(), tensor.without_autodiff());
        (values.dims(), values.dtype(), strategy.map(|it| it as u8)).hash(&mut self.hasher);
        self.can_replay &= values.device() == self.device && !matches!(values.dtype(), DType::QFloat(_));
        self.strategies.push(strategy);
        self.values.push(values.into_dispatch());
    }

    fn add_float<const D: usize>(&mut self, tensor: Tensor<D>) {
        let tensor = erase(tensor);
        let is_tracked = is_tracked(&tensor);
        is_tracked.hash(&mut self.hasher);
        self.tracked.extend(is_tracked.then(|| (self.values.len(), tensor.clone())));
        self.add(typed::<D>(tensor));
    }
}

impl InputMapper for Signature {
    fn float<const D: usize>(&mut self, tensor: Tensor<D>) -> Tensor<D> {
        self.add_float(tensor.clone());
        tensor
    }

    fn constant<const D: usize, K: Constant>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        self.add(tensor.clone());
        tensor
    }

    fn length(&mut self, length: usize) {
        length.hash(&mut self.hasher);
    }
}

impl ModuleVisitor for Signature {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        // A module does not print its adapters.
        param.id.hash(&mut self.hasher);
        self.add_float(param.base());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.base());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.base());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push(flag.is_enabled());
    }
}

/// Replaces each tensor with an empty one, whose autodiff is that of its counterpart in a [`Signature`].
pub(super) struct Placeholders<'a> {
    signature: &'a Signature,
    flags: slice::Iter<'a, bool>,
    /// The values of each, and the leaf if it is tracked.
    made: Vec<(DispatchTensor, Option<Erased>)>,
}

impl<'a> Placeholders<'a> {
    pub(super) fn like(signature: &'a Signature) -> Self {
        Self { signature, flags: signature.flags.iter(), made: Vec::new() }
    }

    pub(super) fn into_made(self) -> vec::IntoIter<(DispatchTensor, Option<Erased>)> {
        self.made.into_iter()
    }

    fn replace<const D: usize, K: Basic + Autodiff>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        let values = Tensor::<D, K>::empty(tensor.shape(), (&self.signature.device, tensor.dtype()));
        let strategy = self.signature.strategies[self.made.len()];
        self.made.push((values.clone().into_dispatch(), None));
        strategy
            .into_iter()
            .fold(values, |it, strategy| it.autodiff().with_gradient_checkpointing_strategy(strategy))
    }
}

impl InputMapper for Placeholders<'_> {
    fn float<const D: usize>(&mut self, tensor: Tensor<D>) -> Tensor<D> {
        let (place, placeholder) = (self.made.len(), self.replace(tensor));
        if self.signature.tracked.binary_search_by_key(&place, |it| it.0).is_err() {
            return placeholder;
        }
        let leaf = placeholder.require_grad();
        self.made[place].1 = Some(erase(leaf.clone()));
        leaf
    }

    fn constant<const D: usize, K: Constant>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        self.replace(tensor)
    }
}

impl ModuleMapper for Placeholders<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| self.float(tensor))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|tensor| self.replace(tensor))
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        param.map(|tensor| self.replace(tensor))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag.with_value(*self.flags.next().expect("the copy has the same flags"))
    }
}
