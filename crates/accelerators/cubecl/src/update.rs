//! Scaling, clipping, the optimizer's step and the cast to 16 bits, in one launch for each bucket.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Coefficient, Operands, Rule, Update};

use crate::flat::{Table, buckets};
use crate::launch::{Gpu, PER_UNIT, buffer, cubes, element, in_block, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Steps {
    rule: Rule,
    clamps: bool,
    has_factor: bool,
    has_working_copy: bool,
}

pub(crate) fn update(gpu: &Gpu, update: &Update, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    let mut inputs = inputs.into_iter();
    let (coefficients, factor) =
        (inputs.next().flatten().expect("there are coefficients"), inputs.next().flatten());
    // One list for each kind of tensor.
    let mut lists = [const { Vec::new() }; Update::INPUTS];
    inputs.enumerate().for_each(|(place, tensor)| lists[place % Update::INPUTS].push(tensor));
    let shapes: Vec<_> = lists[0].iter().flatten().map(|weight| weight.meta.shape().clone()).collect();
    let dtypes = lists.each_ref().map(|list| list[0].as_ref().map(|tensor| tensor.dtype));
    let [mut weights, old_copies, mut firsts, mut seconds, mut gradients] = lists.map(Vec::into_iter);
    // The new copies can then take their memory.
    drop(old_copies);

    let mut outputs = Vec::with_capacity(shapes.len() * Update::OUTPUTS);
    for bucket in buckets(gpu, shapes.iter().map(|shape| shape.num_elements())) {
        let members = |list: &mut std::vec::IntoIter<_>| list.take(bucket.members.len()).collect();
        let to_write =
            |list, dtype: Option<DType>| dtype.map(|dtype| bucket.join_to_write(gpu, members(list), dtype));
        let weight = to_write(&mut weights, dtypes[0]).expect("there are weights");
        let copy = dtypes[1].map(|dtype| bucket.empty(gpu, dtype));
        let (first, second) = (to_write(&mut firsts, dtypes[2]), to_write(&mut seconds, dtypes[3]));
        step::launch(
            &gpu.client,
            cubes(bucket.blocks),
            units(),
            buffer(&weight),
            gpu.optional(copy.as_ref()),
            gpu.optional(first.as_ref()),
            gpu.optional(second.as_ref()),
            buffer(&bucket.join(gpu, members(&mut gradients), DType::F32)),
            bucket.table(gpu, update.rows[bucket.members.clone()].iter().map(|&row| row as usize)),
            buffer(&coefficients),
            gpu.optional(factor.as_ref()),
            Steps {
                rule: update.rule,
                clamps: update.clamps,
                has_factor: factor.is_some(),
                has_working_copy: copy.is_some(),
            },
            [&weight, copy.as_ref().unwrap_or(&weight)].map(element),
        );
        let views =
            |joined: CubeTensor| bucket.split(&joined, shapes[bucket.members.clone()].iter()).into_iter();
        let mut updated = [Some(weight), copy, first, second].map(|joined| joined.map(views));
        for _ in bucket.members.clone() {
            outputs.extend(updated.iter_mut().map(|views| views.as_mut()?.next()));
        }
    }
    outputs
}

#[cube]
fn coefficient(coefficients: &[f32], row: usize, #[comptime] column: Coefficient) -> f32 {
    coefficients[row * comptime![Coefficient::COUNT] + comptime![column as usize]]
}

#[cube(launch)]
fn step<W: Float, H: Float>(
    weights: &mut [W],
    copies: &mut [H],
    firsts: &mut [f32],
    seconds: &mut [f32],
    gradients: &[f32],
    table: &Table,
    coefficients: &[f32],
    factor: &[f32],
    #[comptime] steps: Steps,
    #[define(W, H)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= table.blocks {
        terminate!();
    }
    let tensor = table.own_tensor();
    let (end, row) = (table.end(tensor), table.number(tensor));
    let (beta1, beta2) = (
        coefficient(coefficients, row, Coefficient::Beta1),
        coefficient(coefficients, row, Coefficient::Beta2),
    );
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < end {
            let weight = f32::cast_from(weights[index]);
            let mut change = gradients[index] * coefficient(coefficients, row, Coefficient::Scale);
            if steps.clamps {
                // A GPU's `clamp` would turn a NaN into the limit.
                let limit = coefficient(coefficients, row, Coefficient::Limit);
                change = select(change > limit, limit, select(change < -limit, -limit, change));
            }
            if steps.has_factor {
                change *= factor[0];
            }
            change += weight * coefficient(coefficients, row, Coefficient::Penalty);
            if comptime![steps.rule == Rule::Adam] {
                let first = firsts[index] * beta1 + change * (1.0 - beta1);
                let second = seconds[index] * beta2 + change * change * (1.0 - beta2);
                firsts[index] = first;
                seconds[index] = second;
                let deviation = (second / coefficient(coefficients, row, Coefficient::Correction2)).sqrt();
                change = first
                    / coefficient(coefficients, row, Coefficient::Correction1)
                    / (deviation + coefficient(coefficients, row, Coefficient::Epsilon));
            } else if comptime![steps.rule != Rule::Sgd] {
                let velocity = firsts[index] * beta1 + change;
                firsts[index] = velocity;
                change = if comptime![steps.rule == Rule::Nesterov] {
                    velocity * beta1 + change
                } else {
                    velocity
                };
            }
            let weight = weight * coefficient(coefficients, row, Coefficient::Shrink)
                - change * coefficient(coefficients, row, Coefficient::LearningRate);
            weights[index] = W::cast_from(weight);
            if steps.has_working_copy {
                copies[index] = H::cast_from(weight);
            }
        }
    }
}
