//! Replays a function's recorded operations, so that the host need not issue them again.

mod host;
mod input;
mod signature;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_autodiff::internal::{
    self as autodiff, Host, backward_from, erase, in_scope, intercepts, is_tracked, leaf, record_function,
    typed,
};
use fulmen_fused::{Kernels, Traced, kernels_of};
use host::TracingHost;
pub use input::JitInput;
use signature::{Placeholders, Signature};

/// `forward(module, input)`. In a step on an XLA device, `forward` and its backward pass are recorded once and
/// then replayed with each call's weights and inputs, which saves the host's time. The results are the same.
///
/// Other shapes or types, other frozen weights, or a change to a field that the module's `Debug` shows, get a
/// recording of their own. It is a plain call on other devices, and for weights that are sharded or quantized or
/// whose gradients are summed during the backward pass.
///
/// # Errors
/// Where it records, if `forward` uses a tensor that is neither a parameter nor an input, gathers across devices, or
/// changes the module, as batch norm does in training. `forward` must depend on its arguments alone: it is recorded
/// again at its 2nd, 4th, 8th call and so on, and a difference is an error too.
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
    let mut record = || record(module, &input, forward, &signature, &kernels, &*host);
    let trace = kernels
        .tracer()
        .expect("it was checked")
        .trace(key, &mut record)
        .context("`jit` cannot replay this function")?;

    let (strategy, values, tracked) = signature.into_parts();
    let parents = Vec::from_iter(tracked.into_iter().filter(|it| trace.has_gradient(it.0)).map(|it| it.1));
    let (output, backward) = trace.clone().replay(values, host.take_seeds(trace.seeds()));
    Ok(typed(if parents.is_empty() {
        leaf(output, strategy, false)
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
    kernels: &Arc<dyn Kernels>,
    outer: &dyn Host,
) -> Result<Traced> {
    let mut placeholders = Placeholders::like(signature);
    // `valid` gives the copy running statistics of its own.
    let (copy, input) = (module.valid().map(&mut placeholders), input.clone().map_inputs(&mut placeholders));
    let (host, before) = (TracingHost::new(kernels.clone(), outer), format!("{copy:?}"));
    let (output, _) = in_scope(host.clone(), [], || erase(forward(&copy, input)));
    ensure!(
        before == format!("{copy:?}"),
        "it changes the module, as batch norm does in training; call that part outside `jit`"
    );

    let values = output.clone().without_autodiff();
    let gradient = is_tracked(&output).then(|| erase(typed::<D>(values.clone()).empty_like()));
    let mut found = gradient.clone().map(|gradient| backward_from(output, gradient));
    let (inputs, leaves): (_, Vec<_>) = placeholders.into_made().unzip();
    let gradients = leaves.into_iter().map(|leaf| Some(leaf?.grad_remove(found.as_mut()?)?.into_dispatch()));
    Ok(Traced {
        inputs,
        gradients: gradients.collect(),
        output: values.into_dispatch(),
        output_gradient: gradient.map(Tensor::into_dispatch),
        seeds: host.seeds(),
    })
}
