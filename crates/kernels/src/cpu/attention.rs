//! Attention. A task is one head of one sequence.
//!
//! The scores exist for one block of queries at a time, and the backward pass computes them again. So the memory
//! grows with the length, and not with its square, unless dropout has to draw like burn's.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::DropoutMask;
use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::matrix::{Matrix, Microkernel, Packed, Store, Target, ranges, transpose};
use crate::output::{Block, Output};
use crate::scratch::Scratch;
use crate::values::Values;
use crate::vector::{self, vectorized};
use crate::{ops, threads};

/// The queries in a block: a multiple of a tile's height and, up to AVX2, of its width. Under a causal mask a block
/// skips the keys after its last query, so a short sequence gains from small blocks.
const SMALL_BLOCK: usize = 48;
const LARGE_BLOCK: usize = 96;
const LONGEST_WITH_SMALL_BLOCKS: usize = 256;
/// burn's default for a masked score, which softmax turns into 0.
const NEGLIGIBLE: f32 = -1e4;

pub(crate) fn attention([query, key, value]: [&Tensor<4>; 3], options: &ops::Attention) -> Option<Tensor<4>> {
    let (shape @ [sequences, length, heads, size], [_, keys, kv_heads, _]) = (query.dims(), key.dims());
    let inputs = [Input::new(query)?, Input::new(key)?, Input::new(value)?];
    let wanted = inputs.each_ref().map(|input| input.wants_gradient);
    let dropout = (options.dropout > 0.0).then(|| {
        if !options.draws_like_burn {
            return Dropout::Hashed(DropoutMask::draw(options.dropout));
        }
        let ones = Tensor::ones([sequences, heads, length, keys], (&Device::flex(), DType::F32));
        Dropout::Drawn(Input::new(&options.drop_out(ones)).expect("it is f32 on Flex").values())
    });
    let attention = Attention {
        projections: inputs.each_ref().map(Input::values),
        microkernel: Microkernel::new(query.dtype()),
        dropout,
        padding: options.padding.as_ref().map(|padding| padding.to_data().iter::<bool>().collect()),
        is_causal: options.is_causal,
        masked_score: options.masked_score.map(|score| score as f32),
        scale: options.scale_for(size) as f32,
        sequences,
        length,
        keys,
        heads,
        kv_heads,
        size,
    };
    let context = attention.forward();
    Some(record(inputs, (context, shape), move |gradient| attention.backward(gradient.floats(), wanted)))
}

enum Dropout {
    Hashed(DropoutMask),
    /// A factor for each weight.
    Drawn(Values),
}

struct Attention {
    /// The queries, keys and values.
    projections: [Values; 3],
    microkernel: Microkernel,
    dropout: Option<Dropout>,
    padding: Option<Vec<bool>>,
    is_causal: bool,
    /// The score of a masked key. With `None` its weight is exactly 0.
    masked_score: Option<f32>,
    scale: f32,
    sequences: usize,
    length: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    size: usize,
}

impl Attention {
    fn forward(&self) -> Values {
        let mut context = self.output(self.length, self.projections[0].dtype());
        threads::map(self.of_tasks(&mut context).into_iter(), |task, block| {
            Head::new(self, task).forward(block)
        });
        context.into()
    }

    fn backward(&self, gradient: Floats, wanted: [bool; 3]) -> [Option<Values>; 3] {
        // Each head finds its own share of the gradients of the keys and values. A group's are then summed in f32.
        let (dtype, is_grouped) = (gradient.dtype(), self.heads > self.kv_heads);
        let shares = (self.keys, if is_grouped { DType::F32 } else { dtype });
        let kinds = [(self.length, dtype), shares, shares];
        let mut found =
            [0, 1, 2].map(|input| wanted[input].then(|| self.output(kinds[input].0, kinds[input].1)));
        let mut blocks = found.each_mut().map(|output| Some(self.of_tasks(output.as_mut()?).into_iter()));
        let tasks =
            (0..self.sequences * self.heads).map(|_| blocks.each_mut().map(|blocks| blocks.as_mut()?.next()));
        threads::map(tasks, |task, blocks| Head::new(self, task).backward(gradient, blocks));
        drop(blocks);
        let [for_query, for_key, for_value] = found.map(|output| output.map(Values::from));
        let summed =
            |shares: Values| if is_grouped { self.sum_groups(shares.floats(), dtype) } else { shares };
        [for_query, for_key.map(summed), for_value.map(summed)]
    }

    /// A `[sequences, rows, heads, size]` result.
    fn output(&self, rows: usize, dtype: DType) -> Output {
        Output::new(self.sequences * rows * self.heads * self.size, dtype)
    }

    fn of_tasks<'o>(&self, output: &'o mut Output) -> Vec<Block<'o>> {
        let whole = output.matrix(self.heads * self.size);
        let rows = whole.shape()[0] / self.sequences;
        whole.rows(rows).flat_map(|sequence| sequence.columns(self.size)).collect()
    }

    fn sum_groups(&self, shares: Floats, dtype: DType) -> Values {
        let (size, members) = (self.size, self.heads / self.kv_heads);
        let (length, mut sums) =
            (threads::ELEMENTS_IN_TASK.next_multiple_of(size), Output::new(shares.len() / members, dtype));
        threads::map(sums.chunks(length), |task, block| {
            let shares = shares.chunk(task, length * members).widened();
            block.write(
                #[inline(always)]
                |sums| {
                    for (sum, group) in sums.chunks_mut(size).zip(shares.chunks(members * size)) {
                        for share in group.chunks(size) {
                            vector::add(sum, share);
                        }
                    }
                },
            );
        });
        sums.into()
    }

    /// How many keys a causal mask leaves to a query.
    fn visible_keys(&self, query: usize) -> usize {
        (query + 1 + self.keys).saturating_sub(self.length)
    }

    /// Blocks of queries, each with the number of keys that it needs, which is at least one.
    fn query_blocks(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        // With a finite `masked_score`, a query that sees no key spreads its weight over the future too.
        let skips_future = self.is_causal
            && self.masked_score.is_none_or(|score| self.padding.is_none() && score <= NEGLIGIBLE);
        let is_small = skips_future && self.length <= LONGEST_WITH_SMALL_BLOCKS;
        ranges(self.length, if is_small { SMALL_BLOCK } else { LARGE_BLOCK }).map(move |queries| {
            let keys = if skips_future { self.visible_keys(queries.end - 1).max(1) } else { self.keys };
            (queries, keys)
        })
    }
}

struct Head<'a> {
    all: &'a Attention,
    sequence: usize,
    head: usize,
    query: Matrix<'a>,
    key: Matrix<'a>,
    value: Matrix<'a>,
    padding: Option<&'a [bool]>,
}

impl<'a> Head<'a> {
    fn new(all: &'a Attention, task: usize) -> Self {
        let (sequence, head, [query, key, value]) = (task / all.heads, task % all.heads, &all.projections);
        let kv_head = head / (all.heads / all.kv_heads);
        let shared = |values: &'a Values| {
            of_head(values.floats(), [all.keys, all.kv_heads, all.size], sequence, kv_head)
        };
        Self {
            all,
            sequence,
            head,
            query: of_head(query.floats(), [all.length, all.heads, all.size], sequence, head),
            key: shared(key),
            value: shared(value),
            padding: all.padding.as_ref().map(|padding| &padding[sequence * all.keys..][..all.keys]),
        }
    }

    fn forward(&self, mut context: Block) {
        let Attention { microkernel, size, .. } = *self.all;
        let (key_columns, value) = (microkernel.pack(self.key.transposed()), microkernel.pack(self.value));
        let mut weights = Scratch::new(LARGE_BLOCK * self.all.keys);
        for (queries, keys) in self.all.query_blocks() {
            let weights = &mut weights[..queries.len() * keys];
            self.find_weights(&key_columns, queries.clone(), weights);
            self.drop_out(queries.clone(), weights);
            context.take_first(0, queries.len()).write(|context| {
                value.multiply(Matrix::new(&*weights, keys), Store::Replace, Target::new(context, size));
            });
        }
    }

    fn backward(&self, gradient: Floats, [mut for_query, for_key, for_value]: [Option<Block>; 3]) {
        let all @ &Attention { microkernel, length, heads, size, .. } = self.all;
        let gradient = of_head(gradient, [length, heads, size], self.sequence, self.head);
        let (key_columns, key) =
            (microkernel.pack(self.key.transposed()), for_query.as_ref().map(|_| microkernel.pack(self.key)));
        let value_columns =
            (for_query.is_some() || for_key.is_some()).then(|| microkernel.pack(self.value.transposed()));
        // These are transposed, so that the scores are a right factor, which is cheaper to pack.
        let [mut key_sums, mut value_sums] =
            [&for_key, &for_value].map(|block| block.as_ref().map(|_| Scratch::zeros(size * all.keys)));
        let add_over_queries = |sums: &mut Option<Scratch>, rows: Matrix, scores: Matrix| {
            if let Some(sums) = sums {
                let target = Target::new(sums, all.keys).columns(0..scores.shape()[1]);
                microkernel.multiply(rows.transposed(), scores, Store::Add, target);
            }
        };
        let [mut weights, mut for_scores] = [(); 2].map(|()| Scratch::new(LARGE_BLOCK * all.keys));
        for (queries, keys) in all.query_blocks() {
            let [weights, for_scores] =
                [&mut weights, &mut for_scores].map(|it| &mut it[..queries.len() * keys]);
            let gradient = gradient.rows(queries.clone());
            self.find_weights(&key_columns, queries.clone(), weights);
            if let Some(value_columns) = &value_columns {
                value_columns.multiply(gradient, Store::Replace, Target::new(for_scores, keys));
                self.drop_out(queries.clone(), for_scores);
                self.softmax_backward(queries.clone(), weights, for_scores);
                let for_scores = Matrix::new(&*for_scores, keys);
                add_over_queries(&mut key_sums, self.query.rows(queries.clone()), for_scores);
                if let (Some(key), Some(for_query)) = (&key, &mut for_query) {
                    let block = for_query.take_first(0, queries.len());
                    block.write(|rows| key.multiply(for_scores, Store::Replace, Target::new(rows, size)));
                }
            }
            self.drop_out(queries, weights);
            add_over_queries(&mut value_sums, gradient, Matrix::new(&*weights, keys));
        }
        for (block, sums) in [for_key.zip(key_sums), for_value.zip(value_sums)].into_iter().flatten() {
            block.write(|rows| transpose(&sums, all.keys, rows));
        }
    }

    /// Fills a row of `weights` for each query, with the softmax of its scaled and masked scores.
    fn find_weights(&self, key_columns: &Packed, queries: Range<usize>, weights: &mut [f32]) {
        let (all, keys) = (self.all, weights.len() / queries.len());
        key_columns.multiply(self.query.rows(queries.clone()), Store::Replace, Target::new(weights, keys));
        let leading_padding = self.padding.map_or(0, |padding| padding.iter().take_while(|&&it| it).count());
        vectorized(
            #[inline(always)]
            || {
                for (query, row) in queries.zip(weights.chunks_mut(keys)) {
                    let sees_no_key =
                        leading_padding >= if all.is_causal { all.visible_keys(query) } else { all.keys };
                    if sees_no_key && all.masked_score.is_none() {
                        row.fill(0.0);
                        continue;
                    }
                    vector::scale(row, all.scale);
                    self.apply_mask(query, row, all.masked_score.unwrap_or(f32::NEG_INFINITY));
                    vector::softmax(row, 1.0);
                }
            },
        );
    }

    /// Turns the gradient of the weights into that of the scores.
    fn softmax_backward(&self, queries: Range<usize>, weights: &[f32], gradient: &mut [f32]) {
        let (scale, keys) = (self.all.scale, weights.len() / queries.len());
        vectorized(
            #[inline(always)]
            || {
                for (query, (row, weights)) in
                    queries.zip(gradient.chunks_mut(keys).zip(weights.chunks(keys)))
                {
                    let mean = vector::dot(row, weights);
                    for (gradient, weight) in row.iter_mut().zip(weights) {
                        *gradient = (*gradient - mean) * weight * scale;
                    }
                    self.apply_mask(query, row, 0.0);
                }
            },
        );
    }

    fn drop_out(&self, queries: Range<usize>, rows: &mut [f32]) {
        let (all, keys) = (self.all, rows.len() / queries.len());
        let Some(dropout) = &all.dropout else { return };
        let first = (self.sequence * all.heads + self.head) * all.length + queries.start;
        vectorized(
            #[inline(always)]
            || {
                for (index, row) in (first..).zip(rows.chunks_mut(keys)) {
                    match dropout {
                        Dropout::Hashed(mask) => mask.apply_to_row(index, row),
                        Dropout::Drawn(factors) => {
                            vector::multiply(row, &factors.floats().chunk(index, all.keys).widened())
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn apply_mask(&self, query: usize, row: &mut [f32], filler: f32) {
        if self.all.is_causal {
            row[self.all.visible_keys(query)..].fill(filler);
        }
        if let Some(padding) = self.padding {
            for (value, &is_padding) in row.iter_mut().zip(padding) {
                *value = if is_padding { filler } else { *value };
            }
        }
    }
}

/// One head's rows of one sequence.
fn of_head(values: Floats, [rows, heads, size]: [usize; 3], sequence: usize, head: usize) -> Matrix {
    Matrix::new(values.chunk(sequence, rows * heads * size), heads * size)
        .columns(head * size..(head + 1) * size)
}
