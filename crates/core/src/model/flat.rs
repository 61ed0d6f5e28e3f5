//! Makes tensors whose rank is known only at run time.

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, Device, Tensor};
use fulmen_autodiff::internal::reshape;

/// Evaluates `$body` with the constant `$d` equal to `$rank`.
macro_rules! with_rank {
    ($rank:expr, $d:ident => $body:expr) => { $crate::model::with_rank!($rank, $d => $body; 1 2 3 4 5 6 7 8) };
    ($rank:expr, $d:ident => $body:expr; $($each:literal)*) => {
        match $rank {
            $($each => {
                const $d: usize = $each;
                $body
            })*
            rank => panic!("a parameter has {rank} dimensions; Fulmen trains those with 1 to 8"),
        }
    };
}
pub(crate) use with_rank;

pub(crate) fn unflatten(flat: Tensor<1>, shape: &[usize]) -> BridgeTensor {
    if shape.len() == 1 { flat } else { reshape(flat, shape.into()) }.into_bridge()
}

/// NaN in this shape, in the storage of one element.
pub(super) fn placeholder(shape: &[usize], device: &Device, dtype: DType) -> BridgeTensor {
    let nan = Tensor::<1>::full([1], f32::NAN, (device, dtype));
    with_rank!(shape.len(), D => nan.expand(std::array::from_fn::<_, D, _>(|axis| shape[axis])).into_bridge())
}
