//! What a replayed function takes besides its module.

use burn::tensor::{Bool, Device, Int, Tensor};

use super::signature::Constant;

/// A tensor of any kind, or several in a tuple of up to four, a `Vec` or an `Option`.
pub trait JitInput: Clone {
    #[doc(hidden)]
    fn map_inputs(self, mapper: &mut impl InputMapper) -> Self;

    /// That of its first tensor.
    #[doc(hidden)]
    fn device(&self) -> Option<Device>;
}

#[doc(hidden)]
pub trait InputMapper {
    fn float<const D: usize>(&mut self, tensor: Tensor<D>) -> Tensor<D>;
    fn constant<const D: usize, K: Constant>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K>;
    /// Of a `Vec` or an `Option`.
    fn length(&mut self, _length: usize) {}
}

macro_rules! tensor {
    ($tensor:ty, $method:ident) => {
        impl<const D: usize> JitInput for $tensor {
            fn map_inputs(self, mapper: &mut impl InputMapper) -> Self {
                mapper.$method(self)
            }

            fn device(&self) -> Option<Device> {
                Some(Tensor::device(self))
            }
        }
    };
}

tensor!(Tensor<D>, float);
tensor!(Tensor<D, Int>, constant);
tensor!(Tensor<D, Bool>, constant);

macro_rules! tuple {
    ($($index:tt $part:ident),*) => {
        impl<$($part: JitInput),*> JitInput for ($($part,)*) {
            fn map_inputs(self, mapper: &mut impl InputMapper) -> Self {
                ($(self.$index.map_inputs(mapper),)*)
            }

            fn device(&self) -> Option<Device> {
                None$(.or_else(|| self.$index.device()))*
            }
        }
    };
}

tuple!(0 A, 1 B);
tuple!(0 A, 1 B, 2 C);
tuple!(0 A, 1 B, 2 C, 3 D);

impl<A: JitInput> JitInput for Vec<A> {
    fn map_inputs(self, mapper: &mut impl InputMapper) -> Self {
        mapper.length(self.len());
        self.into_iter().map(|part| part.map_inputs(mapper)).collect()
    }

    fn device(&self) -> Option<Device> {
        self.iter().find_map(A::device)
    }
}

impl<A: JitInput> JitInput for Option<A> {
    fn map_inputs(self, mapper: &mut impl InputMapper) -> Self {
        mapper.length(self.iter().len());
        self.map(|part| part.map_inputs(mapper))
    }

    fn device(&self) -> Option<Device> {
        self.as_ref()?.device()
    }
}
