//! Weights or gradients, apart from their model.

mod squares;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Device, FloatDType, Tensor};
use fulmen_autodiff::internal::{Erased, flat};

use super::{Layout, Parameter, Part};
use crate::error::{Result, refuse};
use crate::precision::widen;
use crate::suggest::suggest;
use crate::update_kernels::UpdateKernels;

/// One flattened tensor for some or all of a model's [`Parameter`]s, on the device and without
/// autodiff. 16-bit values are widened to f32. Cloning shares the storage.
///
/// Under `fsdp` it may hold this rank's shards: see [`range`](Self::range).
#[derive(Clone)]
#[doc(alias("gradients", "state_dict"))]
pub struct Tensors {
    pub(crate) layout: Arc<Layout>,
    /// With `deferred`, they may still have to be widened and scaled.
    pub(crate) values: Vec<Option<Tensor<1>>>,
    deferred: Option<Deferred>,
    /// If these are one rank's shard of the gradients: for each parameter, whether another rank has it.
    pub(crate) is_remote: Option<Arc<[bool]>>,
    /// If these are one rank's part of every weight. A part without elements has no tensor.
    pub(crate) part: Option<Part>,
}

/// What a fused optimizer does to the gradients in its own pass. It is done earlier only to those that are read.
#[derive(Clone)]
struct Deferred {
    kernels: Arc<dyn UpdateKernels>,
    scale: f64,
    /// The results for those that have been read since the last change.
    read: OnceLock<Box<[OnceLock<Tensor<1>>]>>,
}

impl Deferred {
    fn apply(&self, tensor: Tensor<1>) -> Tensor<1> {
        let is_wide = tensor.dtype() == DType::F32;
        let tensor =
            if is_wide { tensor } else { self.kernels.cast(vec![tensor], FloatDType::F32).remove(0) };
        if self.scale == 1.0 { tensor } else { tensor.mul_scalar(self.scale) }
    }
}

impl Tensors {
    pub(crate) fn empty(layout: Arc<Layout>) -> Self {
        Self {
            values: vec![None; layout.parameters.len()],
            layout,
            deferred: None,
            is_remote: None,
            part: None,
        }
    }

    /// Whether other ranks have the rest.
    pub(crate) fn is_partial(&self) -> bool {
        self.is_remote.is_some() || self.part.is_some()
    }

    pub(crate) fn is_shard(&self, parameter: &Parameter) -> bool {
        self.part.is_some() && parameter.is_shardable()
    }

    /// Which of the flattened parameter's elements its tensor here holds: all of them, unless it is a shard.
    pub fn range(&self, parameter: &Parameter) -> Range<usize> {
        self.part.map_or(0..parameter.elements(), |part| part.range_of(parameter))
    }

    /// The same values as a rank with this `part` holds them.
    pub(crate) fn in_part(&self, part: Option<Part>) -> Cow<'_, Self> {
        let Some(part) = part.filter(|_| self.part.is_none()) else {
            let has_no_shards = || self.iter().all(|(parameter, _)| !self.is_shard(parameter));
            assert!(
                self.part == part || has_no_shards(),
                "these are shards of another run; `gather` them there"
            );
            return Cow::Borrowed(self);
        };
        let mut own = Self { part: Some(part), ..Self::empty(self.layout.clone()) };
        for (index, tensor) in self.clone().into_present() {
            own.values[index] =
                if self.layout.parameters[index].is_shardable() { part.of(tensor) } else { Some(tensor) };
        }
        Cow::Owned(own)
    }

    /// Removes and returns those at `indices`.
    pub(crate) fn split_off(&mut self, indices: &[usize]) -> Self {
        self.apply_scale();
        let mut other = Self::empty(self.layout.clone());
        other.use_kernels(self.kernels());
        indices.iter().for_each(|&index| other.values[index] = self.values[index].take());
        other
    }

    /// Drops the tensors of the parameters that `is_kept` turns down.
    pub fn retain(&mut self, mut is_kept: impl FnMut(&Parameter) -> bool) {
        for (parameter, value) in self.layout.parameters.iter().zip(&mut self.values) {
            value.take_if(|_| !is_kept(parameter));
        }
    }

    /// Only while it is empty.
    pub(crate) fn use_kernels(&mut self, kernels: Option<Arc<dyn UpdateKernels>>) {
        let kernels = kernels.filter(|_| self.layout.suits_kernels());
        self.deferred = kernels.map(|kernels| Deferred { kernels, scale: 1.0, read: OnceLock::new() });
    }

    pub(crate) fn kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        self.deferred.as_ref().map(|deferred| deferred.kernels.clone())
    }

    pub(crate) fn has(&self, index: usize) -> bool {
        self.values[index].is_some()
    }

    pub(crate) fn at(&self, index: usize) -> Option<&Tensor<1>> {
        let stored = self.values[index].as_ref()?;
        let is_needed = |deferred: &&Deferred| deferred.scale != 1.0 || stored.dtype() == DType::BF16;
        let Some(deferred) = self.deferred.as_ref().filter(is_needed) else { return Some(stored) };
        let read = deferred.read.get_or_init(|| vec![OnceLock::new(); self.values.len()].into());
        Some(read[index].get_or_init(|| deferred.apply(stored.clone())))
    }

    /// Call it before storing a tensor.
    fn apply_scale(&mut self) {
        let Some(deferred) = &mut self.deferred else { return };
        deferred.read.take();
        if deferred.scale != 1.0 {
            self.values
                .iter_mut()
                .for_each(|value| *value = value.take().map(|tensor| deferred.apply(tensor)));
            deferred.scale = 1.0;
        }
    }

    /// Does the deferred work now.
    pub(crate) fn finish_deferred(&mut self) {
        self.update(|_, tensor| tensor);
    }

    pub(crate) fn scale(&mut self, factor: f64) {
        self.apply_scale();
        match &mut self.deferred {
            Some(deferred) => deferred.scale = factor,
            None => self.update(|_, tensor| tensor.mul_scalar(factor)),
        }
    }

    /// The tensors that are present, in the model's order.
    pub fn iter(&self) -> impl Iterator<Item = (&Parameter, &Tensor<1>)> {
        let parameters = self.layout.parameters.iter().enumerate();
        parameters.filter_map(|(index, parameter)| Some((parameter, self.at(index)?)))
    }

    /// The tensor of the parameter at `path`.
    pub fn get(&self, path: &str) -> Option<&Tensor<1>> {
        self.at(self.layout.index_of(path)?)
    }

    /// Sets the tensor of the parameter at `path`, on the device of the one that it replaces. In a rank's
    /// share of the gradients, another rank's parameter is left to that rank. Shards take either the whole
    /// tensor or this rank's part of it.
    pub fn set(&mut self, path: &str, tensor: Tensor<1>) -> Result<()> {
        let Some(index) = self.layout.index_of(path) else {
            refuse!("the model has no parameter `{path}`; {}", suggest(path, self.layout.prefixes()));
        };
        let parameter = &self.layout.parameters[index];
        let (expected, [given], tensor) = (parameter.elements(), tensor.dims(), tensor.without_autodiff());
        let own = match self.part {
            _ if given == self.range(parameter).len() => Some(tensor),
            Some(part) if given == expected => part.of(tensor),
            _ => refuse!("`{path}` has {expected} elements, but a tensor of {given} was given for it"),
        };
        if let Some(tensor) =
            own.filter(|_| self.is_remote.as_ref().is_none_or(|is_remote| !is_remote[index]))
        {
            let device = self.values[index].as_ref().unwrap_or(&tensor).device();
            self.put(&[index], vec![widen(tensor.to_device(&device))]);
        }
        Ok(())
    }

    /// Replaces each tensor by `change` of it, which must keep its length.
    pub fn update(&mut self, mut change: impl FnMut(&Parameter, Tensor<1>) -> Tensor<1>) {
        self.apply_scale();
        for index in 0..self.values.len() {
            if self.has(index) {
                let tensor = self.take_at(index);
                self.values[index] = Some(change(&self.layout.parameters[index], tensor));
            }
        }
    }

    pub(crate) fn into_present(mut self) -> impl Iterator<Item = (usize, Tensor<1>)> {
        Vec::from_iter(self.indices()).into_iter().map(move |index| (index, self.take_at(index)))
    }

    /// The parameters whose tensors are present.
    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.values.len()).filter(|&index| self.has(index))
    }

    /// The factor that the stored tensors still lack.
    pub(crate) fn deferred_scale(&self) -> f64 {
        self.deferred.as_ref().map_or(1.0, |deferred| deferred.scale)
    }

    /// Removes a tensor as it is stored.
    pub(crate) fn take_unscaled(&mut self, index: usize) -> Tensor<1> {
        self.deferred.iter_mut().for_each(|deferred| drop(deferred.read.take()));
        self.values[index].take().expect("the tensor is present")
    }

    pub(crate) fn take_at(&mut self, index: usize) -> Tensor<1> {
        let tensor = self.take_unscaled(index);
        self.deferred.iter().fold(tensor, |tensor, deferred| deferred.apply(tensor))
    }

    pub(crate) fn take(&mut self, indices: &[usize]) -> Vec<Tensor<1>> {
        indices.iter().map(|&index| self.take_at(index)).collect()
    }

    pub(crate) fn put(&mut self, indices: &[usize], tensors: Vec<Tensor<1>>) {
        self.apply_scale();
        indices.iter().zip(tensors).for_each(|(&index, tensor)| self.values[index] = Some(tensor));
    }

    /// Replaces the tensors at `indices` through `collective`, which is not called if there are none.
    pub(crate) fn exchange(
        &mut self,
        indices: &[usize],
        collective: impl FnOnce(&mut Vec<Tensor<1>>) -> Result<()>,
    ) -> Result<()> {
        let mut tensors = self.take(indices);
        if !tensors.is_empty() {
            collective(&mut tensors)?;
        }
        self.put(indices, tensors);
        Ok(())
    }

    /// Adds up the sums of a process's devices, in device order. The first is already where the parameters live.
    pub(crate) fn sum<'a>(mut sums: Vec<Self>, device_of: impl Fn(&str) -> &'a Device) -> Self {
        let mut total = sums.remove(0);
        // One tensor at a time, so that the first device never holds a second set.
        for (index, tensor) in sums.into_iter().flat_map(Self::into_present) {
            let device = device_of(total.layout.parameters[index].path());
            total.add(index, fulmen_fused::copy_to(tensor, device));
        }
        total
    }

    /// Gives zeros to those of `indices` that have no tensor.
    pub(crate) fn fill_with_zeros<'a>(&mut self, indices: &[usize], device_of: impl Fn(&str) -> &'a Device) {
        for &index in indices {
            let parameter = &self.layout.parameters[index];
            let zeros =
                || Tensor::zeros([parameter.elements()], (device_of(parameter.path()), parameter.dtype));
            self.values[index].get_or_insert_with(|| widen(zeros()));
        }
    }

    pub(crate) fn add_all(&mut self, others: Self) {
        self.add_each(others.into_present().collect());
    }

    pub(crate) fn add(&mut self, index: usize, tensor: Tensor<1>) {
        self.add_each(vec![(index, tensor)]);
    }

    /// Adds tensors of any shape to those at their indices.
    pub(crate) fn add_each(&mut self, terms: Vec<(usize, Erased)>) {
        if terms.is_empty() {
            return;
        }
        self.apply_scale();
        if let Some(deferred) = &self.deferred {
            return deferred.kernels.accumulate(&mut self.values, terms);
        }
        for (index, term) in terms {
            let earlier = self.values[index].take().into_iter();
            self.values[index] = Some(earlier.fold(widen(flat(term)), |term, sum| sum + term));
        }
    }

    /// The path of the first tensor that holds a NaN or an infinity. It waits for the device.
    pub(crate) fn first_non_finite(&self) -> Option<&str> {
        let is_finite = |tensor: Tensor<1>| tensor.is_finite().all().into_scalar::<bool>();
        // A clone reads one at a time, and keeps no widened copies.
        let (index, _) = self.clone().into_present().find(|(_, tensor)| !is_finite(tensor.clone()))?;
        Some(self.layout.parameters[index].path())
    }
}
