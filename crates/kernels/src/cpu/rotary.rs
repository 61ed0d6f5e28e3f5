//! Rotary position embeddings.

use burn::tensor::Tensor;

use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;

/// A sine and a cosine cost far more than the light work that [`ELEMENTS_IN_TASK`] counts.
const POSITIONS_IN_TASK: usize = 64;

/// There is a frequency for each pair of features.
pub(crate) fn rotary_embedding(x: &Tensor<4>, frequencies: &[f32]) -> Option<Tensor<4>> {
    let (input, shape @ [_, length, heads, size]) = (Input::new(x)?, x.dims());
    let mut table = vec![0.0; length * size];
    threads::map(table.chunks_mut(POSITIONS_IN_TASK * size), |task, rows| {
        for (position, row) in (task * POSITIONS_IN_TASK..).zip(rows.chunks_mut(size)) {
            let (sines, cosines) = row.split_at_mut(size / 2);
            for ((sine, cosine), frequency) in sines.iter_mut().zip(cosines).zip(frequencies) {
                (*sine, *cosine) = (position as f32 * frequency).sin_cos();
            }
        }
    });
    let rotation = Rotation { table, length, heads, size };
    let output = rotation.apply(input.values().floats(), 1.0);
    Some(record([input], (output, shape), move |gradient| [Some(rotation.apply(gradient.floats(), -1.0))]))
}

struct Rotation {
    /// For each position, the sines and then the cosines.
    table: Vec<f32>,
    length: usize,
    heads: usize,
    size: usize,
}

impl Rotation {
    /// A `direction` of -1 gives the inverse, which is also the transpose.
    fn apply(&self, x: Floats, direction: f32) -> Values {
        let Self { length, heads, size, .. } = *self;
        let (width, half) = (heads * size, size / 2);
        let (tokens, mut output) = (ELEMENTS_IN_TASK.div_ceil(width), Output::new(x.len(), x.dtype()));
        threads::map(output.chunks(tokens * width), |task, block| {
            let x = x.chunk(task, tokens * width).widened();
            block.write(
                #[inline(always)]
                |output| {
                    let rows = output.chunks_mut(width).zip(x.chunks(width));
                    for (token, (output, x)) in (task * tokens..).zip(rows) {
                        let (sines, cosines) = self.table[token % length * size..][..size].split_at(half);
                        for (output, x) in output.chunks_mut(size).zip(x.chunks(size)) {
                            let (output, x) = (output.split_at_mut(half), x.split_at(half));
                            let pairs = output.0.iter_mut().zip(output.1).zip(x.0.iter().zip(x.1));
                            for (((first, second), (a, b)), (sine, cosine)) in
                                pairs.zip(sines.iter().zip(cosines))
                            {
                                *first = a * cosine - b * (direction * sine);
                                *second = b * cosine + a * (direction * sine);
                            }
                        }
                    }
                },
            );
        });
        output.into()
    }
}
