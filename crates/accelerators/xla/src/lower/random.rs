//! Random tensors, each from a key of its own.

use std::f64::consts::TAU;

use burn::tensor::{DType, Distribution};
use fulmen_lazy::ir::{FloatOperationIr, NumericOperationIr, OperationIr as Op, RandomOpIr};
use fulmen_lazy::mix;

use super::{Lowered, Scope};
use crate::hlo::Value;

/// The 128 bits that XLA's generator starts from, in halves that a TPU has a type for.
pub(super) fn state(key: u64) -> impl Iterator<Item = u32> {
    [key, mix(key, 1)].into_iter().flat_map(|word| [word as u32, (word >> 32) as u32])
}

impl<'f> Scope<'f> {
    pub(super) fn random(&self, operation: &Op, state: Value<'f>) -> Lowered<'f> {
        let (Op::Float(_, FloatOperationIr::Random(op))
        | Op::NumericInt(_, NumericOperationIr::IntRandom(op))) = operation
        else {
            return None;
        };
        let RandomOpIr { out, distribution } = op;
        let draws = |count| self.bits(state, &[&[count], &out.shape[..]].concat());
        // An f32 holds 24 bits exactly, so this never rounds up to 1.
        let uniform =
            |bits: Value<'f>| bits.binary("shift_right_logical", 8.0).cast(DType::F32) / 2_f64.powi(24);
        Some(vec![match *distribution {
            Distribution::Bernoulli(chance) => uniform(draws(1)).compare("LT", chance),
            Distribution::Normal(mean, deviation) => {
                let pair = uniform(draws(2));
                let radius = ((-pair.at(0)).unary("log_plus_one") * -2.0).unary("sqrt");
                radius * (pair.at(1) * TAU).unary("cosine") * deviation + mean
            }
            Distribution::Default if out.dtype.is_float() => below(uniform(draws(1)), 1.0, out.dtype),
            Distribution::Uniform(low, high) if out.dtype.is_float() => {
                below(uniform(draws(1)) * (high - low) + low, high, out.dtype)
            }
            Distribution::Default => draws(1).binary("remainder", 256.0),
            Distribution::Uniform(low, high) => {
                let pair = draws(2).cast(DType::U64);
                let wide = pair.at(0).binary("shift_left", 32.0) | pair.at(1);
                wide.binary("remainder", high - low).cast(DType::I64) + low
            }
        }])
    }

    /// The plugin's own algorithm, because a TPU takes a hundred times longer to compile Threefry.
    fn bits(&self, state: Value<'f>, shape: &[usize]) -> Value<'f> {
        let state = self.function.emit("bitcast_convert", &[state], "", &[2], DType::U64);
        let results = [self.function.declare(&[2], DType::U64), self.function.declare(shape, DType::U32)];
        let algorithm = "{rng_algorithm = #stablehlo<rng_algorithm DEFAULT>}";
        self.function.write(&results, "stablehlo.rng_bit_generator", &[state], algorithm);
        results[1]
    }
}

/// Keeps the range open: a draw that would round to its `end` in `dtype` becomes a number just under that.
fn below(draws: Value, end: f64, dtype: DType) -> Value {
    let gap = dtype.finfo().map_or(0.0, |limits| limits.epsilon).max(f32::EPSILON.into());
    draws.min(end - end.abs() * gap)
}
