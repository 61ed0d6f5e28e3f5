//! Attention. A task is one key and value head of one sequence, with the group of query heads that share it.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use crate::graph::{Input, Values, record};
use crate::matrix::{self, Matrix, Packed, Target};
use crate::vector::{self, vectorized};
use crate::{ops, threads};

/// Under a causal mask, each block of this many queries skips the keys after its last query. The size is a
/// multiple of a tile's height and, up to AVX2, of its width.
const BLOCK: usize = 48;
/// burn's default for a masked score, which softmax turns into 0.
const NEGLIGIBLE: f32 = -1e4;

pub(crate) fn attention([query, key, value]: [&Tensor<4>; 3], options: &ops::Attention) -> Option<Tensor<4>> {
    let (shape @ [sequences, length, heads, size], [_, keys, kv_heads, _]) = (query.dims(), key.dims());
    let inputs = [Input::new(query)?, Input::new(key)?, Input::new(value)?];
    let wanted = inputs.each_ref().map(|input| input.wants_gradient);
    let dropout_mask = (options.dropout > 0.0).then(|| {
        let ones = Tensor::ones([sequences, heads, length, keys], (&Device::flex(), DType::F32));
        Input::new(&options.drop_out(ones)).expect("it is f32 on Flex").values()
    });
    let attention = Attention {
        projections: inputs.each_ref().map(Input::values),
        dropout_mask,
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
    let (context, weights) = attention.forward(wanted.contains(&true));
    Some(record(inputs, (context, shape), move |gradient| attention.backward(&gradient, weights, wanted)))
}

/// A number for each pair of one head's queries and keys, with a row for each query.
type Scores = Vec<f32>;

struct Attention {
    /// The queries, keys and values.
    projections: [Values; 3],
    /// Dropout's factor for each weight.
    dropout_mask: Option<Values>,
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
    /// The context, and for a backward pass each task's weights before dropout.
    fn forward(&self, keeps_weights: bool) -> (Vec<f32>, Vec<Vec<Scores>>) {
        let found = threads::map(0..self.sequences * self.kv_heads, |task, _| {
            Group::new(self, task).forward(keeps_weights)
        });
        let (contexts, weights): (Vec<_>, _) = found.into_iter().unzip();
        (matrix::join(&contexts, self.kv_heads, self.length), weights)
    }

    fn backward(
        &self,
        gradient: &[f32],
        weights: Vec<Vec<Scores>>,
        wanted: [bool; 3],
    ) -> [Option<Values>; 3] {
        let mut found = threads::map(weights.into_iter(), |task, weights| {
            Group::new(self, task).backward(gradient, &weights, wanted)
        });
        [(0, self.length), (1, self.keys), (2, self.keys)].map(|(input, height)| {
            let blocks = found.iter_mut().map(|task| task[input].take()).collect::<Option<Vec<_>>>()?;
            Some(matrix::join(&blocks, self.kv_heads, height).into())
        })
    }

    /// With a finite `masked_score`, a query that sees no key spreads its weight over the future too.
    fn skips_future(&self) -> bool {
        self.is_causal && self.masked_score.is_none_or(|score| self.padding.is_none() && score <= NEGLIGIBLE)
    }

    /// How many keys a causal mask leaves to a query.
    fn visible_keys(&self, query: usize) -> usize {
        (query + 1 + self.keys).saturating_sub(self.length)
    }

    fn blocks(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let block = if self.skips_future() { BLOCK } else { count };
        (0..count).step_by(block).map(move |first| first..count.min(first + block))
    }

    /// Blocks of queries, each with the number of keys that it can see.
    fn query_blocks(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        self.blocks(self.length).map(|queries| {
            let keys = if self.skips_future() { self.visible_keys(queries.end - 1) } else { self.keys };
            (queries, keys)
        })
    }

    /// Adds the product of each query's row with each key's to `scores`. The keys' rows are packed as columns.
    fn add_scores(&self, of_queries: Matrix, of_keys: &Packed, scores: &mut [f32]) {
        for (queries, keys) in self.query_blocks() {
            let target = Target::new(&mut scores[queries.start * self.keys..], self.keys).columns(0..keys);
            of_keys.add_product(of_queries.rows(queries), target);
        }
    }

    /// Gives each query the keys' rows, weighted by `scores`. `sums` has columns for each head of a group.
    fn sum_over_keys(&self, scores: &[f32], of_keys: &Packed, sums: &mut [f32], member: usize) {
        let (width, features) = (sums.len() / self.length, member * self.size..(member + 1) * self.size);
        for (queries, keys) in self.query_blocks() {
            let target = Target::new(&mut sums[queries.start * width..], width).columns(features.clone());
            of_keys.add_product(Matrix::new(scores, self.keys).columns(0..keys).rows(queries), target);
        }
    }

    /// Gives each key the queries' rows, weighted by `scores`.
    fn sum_over_queries(&self, scores: &[f32], of_queries: Matrix, sums: &mut [f32]) {
        let of_queries = Packed::new(of_queries);
        for keys in self.blocks(self.keys) {
            let first =
                if self.skips_future() { (keys.start + self.length).saturating_sub(self.keys) } else { 0 };
            let target = Target::new(&mut sums[keys.start * self.size..], self.size);
            let weights = Matrix::new(scores, self.keys).rows(first..self.length).transposed();
            of_queries.add_product_from(first, weights.rows(keys), target);
        }
    }
}

/// One task: a key and value head, and its `members`, the query heads that share it.
struct Group<'a> {
    all: &'a Attention,
    sequence: usize,
    kv_head: usize,
    members: usize,
    padding: Option<&'a [bool]>,
}

impl<'a> Group<'a> {
    fn new(all: &'a Attention, task: usize) -> Self {
        let (sequence, kv_head) = (task / all.kv_heads, task % all.kv_heads);
        let padding = all.padding.as_ref().map(|padding| &padding[sequence * all.keys..][..all.keys]);
        Self { all, sequence, kv_head, members: all.heads / all.kv_heads, padding }
    }

    fn forward(&self, keeps_weights: bool) -> (Vec<f32>, Vec<Scores>) {
        let (all @ Attention { length, keys, size, .. }, [query, key, value]) =
            (self.all, &self.all.projections);
        let (key, value) = (Packed::new(self.shared(key).transposed()), Packed::new(self.shared(value)));
        let (mut context, mut saved) = (vec![0.0; length * self.members * size], Vec::new());
        for member in 0..self.members {
            let mut weights = vec![0.0; length * keys];
            all.add_scores(self.of_member(query, member), &key, &mut weights);
            vectorized(
                #[inline(always)]
                || self.softmax(&mut weights),
            );
            all.sum_over_keys(
                self.dropped(&weights, member).as_deref().unwrap_or(&weights),
                &value,
                &mut context,
                member,
            );
            saved.extend(keeps_weights.then_some(weights));
        }
        (context, saved)
    }

    fn backward(&self, gradient: &[f32], weights: &[Scores], wanted: [bool; 3]) -> [Option<Vec<f32>>; 3] {
        let (all @ Attention { length, keys, size, .. }, [query, key, value]) =
            (self.all, &self.all.projections);
        let [wants_query, wants_key, wants_value] = wanted;
        let mut for_query = wants_query.then(|| vec![0.0; length * self.members * size]);
        let [mut for_key, mut for_value] =
            [wants_key, wants_value].map(|wants| wants.then(|| vec![0.0; keys * size]));
        let key = wants_query.then(|| Packed::new(self.shared(key)));
        let value = (wants_query || wants_key).then(|| Packed::new(self.shared(value).transposed()));
        for (member, weights) in weights.iter().enumerate() {
            let gradient = self.of_member(gradient, member);
            if let Some(for_value) = &mut for_value {
                all.sum_over_queries(
                    self.dropped(weights, member).as_deref().unwrap_or(weights),
                    gradient,
                    for_value,
                );
            }
            let Some(value) = &value else { continue };
            let mut for_scores = vec![0.0; length * keys];
            all.add_scores(gradient, value, &mut for_scores);
            vectorized(
                #[inline(always)]
                || self.softmax_backward(weights, &mut for_scores, member),
            );
            if let (Some(key), Some(for_query)) = (&key, &mut for_query) {
                all.sum_over_keys(&for_scores, key, for_query, member);
            }
            if let Some(for_key) = &mut for_key {
                all.sum_over_queries(&for_scores, self.of_member(query, member), for_key);
            }
        }
        [for_query, for_key, for_value]
    }

    /// One member's rows of a tensor that is shaped like the queries.
    fn of_member<'v>(&self, values: &'v [f32], member: usize) -> Matrix<'v> {
        self.head(values, [self.all.length, self.all.heads], self.kv_head * self.members + member)
    }

    /// The group's rows of the keys or the values.
    fn shared<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        self.head(values, [self.all.keys, self.all.kv_heads], self.kv_head)
    }

    fn head<'v>(&self, values: &'v [f32], [rows, heads]: [usize; 2], head: usize) -> Matrix<'v> {
        let (size, width) = (self.all.size, heads * self.all.size);
        Matrix::new(&values[self.sequence * rows * width..][..rows * width], width)
            .columns(head * size..(head + 1) * size)
    }

    fn dropout_mask(&self, member: usize) -> Option<&[f32]> {
        let (head, pairs) = (self.kv_head * self.members + member, self.all.length * self.all.keys);
        Some(&self.all.dropout_mask.as_ref()?[(self.sequence * self.all.heads + head) * pairs..][..pairs])
    }

    fn dropped(&self, weights: &[f32], member: usize) -> Option<Scores> {
        Some(
            weights
                .iter()
                .zip(self.dropout_mask(member)?)
                .map(|(weight, dropout_mask)| weight * dropout_mask)
                .collect(),
        )
    }

    /// Scales and masks the scores, and turns them into weights.
    #[inline(always)]
    fn softmax(&self, scores: &mut [f32]) {
        let all = self.all;
        let leading_padding = self.padding.map_or(0, |padding| padding.iter().take_while(|&&it| it).count());
        for (queries, keys) in all.query_blocks() {
            for query in queries {
                let row = &mut scores[query * all.keys..][..keys];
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
        }
    }

    /// Turns the gradient of the weights after dropout into that of the scores.
    #[inline(always)]
    fn softmax_backward(&self, weights: &[f32], scores: &mut [f32], member: usize) {
        let scale = self.all.scale;
        if let Some(dropout_mask) = self.dropout_mask(member) {
            vector::multiply(scores, dropout_mask);
        }
        for (queries, keys) in self.all.query_blocks() {
            for query in queries {
                let seen = query * self.all.keys..query * self.all.keys + keys;
                let (weights, row) = (&weights[seen.clone()], &mut scores[seen]);
                let mean = vector::dot(row, weights);
                for (gradient, weight) in row.iter_mut().zip(weights) {
                    *gradient = (*gradient - mean) * weight * scale;
                }
                self.apply_mask(query, row, 0.0);
            }
        }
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
