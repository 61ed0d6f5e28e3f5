//! The update in one pass over memory, in place, on all threads. burn's optimizers make up to a dozen passes, each
//! into a new buffer.
//!
//! Every element goes through burn's operations in burn's order, so the weights have the same bits and
//! the saved state is interchangeable.

mod adam;
mod pass;
mod sgd;
#[cfg(test)]
mod tests;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Device, FloatDType, Tensor};
use fulmen_autodiff::internal::{Erased, flat};
use fulmen_core::internal::{Clip, FusedRule, Update, UpdateKernels, Updated};
use fulmen_kernels::internal::{self, dot};
use pass::{Gradient, Pass};

pub(crate) struct Kernels;

impl UpdateKernels for Kernels {
    fn keeps_copies_in(&self, dtype: FloatDType) -> bool {
        dtype == FloatDType::BF16
    }

    fn cast(&self, tensors: Vec<Erased>, dtype: FloatDType) -> Vec<Erased> {
        tensors.into_iter().map(|tensor| cast(tensor, dtype)).collect()
    }

    fn accumulate(&self, sums: &mut [Option<Tensor<1>>], gradients: Vec<(usize, Erased)>) {
        for (index, gradient) in gradients {
            let term =
                flat(if gradient.dtype() == DType::F16 { gradient.cast(FloatDType::F32) } else { gradient });
            sums[index] = Some(sums[index].take().into_iter().fold(term, |term, sum| add(sum, term)));
        }
    }

    fn sums_of_squares(&self, tensors: Vec<Option<Tensor<1>>>, scale: f64, device: &Device) -> Tensor<1> {
        let sums =
            Vec::from_iter(tensors.into_iter().map(|it| it.map_or(0.0, |it| sum_of_squares(it, scale))));
        Tensor::from_data(&sums[..], (device, DType::F32))
    }

    fn sum(&self, values: Tensor<1>) -> Tensor<1> {
        values.sum()
    }

    fn update(&self, updates: Vec<Update>, scale: f64, clip: Option<&Clip<Tensor<1>>>) -> Vec<Updated> {
        let clip = clip.map(Clip::read);
        updates.into_iter().map(|update| step(update, scale, clip)).collect()
    }
}

fn cast(tensor: Erased, dtype: FloatDType) -> Erased {
    match (tensor.dtype(), dtype) {
        (DType::F32, FloatDType::BF16) | (DType::BF16, FloatDType::F32)
            if tensor.shape().num_elements() > 0 =>
        {
            Tensor::from_primitive::<Flex>(internal::cast(&storage(tensor), dtype.into()))
        }
        _ => tensor.cast(dtype),
    }
}

fn add(sum: Tensor<1>, term: Tensor<1>) -> Tensor<1> {
    let mut sum = storage(cast(sum, FloatDType::F32));
    Gradient::new(term, 1.0, None).sweep(
        [&mut sum],
        None,
        #[inline(always)]
        |[sums], terms| {
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum += term;
            }
            0.0
        },
    );
    Tensor::from_primitive::<Flex>(sum)
}

/// The order of the sum depends only on the tensor's length.
fn sum_of_squares(tensor: Tensor<1>, scale: f64) -> f32 {
    let sum = Gradient::new(tensor, scale, None).sweep(
        [],
        None,
        #[inline(always)]
        |[], values| dot(values, values),
    );
    sum as f32
}

fn step(
    Update { rule, lr, time, values, gradient, .. }: Update,
    scale: f64,
    clip: Option<Clip<f32>>,
) -> Updated {
    let Updated { weight, working_copy, moments } = values;
    let dtype = weight.dtype();
    // A bf16 weight is the working copy of its own widened value.
    let working_copy = if dtype == DType::BF16 { Some(weight.clone()) } else { working_copy };
    let mut pass = Pass {
        weight: storage(cast(weight, FloatDType::F32)),
        working_copy: working_copy.map(storage),
        gradient: Gradient::new(gradient, scale, clip),
    };
    let mut moments: Vec<_> = moments.into_iter().map(storage).collect();
    match rule {
        FusedRule::Adam(settings) => adam::step(&settings, lr, time, &mut pass, &mut moments),
        FusedRule::Sgd(settings) => sgd::step(&settings, lr, &mut pass, &mut moments),
    }
    let tensor = Tensor::<1>::from_primitive::<Flex>;
    let (exact, mut working_copy) = (tensor(pass.weight), pass.working_copy.map(tensor));
    let weight = working_copy.take_if(|_| dtype == DType::BF16).unwrap_or_else(|| exact.cast(dtype));
    Updated { weight, working_copy, moments: moments.into_iter().map(tensor).collect() }
}

/// A contiguous buffer. It is copied when it is first written, if a snapshot still shares it.
fn storage(tensor: Erased) -> FlexTensor {
    tensor.try_into_primitive::<Flex>().expect("it is on the CPU, without autodiff").to_contiguous()
}
