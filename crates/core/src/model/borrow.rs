//! Lets one device of a pipeline use weights that live on another.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, Tensor};

/// Each `foreign` slot is copied to `device`, as a leaf of its own, if and when it is used.
pub(super) fn borrowing<M: Module>(module: M, device: &Device, foreign: &dyn Fn(usize) -> bool) -> M {
    module.map(&mut Borrow { slot: 0, device, foreign })
}

struct Borrow<'a> {
    slot: usize,
    device: &'a Device,
    foreign: &'a dyn Fn(usize) -> bool,
}

impl ModuleMapper for Borrow<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.slot += 1;
        if !(self.foreign)(self.slot - 1) {
            return param;
        }
        let (id, tensor, _) = param.consume();
        let (is_trained, shape) = (tensor.is_require_grad(), tensor.shape());
        let copy = move |device: &Device, wants_gradient| {
            let copy = super::detach_to(tensor, device);
            if wants_gradient { copy.require_grad() } else { copy }
        };
        Param::uninitialized(id, copy, self.device.clone(), is_trained, shape)
    }
}
