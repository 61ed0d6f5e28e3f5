//! Batch norm, on a matrix with a column for each channel. burn's convolutions give that layout.

use burn::tensor::DType;
use burn_cubecl::ops::{permute_nchw_to_nhwc, permute_nhwc_to_nchw};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{BatchNorm, Operands, operands};

use crate::columns::{ColumnSums, Partial};
use crate::launch::{BLOCK, Gpu, PER_UNIT, UNITS, buffer, cubes, dense, element, in_block, units};

#[derive(CubeType, CubeLaunch)]
struct Channels {
    mean: Box<[f32]>,
    variance: Box<[f32]>,
    weight: Box<[f32]>,
    epsilon: f32,
    count: usize,
}

impl ChannelsLaunch {
    fn of([mean, variance, weight]: [&CubeTensor; 3], norm: BatchNorm) -> Self {
        Self::new(
            buffer(mean),
            buffer(variance),
            buffer(weight),
            norm.epsilon as f32,
            weight.meta.num_elements(),
        )
    }
}

#[cube]
impl Channels {
    fn scale(&self, channel: usize) -> f32 {
        1.0 / (self.variance[channel] + self.epsilon).sqrt()
    }

    fn normalize(&self, x: f32, channel: usize) -> f32 {
        (x - self.mean[channel]) * self.scale(channel)
    }
}

fn channels_last(tensor: CubeTensor) -> CubeTensor {
    dense(permute_nchw_to_nhwc(tensor))
}

pub(crate) fn forward(gpu: &Gpu, norm: BatchNorm, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(x), Some(weight), Some(bias), shortcut, mean, variance] = inputs);
    let (x, shortcut, [weight, bias]) =
        (channels_last(x), shortcut.map(channels_last), [weight, bias].map(dense));
    let [mean, variance] = match mean.zip(variance) {
        Some((mean, variance)) => [mean, variance].map(dense),
        None => statistics(gpu, &x, weight.meta.num_elements()),
    };
    let (y, count) = (gpu.empty_like(&x), x.meta.num_elements());
    normalize::launch(
        &gpu.client,
        cubes(count.div_ceil(BLOCK)),
        units(),
        buffer(&x),
        gpu.optional(shortcut.as_ref()),
        ChannelsLaunch::of([&mean, &variance, &weight], norm),
        buffer(&bias),
        buffer(&y),
        count,
        shortcut.is_some(),
        norm.has_relu,
        element(&x),
    );
    vec![Some(permute_nhwc_to_nchw(y)), Some(mean), Some(variance)]
}

/// One pass sums the differences from the first row. Unlike the values' own squares, theirs do not swamp the variance.
fn statistics(gpu: &Gpu, x: &CubeTensor, channels: usize) -> [CubeTensor; 2] {
    let rows = x.meta.num_elements() / channels;
    let sums = ColumnSums::new(gpu, rows, channels);
    sum_differences::launch(&gpu.client, sums.cubes(), units(), buffer(x), sums.partial(), element(x));
    let statistics = sums.finish(gpu, DType::F32);
    let ([mean, variance], cubes) = (statistics.each_ref().map(buffer), cubes(channels.div_ceil(UNITS)));
    sums_to_statistics::launch(
        &gpu.client,
        cubes,
        units(),
        buffer(x),
        mean,
        variance,
        rows as f32,
        channels,
        element(x),
    );
    statistics
}

pub(crate) fn backward(
    gpu: &Gpu,
    norm: BatchNorm,
    inputs: Operands<CubeTensor>,
    wanted: &[bool],
) -> Operands<CubeTensor> {
    operands!(
        [Some(gradient), Some(x), Some(weight), _, _, given_mean, given_variance, y, mean, variance] = inputs
    );
    let has_own_statistics = mean.is_some();
    let [mean, variance] =
        [mean.or(given_mean), variance.or(given_variance)].map(|it| dense(it.expect("it is kept")));
    let (gradient, x, y, weight) =
        (channels_last(gradient), channels_last(x), y.map(channels_last), dense(weight));
    let (count, width) = (x.meta.num_elements(), weight.meta.num_elements());
    let channels = || ChannelsLaunch::of([&mean, &variance, &weight], norm);

    let sums = ColumnSums::new(gpu, count / width, width);
    sum_for_parameters::launch(
        &gpu.client,
        sums.cubes(),
        units(),
        buffer(&gradient),
        buffer(&x),
        gpu.optional(y.as_ref()),
        channels(),
        sums.partial(),
        norm.has_relu,
        element(&x),
    );
    let [of_weight, of_bias] = sums.finish(gpu, DType::F32);
    let (of_x, of_shortcut) = (gpu.empty_like(&x), wanted[3].then(|| gpu.empty_like(&x)));
    normalize_backward::launch(
        &gpu.client,
        cubes(count.div_ceil(BLOCK)),
        units(),
        buffer(&gradient),
        buffer(&x),
        gpu.optional(y.as_ref()),
        channels(),
        buffer(&of_weight),
        buffer(&of_bias),
        buffer(&of_x),
        gpu.optional(of_shortcut.as_ref()),
        count,
        Passes { has_relu: norm.has_relu, has_own_statistics, has_shortcut: wanted[3] },
        element(&x),
    );
    vec![
        Some(permute_nhwc_to_nchw(of_x)),
        Some(of_weight),
        Some(of_bias),
        of_shortcut.map(permute_nhwc_to_nchw),
    ]
}

/// What the gradient goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Passes {
    has_relu: bool,
    has_own_statistics: bool,
    has_shortcut: bool,
}

#[cube(launch)]
fn sum_differences<E: Float>(x: &[E], partial: &mut Partial, #[define(E)] _element: ElemType) {
    if ABSOLUTE_POS >= partial.units {
        terminate!();
    }
    let origin = f32::cast_from(x[ABSOLUTE_POS % partial.width]);
    let mut sum = 0.0f32;
    let mut squares = 0.0f32;
    for index in range_stepped(ABSOLUTE_POS, partial.elements, partial.units) {
        let difference = f32::cast_from(x[index]) - origin;
        sum += difference;
        squares += difference * difference;
    }
    partial.set(sum, squares);
}

#[cube(launch)]
fn sums_to_statistics<E: Float>(
    x: &[E],
    mean: &mut [f32],
    variance: &mut [f32],
    rows: f32,
    channels: usize,
    #[define(E)] _element: ElemType,
) {
    let channel = ABSOLUTE_POS;
    if channel < channels {
        let offset = mean[channel] / rows;
        let spread = variance[channel] / rows - offset * offset;
        mean[channel] = f32::cast_from(x[channel]) + offset;
        variance[channel] = select(spread < 0.0, 0.0, spread);
    }
}

#[cube(launch)]
fn normalize<E: Float>(
    x: &[E],
    shortcut: &[E],
    channels: &Channels,
    bias: &[f32],
    y: &mut [E],
    count: usize,
    #[comptime] has_shortcut: bool,
    #[comptime] has_relu: bool,
    #[define(E)] _element: ElemType,
) {
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < count {
            let channel = index % channels.count;
            let mut value = channels.normalize(f32::cast_from(x[index]), channel) * channels.weight[channel]
                + bias[channel];
            if has_shortcut {
                value += f32::cast_from(shortcut[index]);
            }
            if has_relu {
                // A GPU's `max` would turn a NaN into 0.
                value = select(value < 0.0, 0.0, value);
            }
            y[index] = E::cast_from(value);
        }
    }
}

#[cube]
fn before_relu<E: Float>(gradient: &[E], y: &[E], index: usize, #[comptime] has_relu: bool) -> f32 {
    let gradient = f32::cast_from(gradient[index]);
    if has_relu { select(f32::cast_from(y[index]) <= 0.0, 0.0, gradient) } else { gradient }
}

#[cube(launch)]
fn sum_for_parameters<E: Float>(
    gradient: &[E],
    x: &[E],
    y: &[E],
    channels: &Channels,
    partial: &mut Partial,
    #[comptime] has_relu: bool,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS >= partial.units {
        terminate!();
    }
    let channel = ABSOLUTE_POS % partial.width;
    let mut of_weight = 0.0f32;
    let mut of_bias = 0.0f32;
    let mean = channels.mean[channel];
    for index in range_stepped(ABSOLUTE_POS, partial.elements, partial.units) {
        let gradient = before_relu::<E>(gradient, y, index, has_relu);
        of_weight += gradient * (f32::cast_from(x[index]) - mean);
        of_bias += gradient;
    }
    partial.set(of_weight * channels.scale(channel), of_bias);
}

#[cube(launch)]
fn normalize_backward<E: Float>(
    gradient: &[E],
    x: &[E],
    y: &[E],
    channels: &Channels,
    of_weight: &[f32],
    of_bias: &[f32],
    of_x: &mut [E],
    of_shortcut: &mut [E],
    count: usize,
    #[comptime] passes: Passes,
    #[define(E)] _element: ElemType,
) {
    let rows = f32::cast_from(count / channels.count);
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < count {
            let (channel, mut gradient) =
                (index % channels.count, before_relu::<E>(gradient, y, index, passes.has_relu));
            if passes.has_shortcut {
                of_shortcut[index] = E::cast_from(gradient);
            }
            if passes.has_own_statistics {
                let normalized = channels.normalize(f32::cast_from(x[index]), channel);
                gradient -= (of_bias[channel] + normalized * of_weight[channel]) / rows;
            }
            of_x[index] = E::cast_from(gradient * channels.weight[channel] * channels.scale(channel));
        }
    }
}
