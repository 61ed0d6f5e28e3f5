//! Replays a function's recorded operations, so that the host need not issue them again.

mod host;
mod input;
mod signature;

use std::sync::Arc;

use anyhow::{Context, Result};
use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_autodiff::internal::{
    self as autodiff, backward_from, erase, in_scope, intercepts, is_tracked, leaf, record_function, typed,
};
use fulmen_fused::{Outline, Traced, kernels_of};
use host::TracingHost;
pub use input::JitInput;
use signature::{Placeholders, Signature};

/// `forward(module, input)`. In a step on an XLA device, `forward` and its backward pass are recorded once and
/// then replayed with each call's weights and inputs, which saves the host's time. The results are the same.
///
/// Other shapes or types, other frozen weights, or a change to a field that the module's `Debug` shows, get a
/// recording of their own. It is a plain call on other devices, and for a module that the trainer intercepts, such as
/// a sharded one.
///
/// # Errors
/// Where it records, if `forward` uses a tensor that is neither a parameter nor an input, or changes the module, as
/// batch norm does in training. `forward` must depend on its arguments alone: it is recorded again at calls 2, 4, 8, 16
/// and 32 and then at every 64th, and a difference is an error too.
///
/// # Panics
/// Where it records, if `forward` reads the values of a tensor that it computes.
#[doc(alias("compile", "replay"))]
pub fn jit<M: Module, I: JitInput, const D: usize>(
    module: &M,
    input: I,
    forward: fn(&M, I) -> Tensor<D>,
) -> Result<Tensor<D>> {
    let kernels = input.device().and_then(kernels_of).filter(|kernels| kernels.tracer().is_some());
    let (Some(kernels), Some(host)) = (kernels, autodiff::host().filter(|host| !host.is_tracing())) else {
        return Ok(forward(module, input));
    };
    let signature = intercepts(module).is_empty().then(|| Signature::of(module, &input)).flatten();
    let Some(signature) = signature else { return Ok(forward(module, input)) };

    let key = signature.key((forward as usize, host.recomputes_blocks()));
    let mut record =
        || record(module, &input, forward, &signature, &TracingHost::new(kernels.clone(), &*host));
    let trace = kernels
        .tracer()
        .expect("it was checked")
        .trace(key, &mut record)
        .context("`jit` cannot replay this function")?;

    let (Outline { seeds, has_gradient, strategy }, (values, tracked)) =
        (trace.outline(), signature.into_tensors());
    let parents =
        Vec::from_iter(tracked.into_iter().filter_map(|(place, it)| has_gradient[place].then_some(it)));
    let (output, backward) = trace.clone().replay(values, host.take_seeds(*seeds));
    Ok(typed(if parents.is_empty() {
        leaf(output, *strategy, false)
    } else {
        record_function(parents, output, backward)
    }))
}

/// Runs both passes on placeholders.
fn record<M: Module, I: JitInput, const D: usize>(
    module: &M,
    input: &I,
    forward: fn(&M, I) -> Tensor<D>,
    signature: &Signature,
    host: &Arc<TracingHost>,
) -> Traced {
    let mut placeholders = Placeholders::like(signature);
    // `valid` gives the copy running statistics of its own, and later applies their updates.
    let (copy, input) = (module.valid().map(&mut placeholders), input.clone().map_inputs(&mut placeholders));
    let (output, _) = in_scope(host.clone(), [], || erase(forward(&copy, input)));
    let (module_after, _) = signature.of_module(&copy.valid()).into_tensors();

    let (values, strategy) = (output.clone().without_autodiff(), output.gradient_checkpointing_strategy());
    let gradient = is_tracked(&output).then(|| erase(typed::<D>(values.clone()).empty_like()));
    let mut found = gradient.clone().map(|gradient| backward_from(output, gradient));
    let (inputs, leaves): (_, Vec<_>) = placeholders.into_made().unzip();
    let gradients = Vec::from_iter(leaves.into_iter().map(|leaf| leaf?.grad_remove(found.as_mut()?)));
    Traced {
        outline: Outline {
            seeds: host.seeds(),
            has_gradient: gradients.iter().map(Option::is_some).collect(),
            strategy,
        },
        inputs,
        output: values.into_dispatch(),
        output_gradient: gradient.map(Tensor::into_dispatch),
        gradients: gradients.into_iter().flatten().map(Tensor::into_dispatch).collect(),
        module_after,
    }
}
