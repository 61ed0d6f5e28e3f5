//! The operations on all of a model's tensors.

use burn::tensor::DType;
use fulmen_fused::{ALIGNMENT, Coefficient, Operands, Rule, Update, operands, starts};
use fulmen_lazy::ir::TensorIr;

use crate::hlo::{Fold, Function, Padding, Value};

pub(super) fn zeros<'f>(function: &'f Function, outputs: &[Option<&TensorIr>]) -> Operands<Value<'f>> {
    outputs.iter().map(|&output| output.map(|it| function.scalar(0.0, it.dtype).expand(&it.shape))).collect()
}

pub(super) fn join(inputs: Operands<Value>) -> Operands<Value> {
    let mut parts: Vec<_> = inputs.into_iter().flatten().map(Value::flat).collect();
    for part in parts.iter_mut().rev().skip(1) {
        let length = part.shape()[0];
        *part =
            part.pad(&[Padding::placing(length, 0, 1, length.next_multiple_of(ALIGNMENT))], part.scalar(0.0));
    }
    vec![Some(Value::concatenate(&parts, 0))]
}

pub(super) fn split<'f>(inputs: Operands<Value<'f>>, outputs: &[Option<&TensorIr>]) -> Operands<Value<'f>> {
    operands!([Some(joined)] = inputs);
    let lengths = outputs.iter().flatten().map(|output| output.shape.num_elements());
    starts(lengths.clone())
        .zip(lengths)
        .map(|(start, length)| Some(joined.narrow(0, start, length)))
        .collect()
}

pub(super) fn accumulate<'f>(inputs: &[Option<Value<'f>>]) -> Operands<Value<'f>> {
    let add = |pair: &[Option<Value<'f>>]| {
        pair.iter().flatten().map(|it| it.flat().widen()).reduce(|sum, term| sum + term)
    };
    inputs.chunks(2).map(add).collect()
}

pub(super) fn sums<'f>(
    function: &'f Function,
    inputs: Operands<Value<'f>>,
    of_squares: bool,
) -> Operands<Value<'f>> {
    let sum = |input: Option<Value<'f>>| match input.map(|input| input.flat().widen()) {
        Some(values) => if of_squares { values * values } else { values }.fold_all(Fold::Sum),
        None => function.scalar(0.0, DType::F32).reshape(&[1]),
    };
    vec![Some(Value::concatenate(&Vec::from_iter(inputs.into_iter().map(sum)), 0))]
}

pub(super) fn update<'f>(update: &Update, inputs: &[Option<Value<'f>>]) -> Operands<Value<'f>> {
    let (shared, lists) = inputs.split_at(Update::SHARED_INPUTS);
    operands!([Some(table), factor] = <[_]>::to_vec(shared));
    let coefficients = Vec::from_iter((0..table.shape()[0]).map(|index| table.at(index)));
    let step = |(tensors, &row): (&[Option<Value<'f>>], &u32)| {
        let row = &coefficients[row as usize * Coefficient::COUNT..];
        step(update, |column| row[column as usize], factor.map(|factor| factor.at(0)), tensors.to_vec())
    };
    lists.chunks(Update::INPUTS).zip(&update.rows).flat_map(step).collect()
}

fn step<'f>(
    update: &Update,
    coefficient: impl Fn(Coefficient) -> Value<'f>,
    factor: Option<Value<'f>>,
    tensors: Operands<Value<'f>>,
) -> [Option<Value<'f>>; Update::OUTPUTS] {
    use Coefficient::*;
    operands!([Some(weight), _, first, second, Some(gradient)] = tensors);
    let (weight, [beta1, beta2]) = (weight.widen(), [Beta1, Beta2].map(&coefficient));
    let mut gradient = gradient.reshape(&weight.shape()) * coefficient(Scale);
    if update.clamps {
        gradient = gradient.max(-coefficient(Limit)).min(coefficient(Limit));
    }
    let gradient = factor.map_or(gradient, |factor| gradient * factor) + weight * coefficient(Penalty);
    let share = if update.rule == Rule::Adam { gradient * (-beta1 + 1.0) } else { gradient };
    let first = first.map(|first| first * beta1 + share);
    let second = second.map(|second| second * beta2 + gradient * gradient * (-beta2 + 1.0));
    let change = match (first, second) {
        (Some(first), Some(second)) => {
            first
                / coefficient(Correction1)
                / ((second / coefficient(Correction2)).unary("sqrt") + coefficient(Epsilon))
        }
        (Some(velocity), None) if update.rule == Rule::Nesterov => velocity * beta1 + gradient,
        (velocity, _) => velocity.unwrap_or(gradient),
    };
    let weight = weight * coefficient(Shrink) - change * coefficient(LearningRate);
    [Some(weight), Some(weight), first, second]
}
