//! Work on each channel of a tensor, in either order. Sums have an order that does not depend on the threads.

use super::elementwise::at;
use crate::floats::Floats;
use crate::output::Output;
use crate::scratch::Scratch;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::{Order, Values};
use crate::vector::{self, vectorized};

/// So many rows are summed in f32, and those sums in f64.
const ROWS_IN_F32: usize = 64;
/// Rows are joined until they are this long, so that few channels still fill the vectors.
const LEAST_ROW: usize = 128;

/// The elements are `[items, count, plane]`. With the channels last, each pixel is an item and a plane is one element.
#[derive(Clone, Copy)]
pub(super) struct Channels {
    pub(super) count: usize,
    pub(super) plane: usize,
}

pub(super) fn sum_of_rows(rows: Floats, width: usize) -> Vec<f32> {
    Channels { count: width, plane: 1 }.sum_of(rows)
}

impl Channels {
    pub(super) fn new(shape: &[usize], order: Order) -> Self {
        Self {
            count: shape[1],
            plane: if order == Order::RowMajor { shape[2..].iter().product() } else { 1 },
        }
    }

    pub(super) fn sum_of(self, values: Floats) -> Vec<f32> {
        self.sums(
            [values],
            [],
            #[inline(always)]
            |[value], []| value,
        )
    }

    /// `function` of the inputs' elements at each place, and of its channel's element of each of the `vectors`.
    pub(super) fn map<const N: usize, const M: usize>(
        self,
        inputs: [&Values; N],
        vectors: [&[f32]; M],
        function: impl Fn([f32; N], [f32; M]) -> f32 + Sync + Copy,
    ) -> Values {
        let (order, inputs, (run, vectors)) =
            (inputs[0].order(), inputs.map(Values::floats), self.runs(vectors));
        let (length, mut output) =
            ((ELEMENTS_IN_TASK / 2).next_multiple_of(run), Output::new(inputs[0].len(), inputs[0].dtype()));
        threads::map(output.chunks(length), |task, block| {
            let inputs = inputs.map(|input| input.chunk(task, length).widened());
            let (inputs, vectors) =
                (inputs.each_ref().map(|it| &**it), vectors.each_ref().map(Vec::as_slice));
            block.write(
                #[inline(always)]
                |output| {
                    for (index, output) in output.chunks_mut(run).enumerate() {
                        let (channel, inputs) =
                            ((task * (length / run) + index) % self.count, from(inputs, index * run));
                        self.visit_run(
                            output,
                            inputs,
                            vectors,
                            channel,
                            #[inline(always)]
                            move |_, x, numbers| function(x, numbers),
                        );
                    }
                },
            );
        });
        Values::from(output).labelled(order)
    }

    /// For each channel, the sum of what [`map`](Self::map) would give.
    pub(super) fn sums<const N: usize, const M: usize>(
        self,
        inputs: [Floats; N],
        vectors: [&[f32]; M],
        term: impl Fn([f32; N], [f32; M]) -> f32 + Sync + Copy,
    ) -> Vec<f32> {
        let (run, vectors) = self.runs(vectors);
        let run = run.min(inputs[0].len());
        let length =
            (2 * ELEMENTS_IN_TASK).next_multiple_of(if self.plane == 1 { ROWS_IN_F32 * run } else { run });
        let totals = threads::map(0..inputs[0].len().div_ceil(length), |task, _| {
            let inputs = inputs.map(|input| input.chunk(task, length).widened());
            let (inputs, vectors) =
                (inputs.each_ref().map(|it| &**it), vectors.each_ref().map(Vec::as_slice));
            let (mut totals, mut sums, runs) =
                (vec![0.0; self.count], Scratch::zeros(run), inputs[0].len().div_ceil(run));
            vectorized(
                #[inline(always)]
                || {
                    for index in 0..runs {
                        let (channel, inputs) =
                            ((task * (length / run) + index) % self.count, from(inputs, index * run));
                        let terms = &mut sums[..run.min(inputs[0].len())];
                        if self.plane > 1 {
                            self.visit_run(
                                terms,
                                inputs,
                                vectors,
                                channel,
                                #[inline(always)]
                                move |_, x, numbers| term(x, numbers),
                            );
                            totals[channel] += f64::from(vector::sum(terms));
                            continue;
                        }
                        self.visit_run(
                            terms,
                            inputs,
                            vectors,
                            channel,
                            #[inline(always)]
                            move |sum, x, numbers| sum + term(x, numbers),
                        );
                        if (index + 1) % ROWS_IN_F32 == 0 || index + 1 == runs {
                            for sums in sums.chunks_mut(self.count) {
                                for (total, sum) in totals.iter_mut().zip(sums) {
                                    *total += f64::from(std::mem::take(sum));
                                }
                            }
                        }
                    }
                },
            );
            totals
        });
        (0..self.count)
            .map(|channel| totals.iter().map(|totals| totals[channel]).sum::<f64>() as f32)
            .collect()
    }

    /// The length of a *run*, which is a plane or else some whole rows, and the `vectors` repeated for those rows.
    fn runs<const M: usize>(self, vectors: [&[f32]; M]) -> (usize, [Vec<f32>; M]) {
        let rows = if self.plane == 1 { LEAST_ROW.div_ceil(self.count) } else { 1 };
        (
            if self.plane == 1 { rows * self.count } else { self.plane },
            vectors.map(|vector| vector.repeat(rows)),
        )
    }

    /// Replaces each element of `run` by `change` of it. The `channel` is that of a plane.
    #[inline(always)]
    fn visit_run<const N: usize, const M: usize>(
        self,
        run: &mut [f32],
        mut inputs: [&[f32]; N],
        mut vectors: [&[f32]; M],
        channel: usize,
        change: impl Fn(f32, [f32; N], [f32; M]) -> f32,
    ) {
        for input in &mut inputs {
            *input = &input[..run.len()];
        }
        if self.plane > 1 {
            let numbers = at(vectors, channel);
            for (place, value) in run.iter_mut().enumerate() {
                *value = change(*value, at(inputs, place), numbers);
            }
            return;
        }
        for vector in &mut vectors {
            *vector = &vector[..run.len()];
        }
        for (place, value) in run.iter_mut().enumerate() {
            *value = change(*value, at(inputs, place), at(vectors, place));
        }
    }
}

#[inline(always)]
fn from<const N: usize>(mut slices: [&[f32]; N], start: usize) -> [&[f32]; N] {
    for slice in &mut slices {
        *slice = &slice[start..];
    }
    slices
}
