//! Reads the weights of a module that gathers them, where a visitor sees only placeholders.

use std::collections::HashMap;

use burn::module::{Module, ParamId};
use burn::store::{ModuleSnapshot, bridge, burn_pack};
use burn::tensor::Tensor;
use fulmen_autodiff::internal::{intercepts, reshape};

/// Gives the flattened value of each parameter that `module` gathers, one at a time.
pub fn gathered_values(module: &impl Module) -> impl Fn(ParamId) -> Option<Tensor<1>> + 'static {
    let sources: HashMap<_, _> =
        intercepts(module).into_iter().filter_map(|(id, it)| Some((id, it.source?))).collect();
    move |id| {
        let whole = sources.get(&id)?.read();
        let elements = whole.shape().num_elements();
        Some(reshape(whole, [elements].into()))
    }
}

/// Handles to the module's tensors, which read the gathered ones when they are used.
pub(super) fn collect(module: &impl Module) -> Vec<burn_pack::Tensor> {
    let sources: HashMap<_, _> =
        intercepts(module).into_iter().filter_map(|(id, it)| Some((id.val(), it.source?))).collect();
    let resolve = |tensor: burn_pack::Tensor| match tensor.param_id.and_then(|id| sources.get(&id).cloned()) {
        Some(source) => bridge::deferred(tensor.name, tensor.dtype, tensor.shape, None, move || {
            Ok(source.read().into_data())
        }),
        None => tensor,
    };
    module.collect(None, None, false).into_iter().map(resolve).collect()
}
