//! Weights or gradients, apart from their model.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::{Layout, Parameter};
use crate::error::{Result, refuse};
use crate::suggest;

/// One flattened tensor for some or all of a model's [`Parameter`]s, on the device and without
/// autodiff. 16-bit values are widened to f32. Cloning shares the storage.
#[derive(Clone)]
pub struct Tensors {
    pub(crate) layout: Arc<Layout>,
    pub(crate) values: Vec<Option<Tensor<1>>>,
}

impl Tensors {
    pub(crate) fn empty(layout: Arc<Layout>) -> Self {
        Self { values: vec![None; layout.parameters.len()], layout }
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

    /// Sets the tensor of the parameter at `path`.
    pub fn set(&mut self, path: &str, tensor: Tensor<1>) -> Result<()> {
        let Some(index) = self.layout.index_of(path) else {
            refuse!("the model has no parameter `{path}`; {}", suggest(path, self.layout.prefixes()));
        };
        let (expected, [given]) = (self.layout.parameters[index].elements(), tensor.dims());
        if given != expected {
            refuse!("`{path}` has {expected} elements, but a tensor of {given} was given for it");
        }
        self.values[index] = Some(tensor.without_autodiff());
        Ok(())
    }

    /// Replaces each tensor by `change` of it, which must keep its length.
    pub fn update(&mut self, mut change: impl FnMut(&Parameter, Tensor<1>) -> Tensor<1>) {
        for (parameter, value) in self.layout.parameters.iter().zip(&mut self.values) {
            *value = value.take().map(|tensor| change(parameter, tensor));
        }
    }

    /// The Euclidean norm of all the tensors together, summed in a fixed order, unless there are none.
    pub fn norm(&self) -> Option<Tensor<1>> {
        // Flex sums longer tensors in parallel, in an order that varies.
        const LONGEST_ORDERED_SUM: usize = 1 << 21;
        let chunks = self.iter().flat_map(|(_, tensor)| tensor.clone().split(LONGEST_ORDERED_SUM, 0));
        let sums: Vec<_> = chunks.map(|chunk| chunk.square().sum()).collect();
        (!sums.is_empty()).then(|| Tensor::cat(sums, 0).sum().sqrt())
    }

    pub(crate) fn into_present(self) -> impl Iterator<Item = (usize, Tensor<1>)> {
        self.values.into_iter().enumerate().filter_map(|(index, value)| Some((index, value?)))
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
