//! Functions of single elements.

use crate::output::Output;
use crate::threads;
use crate::values::Values;

/// Small enough that a task's inputs and its result stay in the L2 cache.
const ELEMENTS_IN_TASK: usize = threads::ELEMENTS_IN_TASK / 2;

/// `function` of the inputs' elements at each place, in the first input's type. All are in one order.
pub(super) fn combine<const N: usize>(
    inputs: [&Values; N],
    function: impl Fn([f32; N]) -> f32 + Sync,
) -> Values {
    let (order, inputs) = (inputs[0].order(), inputs.map(Values::floats));
    let mut output = Output::new(inputs[0].len(), inputs[0].dtype());
    threads::map(output.chunks(ELEMENTS_IN_TASK), |task, block| {
        let inputs = inputs.map(|input| input.chunk(task, ELEMENTS_IN_TASK).widened());
        block.write(
            #[inline(always)]
            |output| {
                let mut slices = [&[][..]; N];
                for input in 0..N {
                    slices[input] = &inputs[input][..output.len()];
                }
                for (place, value) in output.iter_mut().enumerate() {
                    *value = function(at(slices, place));
                }
            },
        );
    });
    Values::from(output).labelled(order)
}

/// `map` is not always inlined, and the loop around it would then not be vectorized.
#[inline(always)]
pub(super) fn at<const N: usize>(slices: [&[f32]; N], place: usize) -> [f32; N] {
    let mut elements = [0.0; N];
    for slice in 0..N {
        elements[slice] = slices[slice][place];
    }
    elements
}
