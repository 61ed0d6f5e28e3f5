//! For groups with so few channels and filters that they would leave the vectors empty. It works along the rows of
//! each channel, on the runs of the [`Planes`].
//!
//! A run is a little wider than an output map. Its surplus columns are dropped from the result, and get no gradient.

use burn::tensor::DType;

use super::planes::Planes;
use super::{Convolution, MOST_PARTIAL_SUMS, Method};
use crate::floats::Floats;
use crate::matrix::ranges;
use crate::output::Output;
use crate::scratch::Scratch;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::{Order, Values, transpose_each};
use crate::vector::{self, vectorized};

/// The elements of a run that are summed in registers.
const STRIP: usize = 32;

pub(super) struct Planar;

/// Each of these methods works on one group of one image at a time, which is contiguous.
impl Method for Planar {
    fn order(&self) -> Order {
        Order::RowMajor
    }

    fn forward(&self, it: &Convolution, x: Floats, weight: &[f32], bias: &[f32]) -> Values {
        let group = Group::new(it);
        let (planes, in_task) = (&group.planes, ELEMENTS_IN_TASK.div_ceil(group.outputs));
        let mut output = Output::new(it.images * it.groups * group.outputs, it.dtype);
        threads::map(output.chunks(in_task * group.outputs), |task, block| {
            let mut run = Scratch::new(planes.run);
            block.write(
                #[inline(always)]
                |output| {
                    for (index, output) in (task * in_task..).zip(output.chunks_mut(group.outputs)) {
                        let split = planes.split(&x.chunk(index, group.inputs).widened());
                        for (filter, map) in
                            (index % it.groups * group.filters..).zip(output.chunks_mut(group.map))
                        {
                            run.fill(bias[filter]);
                            add_runs(&mut run, &split, &planes.taps, &weight[filter * planes.taps.len()..]);
                            for (row, run) in
                                map.chunks_mut(planes.across.output).zip(run.chunks(planes.width))
                            {
                                row.copy_from_slice(&run[..row.len()]);
                            }
                        }
                    }
                },
            );
        });
        output.into()
    }

    fn input_gradient(&self, it: &Convolution, gradient: Floats, weight: &[f32]) -> Values {
        let group = Group::new(it);
        let (planes, in_task) = (&group.planes, ELEMENTS_IN_TASK.div_ceil(group.inputs));
        let (taps, starts) =
            (planes.taps.len(), Vec::from_iter((0..group.filters).map(|filter| filter * planes.run)));
        let by_tap = transpose_each(weight.into(), [group.filters, taps], DType::F32).to_vec();
        let mut for_x = Output::new(it.images * it.groups * group.inputs, it.dtype);
        threads::map(for_x.chunks(in_task * group.inputs), |task, block| {
            block.write(
                #[inline(always)]
                |for_x| {
                    for (index, for_x) in (task * in_task..).zip(for_x.chunks_mut(group.inputs)) {
                        let (runs, mut split) =
                            (group.runs(gradient, index), Scratch::zeros(planes.elements));
                        let weights =
                            by_tap[index % it.groups * taps * group.filters..].chunks(group.filters);
                        for (&start, weights) in planes.taps.iter().zip(weights) {
                            add_runs(&mut split[start..][..planes.run], &runs, &starts, weights);
                        }
                        planes.join(&split, for_x);
                    }
                },
            );
        });
        for_x.into()
    }

    fn weight_gradient(&self, it: &Convolution, x: Floats, gradient: Floats) -> Values {
        let (group, count) = (Group::new(it), it.images * it.groups);
        let (planes, taps) = (&group.planes, group.planes.taps.len());
        let sums = threads::map(ranges(count, count.div_ceil(MOST_PARTIAL_SUMS)), |_, indices| {
            let mut sums = vec![0.0; it.filters * taps];
            for index in indices {
                let (runs, split) =
                    (group.runs(gradient, index), planes.split(&x.chunk(index, group.inputs).widened()));
                let sums = sums[index % it.groups * group.filters * taps..].chunks_mut(taps);
                vectorized(
                    #[inline(always)]
                    || {
                        for (sums, run) in sums.zip(runs.chunks(planes.run)) {
                            for (sum, &start) in sums.iter_mut().zip(&planes.taps) {
                                *sum += vector::dot(run, &split[start..][..planes.run]);
                            }
                        }
                    },
                );
            }
            sums
        });
        Values::rounded(vector::total(sums), DType::F32)
    }
}

/// The sizes of one group of one image.
struct Group {
    planes: Planes,
    filters: usize,
    inputs: usize,
    map: usize,
    outputs: usize,
}

impl Group {
    fn new(it: &Convolution) -> Self {
        let (channels, filters, map) =
            (it.channels / it.groups, it.filters / it.groups, it.windows.in_image());
        let planes = Planes::new(channels, it.windows.down, it.windows.across);
        Self { planes, filters, inputs: channels * it.windows.pixels_in_image(), map, outputs: filters * map }
    }

    /// A run of the output's gradient for each filter of the group at `index`.
    fn runs(&self, gradient: Floats, index: usize) -> Scratch {
        let (planes, mut runs) = (&self.planes, Scratch::zeros(self.filters * self.planes.run));
        for (map, run) in
            gradient.chunk(index, self.outputs).widened().chunks(self.map).zip(runs.chunks_mut(planes.run))
        {
            for (row, run) in map.chunks(planes.across.output).zip(run.chunks_mut(planes.width)) {
                run[..row.len()].copy_from_slice(row);
            }
        }
        runs
    }
}

/// Adds to `sums` the run of `values` at each of the `starts`, times its weight.
#[inline(always)]
fn add_runs(sums: &mut [f32], values: &[f32], starts: &[usize], weights: &[f32]) {
    let (strips, rest) = sums.as_chunks_mut::<STRIP>();
    for (index, strip) in strips.iter_mut().enumerate() {
        let mut sums = *strip;
        for (start, weight) in starts.iter().zip(weights) {
            let values = &values[start + index * STRIP..][..STRIP];
            for lane in 0..STRIP {
                sums[lane] += values[lane] * weight;
            }
        }
        *strip = sums;
    }
    for (start, weight) in starts.iter().zip(weights) {
        for (sum, value) in rest.iter_mut().zip(&values[start + strips.len() * STRIP..]) {
            *sum += value * weight;
        }
    }
}
