//! Weights or gradients, apart from their model.

use std::sync::Arc;

use burn::tensor::{Device, Tensor};

use super::{Layout, Parameter};
use crate::error::{Result, refuse};
use crate::precision::widen;
use crate::suggest::suggest;

/// One flattened tensor for some or all of a model's [`Parameter`]s, on the device and without
/// autodiff. 16-bit values are widened to f32. Cloning shares the storage.
#[derive(Clone)]
#[doc(alias("gradients", "state_dict"))]
pub struct Tensors {
    pub(crate) layout: Arc<Layout>,
    pub(crate) values: Vec<Option<Tensor<1>>>,
    /// If these are one rank's shard of the gradients: for each parameter, whether another rank has it.
    pub(crate) is_remote: Option<Arc<[bool]>>,
}

impl Tensors {
    pub(crate) fn empty(layout: Arc<Layout>) -> Self {
        Self { values: vec![None; layout.parameters.len()], layout, is_remote: None }
    }

    /// The tensors that are present, in the model's order.
    pub fn iter(&self) -> impl Iterator<Item = (&Parameter, &Tensor<1>)> {
        self.layout
            .parameters
            .iter()
            .zip(&self.values)
            .filter_map(|(parameter, value)| Some((parameter, value.as_ref()?)))
    }

    /// The tensor of the parameter at `path`.
    pub fn get(&self, path: &str) -> Option<&Tensor<1>> {
        self.values[self.layout.index_of(path)?].as_ref()
    }

    /// Sets the tensor of the parameter at `path`, on the device of the one that it replaces. In a rank's
    /// share of the gradients, another rank's parameter is left to that rank.
    pub fn set(&mut self, path: &str, tensor: Tensor<1>) -> Result<()> {
        let Some(index) = self.layout.index_of(path) else {
            refuse!("the model has no parameter `{path}`; {}", suggest(path, self.layout.prefixes()));
        };
        let (expected, [given]) = (self.layout.parameters[index].elements(), tensor.dims());
        if given != expected {
            refuse!("`{path}` has {expected} elements, but a tensor of {given} was given for it");
        }
        if self.is_remote.as_ref().is_none_or(|is_remote| !is_remote[index]) {
            let device = self.values[index].as_ref().unwrap_or(&tensor).device();
            self.values[index] = Some(tensor.without_autodiff().to_device(&device));
        }
        Ok(())
    }

    /// Replaces each tensor by `change` of it, which must keep its length.
    pub fn update(&mut self, mut change: impl FnMut(&Parameter, Tensor<1>) -> Tensor<1>) {
        for (parameter, value) in self.layout.parameters.iter().zip(&mut self.values) {
            *value = value.take().map(|tensor| change(parameter, tensor));
        }
    }

    /// Partial sums of the squares on `device`, in the model's order, unless there are no tensors. A shard
    /// has zeros for other ranks' parameters, so that the total does not depend on which rank owns which.
    pub(crate) fn squares(&self, device: &Device) -> Option<Tensor<1>> {
        // Flex sums longer tensors in parallel, in an order that varies.
        const LONGEST_ORDERED_SUM: usize = 1 << 21;
        let mut sums = Vec::new();
        for (parameter, value) in self.layout.parameters.iter().zip(&self.values) {
            match value {
                Some(tensor) => {
                    let chunks = tensor.clone().split(LONGEST_ORDERED_SUM, 0).into_iter();
                    sums.extend(chunks.map(|chunk| chunk.square().sum().to_device(device)));
                }
                None if self.is_remote.is_some() => {
                    sums.push(Tensor::zeros([parameter.elements().div_ceil(LONGEST_ORDERED_SUM)], device));
                }
                None => {}
            }
        }
        (!sums.is_empty()).then(|| Tensor::cat(sums, 0))
    }

    pub(crate) fn into_present(self) -> impl Iterator<Item = (usize, Tensor<1>)> {
        self.values.into_iter().enumerate().filter_map(|(index, value)| Some((index, value?)))
    }

    /// The parameters whose tensors are present.
    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.values.len()).filter(|&index| self.values[index].is_some())
    }

    pub(crate) fn take(&mut self, indices: &[usize]) -> Vec<Tensor<1>> {
        indices.iter().map(|&index| self.values[index].take().expect("the tensor is present")).collect()
    }

    pub(crate) fn put(&mut self, indices: &[usize], tensors: Vec<Tensor<1>>) {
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
            total.add(index, tensor.to_device(device));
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
        others.into_present().for_each(|(index, tensor)| self.add(index, tensor));
    }

    pub(crate) fn add(&mut self, index: usize, tensor: Tensor<1>) {
        let value = &mut self.values[index];
        *value = Some(match value.take() {
            Some(sum) => sum + tensor,
            None => tensor,
        });
    }

    /// The path of the first tensor that holds a NaN or an infinity. It waits for the device.
    pub(crate) fn first_non_finite(&self) -> Option<&str> {
        let is_finite = |tensor: &Tensor<1>| tensor.clone().is_finite().all().into_scalar::<bool>();
        self.iter().find(|(_, tensor)| !is_finite(tensor)).map(|(parameter, _)| parameter.path())
    }
}
