//! What goes into and comes out of a recomputed block.

use burn::tensor::Tensor;

use crate::erased::{Erased, erase, typed};

/// A float tensor, or several in a pair, a triple, a `Vec` or an `Option`.
pub trait Activations: Clone + Send + 'static {
    #[doc(hidden)]
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self;
}

pub(crate) fn list(activations: &impl Activations) -> Vec<Erased> {
    let mut found = Vec::new();
    activations.clone().map_tensors(&mut |tensor| found.push_mut(tensor).clone());
    found
}

impl<const D: usize> Activations for Tensor<D> {
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self {
        typed(change(erase(self)))
    }
}

impl<A: Activations, B: Activations> Activations for (A, B) {
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change))
    }
}

impl<A: Activations, B: Activations, C: Activations> Activations for (A, B, C) {
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change), self.2.map_tensors(change))
    }
}

impl<A: Activations> Activations for Vec<A> {
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self {
        self.into_iter().map(|part| part.map_tensors(change)).collect()
    }
}

impl<A: Activations> Activations for Option<A> {
    fn map_tensors(self, change: &mut dyn FnMut(Erased) -> Erased) -> Self {
        self.map(|part| part.map_tensors(change))
    }
}
