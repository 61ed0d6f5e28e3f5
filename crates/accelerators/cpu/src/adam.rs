//! Adam and AdamW in one pass over memory, in place. burn's make a dozen passes, each into a new buffer.
//!
//! Every element goes through burn's operations in burn's order, so the weights have the same bits and
//! the saved state is interchangeable.

use burn::optim::{AdamState, AdaptiveMomentumState, Optimizer};
use burn::tensor::{Device, Tensor, TensorData};
use fulmen_core::optim::AdamSettings;
use rayon::prelude::*;

/// Elements in one thread's task: enough to be worth waking it for.
const ELEMENTS_IN_TASK: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct FusedAdam(pub(crate) AdamSettings);

impl Optimizer for FusedAdam {
    type State<const D: usize> = AdamState<D>;

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamState<D>>,
    ) -> (Tensor<D>, Option<AdamState<D>>) {
        let device = weight.device();
        let fresh = || AdaptiveMomentumState::new(0, weight.zeros_like(), weight.zeros_like());
        let AdaptiveMomentumState { time, moment_1, moment_2, .. } =
            state.map_or_else(fresh, |state| state.momentum);

        // Flex returns the buffer itself, or a copy if a snapshot still shares it.
        let mut buffers = [weight, moment_1, moment_2, gradient].map(Tensor::into_data);
        let [weight, first, second, gradient] = buffers.each_mut().map(floats);
        let update = Update::new(&self.0, lr, time + 1);
        if weight.len() <= ELEMENTS_IN_TASK || rayon::current_num_threads() == 1 {
            update.apply(weight, first, second, gradient);
        } else {
            let tasks = (
                weight.par_chunks_mut(ELEMENTS_IN_TASK),
                first.par_chunks_mut(ELEMENTS_IN_TASK),
                second.par_chunks_mut(ELEMENTS_IN_TASK),
                gradient.par_chunks(ELEMENTS_IN_TASK),
            );
            tasks
                .into_par_iter()
                .for_each(|(weight, first, second, gradient)| update.apply(weight, first, second, gradient));
        }

        let [weight, moment_1, moment_2, _] = buffers.map(|data| Tensor::from_data(data, &device));
        (weight, Some(AdamState::new(AdaptiveMomentumState::new(time + 1, moment_1, moment_2))))
    }

    fn to_device<const D: usize>(state: AdamState<D>, device: &Device) -> AdamState<D> {
        AdamState::new(state.momentum.to_device(device))
    }
}

fn floats(data: &mut TensorData) -> &mut [f32] {
    data.as_mut_slice().expect("the trainer only fuses the update of f32 weights")
}

/// The scalars of one update, rounded as burn rounds them.
#[derive(Clone, Copy)]
struct Update {
    lr: f32,
    betas: (f32, f32),
    epsilon: f32,
    corrections: (f32, f32),
    decay: Decay,
}

#[derive(Clone, Copy)]
enum Decay {
    /// Adam adds this multiple of the weight to the gradient.
    Penalty(f32),
    /// AdamW multiplies the weight by this.
    Shrink(f32),
}

impl Update {
    fn new(settings: &AdamSettings, lr: f64, time: usize) -> Self {
        let betas = (settings.betas.0 as f32, settings.betas.1 as f32);
        let decay = settings.weight_decay as f32;
        Self {
            lr: lr as f32,
            betas,
            epsilon: settings.epsilon as f32,
            corrections: (1.0 - betas.0.powi(time as i32), 1.0 - betas.1.powi(time as i32)),
            decay: if settings.is_decoupled {
                Decay::Shrink((1.0 - lr * f64::from(decay)) as f32)
            } else {
                Decay::Penalty(decay)
            },
        }
    }

    #[allow(unsafe_code)]
    fn apply(self, weights: &mut [f32], firsts: &mut [f32], seconds: &mut [f32], gradients: &[f32]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, which is all that the function asks.
            return unsafe { self.sweep_with_avx2(weights, firsts, seconds, gradients) };
        }
        self.sweep(weights, firsts, seconds, gradients);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn sweep_with_avx2(
        self,
        weights: &mut [f32],
        firsts: &mut [f32],
        seconds: &mut [f32],
        gradients: &[f32],
    ) {
        self.sweep(weights, firsts, seconds, gradients);
    }

    /// It is inlined so that each caller vectorizes it with its own instructions.
    #[inline(always)]
    fn sweep(self, weights: &mut [f32], firsts: &mut [f32], seconds: &mut [f32], gradients: &[f32]) {
        let Self { lr, betas, epsilon, corrections, decay } = self;
        let elements = weights.iter_mut().zip(firsts).zip(seconds).zip(gradients);
        let moments = |first: &mut f32, second: &mut f32, gradient: f32| {
            *first = *first * betas.0 + gradient * (1.0 - betas.0);
            *second = *second * betas.1 + gradient * gradient * (1.0 - betas.1);
        };
        match decay {
            Decay::Shrink(factor) => {
                for (((weight, first), second), &gradient) in elements {
                    moments(first, second, gradient);
                    let change = (*first / corrections.0) / ((*second / corrections.1).sqrt() + epsilon);
                    *weight = *weight * factor - change * lr;
                }
            }
            Decay::Penalty(penalty) => {
                let root = corrections.1.sqrt();
                for (((weight, first), second), &gradient) in elements {
                    moments(
                        first,
                        second,
                        if penalty > 0.0 { *weight * penalty + gradient } else { gradient },
                    );
                    *weight -= *first * (root / corrections.0) / (second.sqrt() + epsilon * root) * lr;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::optim::decay::WeightDecayConfig;
    use burn::optim::{AdamConfig, AdamWConfig, DynOptimizer, StateSink};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Three updates of a transposed, and so strided, matrix: the weights and the saved state.
    fn train(optimizer: &dyn DynOptimizer, [rows, columns]: [usize; 2], lr: f64) -> Vec<(String, Vec<f32>)> {
        let wave = |phase: f32| {
            let values: Vec<_> =
                (0..rows * columns).map(|index| (index as f32 * 0.7 + phase).sin()).collect();
            Tensor::<2>::from_data(TensorData::new(values, [columns, rows]), &Device::flex())
                .transpose()
                .into_bridge()
        };
        let (mut weight, mut state) = (wave(0.0), None);
        for step in 1..=3 {
            (weight, state) = optimizer.step_dyn(2, lr, weight, wave(step as f32), state);
        }
        let mut sink = StateSink::default();
        optimizer.state_flatten("", &state.unwrap(), &mut sink);
        sink.push_tensor(
            "",
            &format!("weight after {:?}", sink.scalars),
            Tensor::<2>::from_bridge(weight).into_data(),
        );
        sink.tensors.into_iter().map(|(name, data)| (name, data.try_into_vec().unwrap())).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_fused_update_equals_burns(
            shape in prop_oneof![3 => [1..40_usize, 1..40], 1 => [257..300_usize, 257..300]],
            lr in 1e-4..0.5,
            betas in (0.0..0.99, 0.5..0.9999),
            weight_decay in prop_oneof![Just(0.0), 0.001..0.3],
            is_decoupled: bool,
        ) {
            let mut settings = AdamSettings::default();
            (settings.betas, settings.weight_decay, settings.is_decoupled) = (betas, weight_decay, is_decoupled);
            let (first, second, decay) = (betas.0 as f32, betas.1 as f32, weight_decay as f32);
            let burns: Box<dyn DynOptimizer> = if is_decoupled {
                let config = AdamWConfig::new().with_beta_1(first).with_beta_2(second);
                Box::new(config.with_epsilon(1e-8).with_weight_decay(decay).build())
            } else {
                let penalty = (decay > 0.0).then(|| WeightDecayConfig::new(decay));
                let config = AdamConfig::new().with_beta_1(first).with_beta_2(second);
                Box::new(config.with_epsilon(1e-8).with_weight_decay(penalty).build())
            };
            prop_assert!(train(&FusedAdam(settings), shape, lr) == train(burns.as_ref(), shape, lr));
        }
    }
}
