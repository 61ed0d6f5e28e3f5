//! What passes from one stage to the next.

use std::any::Any;

use burn::tensor::{Bool, Device, Int, Tensor};

use crate::model::detach_to;

/// Tensors of any kind, and tuples, `Vec`s and `Option`s of them. Gradients flow back through every
/// float tensor. For a struct of your own, call `cross` on each of its tensors.
#[doc(alias = "activations")]
pub trait Carry: Clone + Send + 'static {
    /// The same value, on the other side of `border`.
    #[must_use]
    fn cross(self, border: &mut Border) -> Self;
}

/// The boundary between two stages.
#[doc(alias("stage_boundary", "split_point"))]
pub struct Border<'a> {
    /// The device to move to. There is none when the tensors are only being listed.
    destination: Option<&'a Device>,
    wants_gradients: bool,
    /// A tensor that is at the destination already is left as it is.
    keeps_history: bool,
    floats: Vec<Tensor<1>>,
}

impl<const D: usize> Carry for Tensor<D> {
    fn cross(self, border: &mut Border) -> Self {
        let shape = self.shape();
        // An empty tensor has no gradient, and burn cannot reshape one.
        if shape.num_elements() == 0 {
            return border.destination.into_iter().fold(self, detach_to);
        }
        let Some(device) = border.destination else {
            border.floats.push(self.clone().reshape([shape.num_elements()]));
            return self;
        };
        if border.keeps_history && self.device() == *device && self.is_autodiff() == device.is_autodiff() {
            return self;
        }
        let flat = detach_to(self.without_autodiff().reshape([shape.num_elements()]), device);
        if !border.wants_gradients {
            return flat.reshape(shape);
        }
        border.floats.push_mut(flat.require_grad()).clone().reshape(shape)
    }
}

macro_rules! without_gradients {
    ($($kind:ty)*) => {$(
        impl<const D: usize> Carry for Tensor<D, $kind> {
            fn cross(self, border: &mut Border) -> Self {
                border.destination.into_iter().fold(self, detach_to)
            }
        }
    )*};
}
without_gradients!(Int Bool);

impl<T: Carry> Carry for Option<T> {
    fn cross(self, border: &mut Border) -> Self {
        self.map(|value| value.cross(border))
    }
}

impl<T: Carry> Carry for Vec<T> {
    fn cross(self, border: &mut Border) -> Self {
        self.into_iter().map(|value| value.cross(border)).collect()
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Carry),*> Carry for ($($part,)*) {
            fn cross(self, border: &mut Border) -> Self {
                ($(self.$index.cross(border),)*)
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

/// A [`Carry`] without its type.
pub(crate) struct Activations(Box<dyn AnyCarry>);

trait AnyCarry: Any + Send {
    fn crossed(&self, border: &mut Border) -> Activations;
}

impl<T: Carry> AnyCarry for T {
    fn crossed(&self, border: &mut Border) -> Activations {
        Activations::new(self.clone().cross(border))
    }
}

impl Activations {
    pub(super) fn new(value: impl Carry) -> Self {
        Self(Box::new(value))
    }

    pub(crate) fn open<T: 'static>(self) -> Option<T> {
        (self.0 as Box<dyn Any>).downcast().ok().map(|value| *value)
    }

    /// A copy on `device` with no history, and the leaves that its gradients will reach.
    pub(crate) fn enter(&self, device: &Device, wants_gradients: bool) -> (Self, Vec<Tensor<1>>) {
        let mut border =
            Border { destination: Some(device), wants_gradients, keeps_history: false, floats: Vec::new() };
        (self.0.crossed(&mut border), border.floats)
    }

    /// The same on `device`. burn's dropout and batch norm train only on an input that is on a training device.
    pub(crate) fn on(&self, device: &Device) -> Self {
        self.0.crossed(&mut Border {
            destination: Some(device),
            wants_gradients: false,
            keeps_history: true,
            floats: Vec::new(),
        })
    }

    /// Its float tensors with their history, in the order of the leaves.
    pub(crate) fn floats(&self) -> Vec<Tensor<1>> {
        let mut border =
            Border { destination: None, wants_gradients: false, keeps_history: false, floats: Vec::new() };
        self.0.crossed(&mut border);
        border.floats
    }
}
