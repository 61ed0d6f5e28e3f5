//! Convolution over images, as a matrix product for each group.
//!
//! The runs of the [`Planes`] are the rows of the right factor. A run is a little wider than an output map: its
//! surplus columns are dropped from the result, and get no gradient.

use burn::tensor::Tensor;

use super::planes::Planes;
use super::windows::Axis;
use crate::graph::{Input, Values, record};
use crate::matrix::{Matrix, Packed, Target, product, transpose};
use crate::threads;
use crate::uninit::{UninitBuffer, optional_parts};
use crate::vector::{self, vectorized};

/// Each task sums a gradient for the whole weight. The count is fixed, so that threads do not change the sum.
const MOST_BACKWARD_TASKS: usize = 16;
/// A group with this few filters would leave most of a tile empty.
const MOST_DIRECT_FILTERS: usize = 2;

pub(crate) fn conv2d(
    x: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    [down, across]: [Axis; 2],
    groups: usize,
) -> Option<Tensor<4>> {
    let ([images, channels, ..], [filters, ..]) = (x.dims(), weight.dims());
    let inputs = [Input::new(x)?, Input::new(weight)?, Input::bias(bias, filters)?];
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let wanted = inputs.each_ref().map(|input| input.wants_gradient);
    let planes = Planes::new(channels, down, across);
    let convolution =
        Convolution { groups, filters: filters / groups, taps: planes.taps.len() / groups, planes };
    let output = (convolution.forward(&x, &weight, &bias), [images, filters, down.output, across.output]);
    // The input is saved only for the weight's gradient, and the weight only for the input's.
    let (x, weight) = (wanted[1].then_some(x), wanted[0].then_some(weight));
    Some(record(inputs, output, move |gradient| {
        convolution.backward(&gradient, x.as_deref(), weight.as_deref(), wanted[2])
    }))
}

struct Convolution {
    planes: Planes,
    groups: usize,
    /// The filters in one group.
    filters: usize,
    /// The weights of one filter, over its group's channels.
    taps: usize,
}

impl Convolution {
    /// The elements of one image, of its output, and of one map of that.
    fn sizes(&self) -> [usize; 3] {
        let Planes { channels, down, across, .. } = self.planes;
        let map = down.output * across.output;
        [channels * down.input * across.input, self.groups * self.filters * map, map]
    }

    /// Whether it works run by run, with no matrix product. A depthwise convolution does.
    fn is_direct(&self) -> bool {
        self.groups > 1 && self.filters <= MOST_DIRECT_FILTERS
    }

    /// Where the runs of a group's taps begin.
    fn starts(&self, group: usize) -> &[usize] {
        &self.planes.taps[group * self.taps..][..self.taps]
    }

    fn forward(&self, x: &[f32], weight: &[f32], bias: &[f32]) -> Vec<f32> {
        let (Self { planes, filters, taps, .. }, [from, to, map]) = (self, self.sizes());
        let mut output = UninitBuffer::new(x.len() / from * to);
        threads::map(output.parts(to).zip(x.chunks(from)), |_, (output, image)| {
            let (split, mut maps) = (planes.split(image), output.zeroed().chunks_mut(map).zip(bias));
            for (group, weight) in weight.chunks(filters * taps).enumerate() {
                for (wide, (map, bias)) in
                    self.filter(group, weight, &split).chunks(planes.run).zip(&mut maps)
                {
                    for (row, wide) in map.chunks_mut(planes.across.output).zip(wide.chunks(planes.width)) {
                        row.iter_mut().zip(wide).for_each(|(output, sum)| *output = sum + bias);
                    }
                }
            }
        });
        output.into_vec()
    }

    /// With `x` it finds the weight's gradient, and with `weight` that of `x`.
    fn backward(
        &self,
        gradient: &[f32],
        x: Option<&[f32]>,
        weight: Option<&[f32]>,
        wants_bias: bool,
    ) -> [Option<Values>; 3] {
        let (Self { planes, groups, filters, taps }, [from, to, map]) = (self, self.sizes());
        let (count, columns) = (gradient.len() / to, planes.across.output);
        let weight = weight.map(|weight| self.transpose_groups(weight, *taps));
        let images = count.div_ceil(MOST_BACKWARD_TASKS);
        let mut for_x = weight.as_ref().map(|_| UninitBuffer::new(count * from));
        let parts = optional_parts(&mut for_x, images * from, count.div_ceil(images));
        let sums = threads::map(parts.zip(gradient.chunks(images * to)), |task, (for_x, gradient)| {
            let mut for_x = for_x.map(|part| part.zeroed());
            let mut for_weight = x.map(|_| vec![0.0; groups * taps * filters]);
            let mut for_bias = wants_bias.then(|| vec![0.0; groups * filters]);
            let mut wide = vec![0.0; groups * filters * planes.run];
            for (image, gradient) in gradient.chunks(to).enumerate() {
                if let Some(for_bias) = &mut for_bias {
                    add_sums(for_bias, gradient);
                }
                for (map, wide) in gradient.chunks(map).zip(wide.chunks_mut(planes.run)) {
                    for (row, wide) in map.chunks(columns).zip(wide.chunks_mut(planes.width)) {
                        wide[..columns].copy_from_slice(row);
                    }
                }
                let by_group = || wide.chunks(filters * planes.run).enumerate();
                if let (Some(x), Some(for_weight)) = (x, &mut for_weight) {
                    let split = planes.split(&x[(task * images + image) * from..][..from]);
                    for ((group, wide), sums) in by_group().zip(for_weight.chunks_mut(taps * filters)) {
                        self.add_weight_gradient(group, wide, &split, sums);
                    }
                }
                if let (Some(weight), Some(for_x)) = (&weight, &mut for_x) {
                    let mut split = vec![0.0; planes.elements];
                    for ((group, wide), weight) in by_group().zip(weight.chunks(taps * filters)) {
                        self.add_input_gradient(group, wide, weight, &mut split);
                    }
                    planes.join(&split, &mut for_x[image * from..][..from]);
                }
            }
            (for_weight, for_bias)
        });
        let (for_weight, for_bias) = sums.into_iter().unzip();
        let for_weight =
            vector::optional_total(for_weight).map(|sums| self.transpose_groups(&sums, *filters));
        [for_x.map(UninitBuffer::into_vec), for_weight, vector::optional_total(for_bias)]
            .map(|found| found.map(Into::into))
    }

    /// Transposes each group's part of a weight, whose rows are `width` long.
    fn transpose_groups(&self, weight: &[f32], width: usize) -> Vec<f32> {
        Vec::from_iter(weight.chunks(self.filters * self.taps).map(|group| transpose(group, width))).concat()
    }

    /// A run for each of a group's filters. Its weight is `[filters, taps]`.
    fn filter(&self, group: usize, weight: &[f32], split: &[f32]) -> Vec<f32> {
        let (starts, run) = (self.starts(group), self.planes.run);
        if !self.is_direct() {
            return product(Matrix::new(weight, self.taps), Matrix::with_rows_at(split, starts, run), &[]);
        }
        let mut wide = vec![0.0; self.filters * run];
        vectorized(
            #[inline(always)]
            || {
                for (wide, weight) in wide.chunks_mut(run).zip(weight.chunks(self.taps)) {
                    for (&start, &weight) in starts.iter().zip(weight) {
                        vector::add_scaled(wide, &split[start..], weight);
                    }
                }
            },
        );
        wide
    }

    /// `wide` has a run of the output's gradient for each of a group's filters, and `sums` is `[taps, filters]`.
    fn add_weight_gradient(&self, group: usize, wide: &[f32], split: &[f32], sums: &mut [f32]) {
        let (starts, run) = (self.starts(group), self.planes.run);
        if !self.is_direct() {
            let (seen, target) = (Matrix::with_rows_at(split, starts, run), Target::new(sums, self.filters));
            return Packed::new(Matrix::new(wide, run).transposed()).add_product(seen, target);
        }
        vectorized(
            #[inline(always)]
            || {
                for (&start, sums) in starts.iter().zip(sums.chunks_mut(self.filters)) {
                    for (sum, wide) in sums.iter_mut().zip(wide.chunks(run)) {
                        *sum += vector::dot(wide, &split[start..][..run]);
                    }
                }
            },
        );
    }

    /// The group's weight is `[taps, filters]`.
    fn add_input_gradient(&self, group: usize, wide: &[f32], weight: &[f32], split: &mut [f32]) {
        let (starts, run) = (self.starts(group), self.planes.run);
        if !self.is_direct() {
            let target = Target::with_rows_at(split, starts, run);
            return Packed::new(Matrix::new(wide, run))
                .add_product(Matrix::new(weight, self.filters), target);
        }
        vectorized(
            #[inline(always)]
            || {
                for (&start, weight) in starts.iter().zip(weight.chunks(self.filters)) {
                    for (&weight, wide) in weight.iter().zip(wide.chunks(run)) {
                        vector::add_scaled(&mut split[start..], wide, weight);
                    }
                }
            },
        );
    }
}

/// Adds the sum of each of `maps` to its own element of `sums`.
fn add_sums(sums: &mut [f32], maps: &[f32]) {
    let maps = maps.chunks(maps.len() / sums.len());
    vectorized(
        #[inline(always)]
        || {
            for (sum, map) in sums.iter_mut().zip(maps) {
                *sum += vector::sum(map);
            }
        },
    );
}
