//! The update as fused operations, each over all the tensors that a device has.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, FloatDType, Tensor};
use fulmen_autodiff::internal::{Erased, flat};
use fulmen_fused::{Coefficient, Kernels, Op, Operands, Rule, Spec, kernels_of};

use super::{Clip, FusedRule, Update, UpdateKernels, Updated};
use crate::precision::widen;

/// For devices that have [registered](fulmen_fused::register) their kernels.
#[doc(alias = "foreach")]
pub struct MultiTensor;

impl UpdateKernels for MultiTensor {
    fn keeps_copies_in(&self, _: FloatDType) -> bool {
        true
    }

    fn cast(&self, tensors: Vec<Erased>, dtype: FloatDType) -> Vec<Erased> {
        in_groups(tensors, Tensor::device, |device, tensors| {
            let outputs =
                tensors.iter().map(|tensor| Some(Spec::new(tensor.shape(), dtype.into()))).collect();
            let outputs = kernels(device).call(Op::Cast, operands(tensors.into_iter().map(Some)), outputs);
            outputs.into_iter().flatten().collect()
        })
    }

    fn accumulate(&self, sums: &mut [Option<Tensor<1>>], gradients: Vec<(usize, Erased)>) {
        // A tied weight's terms are added first, so that one call gives all the sums.
        let mut terms = vec![None; sums.len()];
        for (index, gradient) in gradients {
            let earlier = terms[index].take().into_iter();
            terms[index] = Some(earlier.fold(gradient, |new, old| widen(flat(old)) + widen(flat(new))));
        }
        let (indices, pairs): (Vec<_>, Vec<_>) = (0..sums.len())
            .filter_map(|index| terms[index].take().map(|term| (index, (sums[index].take(), term))))
            .unzip();
        let added = in_groups(
            pairs,
            |(_, term)| term.device(),
            |device, pairs| {
                let sum = |term: &Erased| Some(Spec::new([term.shape().num_elements()], DType::F32));
                let outputs = pairs.iter().map(|(_, term)| sum(term)).collect();
                let inputs = operands(pairs.into_iter().flat_map(|(sum, term)| [sum, Some(term)]));
                kernels(device).call(Op::Accumulate, inputs, outputs)
            },
        );
        indices.into_iter().zip(added).for_each(|(index, sum)| sums[index] = sum);
    }

    fn sums_of_squares(&self, tensors: Vec<Option<Tensor<1>>>, scale: f64, device: &Device) -> Tensor<1> {
        let device_of =
            |tensor: &Option<Tensor<1>>| tensor.as_ref().map_or_else(|| device.clone(), Tensor::device);
        let parts = groups(tensors, device_of)
            .into_iter()
            .map(|Group { key, items, .. }| sums(key, items, true).to_device(device));
        parts.reduce(|all, part| Tensor::cat(vec![all, part], 0)).expect("there are tensors")
            * (scale * scale)
    }

    fn sum(&self, values: Tensor<1>) -> Tensor<1> {
        sums(values.device(), vec![Some(values)], false)
    }

    fn update(&self, updates: Vec<Update>, scale: f64, clip: Option<&Clip<Tensor<1>>>) -> Vec<Updated> {
        let kind = |Update { rule, values: Updated { weight, working_copy, .. }, .. }: &Update| {
            (weight.device(), rule_of(rule), weight.dtype(), working_copy.as_ref().map(Tensor::dtype))
        };
        in_groups(updates, kind, |(device, rule, ..), updates| update(&device, rule, updates, scale, clip))
    }
}

fn sums(device: Device, tensors: Vec<Option<Tensor<1>>>, of_squares: bool) -> Tensor<1> {
    let output = Spec::new([tensors.len()], DType::F32);
    kernels(device).call_for_one(Op::Sums { of_squares }, operands(tensors), output)
}

fn update(
    device: &Device,
    rule: Rule,
    mut updates: Vec<Update>,
    scale: f64,
    clip: Option<&Clip<Tensor<1>>>,
) -> Vec<Updated> {
    let kernels = kernels(device.clone());
    create_moments(kernels.as_ref(), rule, &mut updates);
    let (limit, factor) = match clip {
        Some(Clip::Clamp(limit)) => (Some(*limit), None),
        Some(Clip::Multiply(factor)) => (None, Some(factor.clone().to_device(device))),
        None => (None, None),
    };
    // Rows are shared by position and not by value, so that a recorded step's graph stays the same.
    let (mut keys, mut table) = (Vec::new(), Vec::new());
    let row = |update: &Update| {
        let key = (update.group, update.time);
        keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            table.extend(coefficients(update, scale, limit.unwrap_or_default()));
            keys.push(key);
            keys.len() - 1
        }) as u32
    };
    let op = fulmen_fused::Update { rule, clamps: limit.is_some(), rows: updates.iter().map(row).collect() };
    let table = Tensor::<1>::from_data(&table[..], (device, DType::F32)).into_dispatch();

    let (mut inputs, mut outputs) = (vec![Some(table), factor.map(Tensor::into_dispatch)], Vec::new());
    for Update { values: Updated { weight, working_copy, moments }, gradient, .. } in updates {
        let mut moments = moments.into_iter();
        let changed = [Some(weight), working_copy, moments.next(), moments.next()];
        outputs.extend(changed.iter().map(|tensor| tensor.as_ref().map(Spec::of)));
        inputs.extend(changed.into_iter().chain([Some(gradient)]).map(|it| it.map(Tensor::into_dispatch)));
    }
    let mut outputs = kernels.call(Op::Update(op), inputs, outputs).into_iter();
    let updated = || {
        let (weight, working_copy) = (outputs.next()??, outputs.next()?);
        Some(Updated { weight, working_copy, moments: outputs.by_ref().take(2).flatten().collect() })
    };
    std::iter::from_fn(updated).collect()
}

fn create_moments(kernels: &dyn Kernels, rule: Rule, updates: &mut [Update]) {
    for moment in 0..rule.moments() {
        let values = updates.iter_mut().map(|update| &mut update.values);
        let lacking = Vec::from_iter(values.filter(|values| values.moments.len() == moment));
        if !lacking.is_empty() {
            let outputs = lacking.iter().map(|it| Some(Spec::new(it.weight.shape(), DType::F32))).collect();
            let zeros = kernels.call(Op::Zeros, Vec::new(), outputs);
            lacking.into_iter().zip(zeros).for_each(|(values, zeros)| values.moments.extend(zeros));
        }
    }
}

fn rule_of(rule: &FusedRule) -> Rule {
    match rule {
        FusedRule::Adam(_) => Rule::Adam,
        FusedRule::Sgd(sgd) if sgd.momentum == 0.0 => Rule::Sgd,
        FusedRule::Sgd(sgd) if sgd.nesterov => Rule::Nesterov,
        FusedRule::Sgd(_) => Rule::Momentum,
    }
}

fn coefficients(
    &Update { rule, lr, time, .. }: &Update,
    scale: f64,
    limit: f64,
) -> [f32; Coefficient::COUNT] {
    use Coefficient::*;
    let mut row = [0.0; Coefficient::COUNT];
    let mut set = |values: &[(Coefficient, f64)]| {
        values.iter().for_each(|&(column, value)| row[column as usize] = value as f32);
    };
    set(&[(Scale, scale), (Limit, limit), (LearningRate, lr), (Shrink, 1.0)]);
    match rule {
        FusedRule::Sgd(sgd) => set(&[(Beta1, sgd.momentum), (Penalty, sgd.decay)]),
        FusedRule::Adam(adam) => {
            // The corrections must be those of the rounded betas, which the moments decay by.
            let [first, second] = [adam.betas.0, adam.betas.1].map(|beta| f64::from(beta as f32));
            let correction = |beta: f64| 1.0 - beta.powf(time as f64);
            set(&[(Beta1, first), (Beta2, second), (Epsilon, adam.epsilon)]);
            set(&[(Correction1, correction(first)), (Correction2, correction(second))]);
            let decay = adam.weight_decay;
            set(&[if adam.is_decoupled { (Shrink, 1.0 - lr * decay) } else { (Penalty, decay) }]);
        }
    }
    row
}

fn kernels(device: Device) -> Arc<dyn Kernels> {
    kernels_of(device).expect("the tensors are on devices that have kernels")
}

fn operands(tensors: impl IntoIterator<Item = Option<Erased>>) -> Operands<DispatchTensor> {
    tensors.into_iter().map(|tensor| tensor.map(Tensor::into_dispatch)).collect()
}

struct Group<K, T> {
    key: K,
    items: Vec<T>,
    places: Vec<usize>,
}

fn groups<K: PartialEq, T>(items: Vec<T>, key_of: impl Fn(&T) -> K) -> Vec<Group<K, T>> {
    let mut groups: Vec<Group<K, T>> = Vec::new();
    for (place, item) in items.into_iter().enumerate() {
        let key = key_of(&item);
        let group = match groups.iter().position(|group| group.key == key) {
            Some(known) => &mut groups[known],
            None => groups.push_mut(Group { key, items: Vec::new(), places: Vec::new() }),
        };
        group.items.push(item);
        group.places.push(place);
    }
    groups
}

/// Maps the items that have one key together, and gives the results in the items' order.
fn in_groups<K: PartialEq, T, U>(
    items: Vec<T>,
    key_of: impl Fn(&T) -> K,
    mut map: impl FnMut(K, Vec<T>) -> Vec<U>,
) -> Vec<U> {
    let mut results = Vec::with_capacity(items.len());
    for Group { key, items, places } in groups(items, key_of) {
        results.extend(places.into_iter().zip(map(key, items)));
    }
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}
