//! Puts the parts of a module on different devices. Lazy parameters are initialized on their own device, because
//! the whole module may not fit on any one device.

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::kind::Autodiff;

/// What is known of a parameter of any kind before it has a value.
pub(crate) struct ParamInfo {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) elements: usize,
    pub(crate) has_value: bool,
}

pub(crate) type DeviceOf<'a> = &'a dyn Fn(&str) -> Device;

/// Keeps track of the path while `work` visits or maps.
struct Walk<T> {
    path: Vec<String>,
    work: T,
}

pub(super) fn param_infos(module: &impl Module) -> Vec<ParamInfo> {
    let mut walk = Walk { path: Vec::new(), work: Vec::new() };
    module.visit(&mut walk);
    walk.work
}

pub(super) fn place<M: Module>(module: M, device_of: DeviceOf<'_>) -> M {
    module.map(&mut Walk { path: Vec::new(), work: device_of })
}

/// `tensor` on `device`, with no history.
pub(crate) fn detach_to<const D: usize, K: Autodiff>(tensor: Tensor<D, K>, device: &Device) -> Tensor<D, K> {
    let tensor = fulmen_fused::copy_to(tensor.without_autodiff(), device).without_autodiff();
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor.autodiff().with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

macro_rules! walk {
    ($($visit:ident $map:ident $kind:ty;)*) => {
        impl ModuleVisitor for Walk<Vec<ParamInfo>> {
            walk!(@path);
            $(fn $visit<const D: usize>(&mut self, param: &Param<Tensor<D, $kind>>) {
                let elements = param.lazy_shape().num_elements();
                self.work.push(ParamInfo { path: self.path.join("."), id: param.id, elements, has_value: param.is_initialized() });
            })*
        }

        impl ModuleMapper for Walk<DeviceOf<'_>> {
            walk!(@path);
            $(fn $map<const D: usize>(&mut self, param: Param<Tensor<D, $kind>>) -> Param<Tensor<D, $kind>> {
                let param = param.fork(&(self.work)(&self.path.join(".")));
                // Moving a tied weight initializes it. So all are initialized here, to keep the order of random
                // numbers.
                drop(param.val());
                param
            })*
        }
    };
    (@path) => {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.path.push(name.to_owned());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.path.pop();
        }
    };
}

walk! {
    visit_float map_float Float;
    visit_int map_int Int;
    visit_bool map_bool Bool;
}
