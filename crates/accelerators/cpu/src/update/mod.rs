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

use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::optim::{DynState, Optimizer};
use burn::tensor::{DType, Device, FloatDType, Tensor};
use fulmen_core::internal::{FusedOptimizer, SgdSettings, Update, UpdateKernels, Weight, with_rank};
use fulmen_core::optim::AdamSettings;
use fulmen_kernels::internal::{self, dot};
use pass::{Gradient, Pass};

pub(crate) struct Kernels;

impl UpdateKernels for Kernels {
    fn cast(&self, tensor: Tensor<1>, dtype: FloatDType) -> Tensor<1> {
        match (tensor.dtype(), dtype) {
            (DType::F32, FloatDType::BF16) | (DType::BF16, FloatDType::F32)
                if tensor.shape().num_elements() > 0 =>
            {
                Tensor::from_primitive::<Flex>(internal::cast(&storage(tensor), dtype.into()))
            }
            _ => tensor.cast(dtype),
        }
    }

    fn add(&self, sum: Tensor<1>, term: Tensor<1>) -> Tensor<1> {
        let mut sum = storage(self.cast(sum, FloatDType::F32));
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

    fn sum_of_squares(&self, tensor: Tensor<1>, scale: f64) -> f32 {
        let sum = Gradient::new(tensor, scale, None).sweep(
            [],
            None,
            #[inline(always)]
            |[], values| dot(values, values),
        );
        sum as f32
    }

    fn adam(&self, settings: &AdamSettings) -> Arc<dyn FusedOptimizer> {
        Arc::new(Fused(*settings))
    }

    fn sgd(&self, settings: &SgdSettings) -> Arc<dyn FusedOptimizer> {
        Arc::new(Fused(*settings))
    }
}

/// A contiguous buffer. It is copied when it is first written, if a snapshot still shares it.
fn storage<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
    tensor.try_into_primitive::<Flex>().expect("it is on the CPU, without autodiff").to_contiguous()
}

trait Rule: Clone + Send + Sync + 'static {
    type State<const D: usize>: burn::optim::RecordState + Clone + Send + Sync + 'static;

    fn step<const D: usize>(&self, lr: f64, pass: &mut Pass, state: Option<Self::State<D>>)
    -> Self::State<D>;

    fn to_device<const D: usize>(state: Self::State<D>, device: &Device) -> Self::State<D>;
}

#[derive(Clone)]
struct Fused<R>(R);

impl<R: Rule> FusedOptimizer for Fused<R> {
    fn step_fused(&self, rank: usize, update: Update, state: Option<DynState>) -> (Weight, DynState) {
        let Update { lr, weight, gradient, scale, clip } = update;
        let mut pass = Pass::new(weight, Gradient::new(gradient, scale, clip));
        let state = with_rank!(rank, D => {
            DynState::create(self.0.step::<D>(lr, &mut pass, state.map(DynState::downcast)), D)
        });
        (pass.finish(), state)
    }
}

impl<R: Rule> Optimizer for Fused<R> {
    type State<const D: usize> = R::State<D>;

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<R::State<D>>,
    ) -> (Tensor<D>, Option<R::State<D>>) {
        let weight = Weight { exact: weight.into_bridge(), working_copy: None };
        let mut pass = Pass::new(weight, Gradient::new(gradient, 1.0, None));
        let state = self.0.step(lr, &mut pass, state);
        (Tensor::from_bridge(pass.finish().exact), Some(state))
    }

    fn to_device<const D: usize>(state: R::State<D>, device: &Device) -> R::State<D> {
        R::to_device(state, device)
    }
}
