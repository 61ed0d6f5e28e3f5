//! Self-attention, from the projected queries, keys and values to the context. A task is one sequence.

use std::ops::Range;

use burn::nn::attention::MultiHeadAttention;
use burn::tensor::Tensor;

use super::Sequences;
use crate::fresh::Fresh;
use crate::graph::{Input, Values, record};
use crate::matrix::{Matrix, Packed, Target};
use crate::vector::{self, vectorized};
use crate::{Tuned, threads};

/// Under a causal mask, blocks of so many queries skip the keys after their last. It fits the tiles both ways.
const BLOCK: usize = 48;
/// burn's default for a hidden score, which leaves it no weight.
const NEGLIGIBLE: f32 = -1e4;

pub(super) fn try_tuned(layer: &MultiHeadAttention, input: &Sequences) -> Option<Tensor<3>> {
    let (x, shape @ [sequences, length, width]) = (&input.x, input.x.dims());
    let fits = width == layer.d_model
        && width == layer.n_heads * layer.d_k
        && input.padding.iter().all(|padding| padding.dims() == [sequences, length]);
    Input::new(x).filter(|_| fits && !layer.quiet_softmax)?;
    let [query, key, value] =
        [&layer.query, &layer.key, &layer.value].map(|it| Input::new(&it.tuned(x.clone())));
    let inputs = [query?, key?, value?];
    let padding = input.padding.as_ref().map(|padding| padding.to_data().iter::<bool>().collect());
    // The same draws as burn's own layer makes.
    let kept = (layer.dropout.prob > 0.0 && x.device().is_autodiff()).then(|| {
        layer.dropout.forward(Tensor::<4>::ones([sequences, layer.n_heads, length, length], &x.device()))
    });
    let attention = Attention {
        projections: inputs.each_ref().map(Input::values),
        kept: kept.as_ref().and_then(Input::new).as_ref().map(Input::values),
        padding,
        is_causal: input.is_causal,
        hidden_score: layer.min_float as f32,
        length,
        width,
        heads: layer.n_heads,
    };
    let (context, weights) = attention.forward();
    let context = record(inputs, (context, shape), move |gradient| attention.backward(&gradient, &weights));
    Some(layer.output.tuned(context))
}

struct Attention {
    /// The queries, keys and values, each `[sequences, length, width]`.
    projections: [Values; 3],
    /// Dropout's factor for each weight.
    kept: Option<Values>,
    padding: Option<Vec<bool>>,
    is_causal: bool,
    hidden_score: f32,
    length: usize,
    width: usize,
    heads: usize,
}

impl Attention {
    /// The context, and the weights before dropout.
    fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let (size, square) = (self.length * self.width, self.length * self.length);
        let elements = self.projections[0].len();
        let (mut context, mut weights) =
            (Fresh::new(elements), Fresh::new(elements / size * self.heads * square));
        let tasks = context.parts(size).zip(weights.parts(self.heads * square));
        threads::map(tasks, |sequence, (context, weights)| {
            let context = context.zeroed();
            for (index, weights) in weights.zeroed().chunks_mut(square).enumerate() {
                let head = Head { all: self, sequence, index };
                let [query, key, value] = self.projections.each_ref().map(|values| head.part_of(values));
                head.compare(query, key, weights);
                vectorized(
                    #[inline(always)]
                    || head.weigh(weights),
                );
                head.mix_keys(head.dropped(weights).as_deref().unwrap_or(weights), value, context);
            }
        });
        (context.into_vec(), weights.into_vec())
    }

    fn backward(&self, gradient: &[f32], weights: &[f32]) -> [Option<Values>; 3] {
        let (size, square) = (self.length * self.width, self.length * self.length);
        let mut found = [(); 3].map(|()| Fresh::new(gradient.len()));
        let [queries, keys, values] = found.each_mut().map(|fresh| fresh.parts(size));
        threads::map(queries.zip(keys).zip(values), |sequence, ((for_query, for_key), for_value)| {
            let [for_query, for_key, for_value] = [for_query, for_key, for_value].map(|part| part.zeroed());
            for index in 0..self.heads {
                let head = Head { all: self, sequence, index };
                let [query, key, value] = self.projections.each_ref().map(|values| head.part_of(values));
                let (gradient, weights) = (head.part_of(gradient), head.square_of(weights));
                head.mix_queries(head.dropped(weights).as_deref().unwrap_or(weights), gradient, for_value);
                let mut for_scores = vec![0.0; square];
                head.compare(gradient, value, &mut for_scores);
                vectorized(
                    #[inline(always)]
                    || head.weigh_backward(weights, &mut for_scores),
                );
                head.mix_keys(&for_scores, key, for_query);
                head.mix_queries(&for_scores, query, for_key);
            }
        });
        found.map(|fresh| Some(fresh.into_vec().into()))
    }

    /// With padding a query may see no key at all, and burn then spreads its weight over the future too.
    fn skips_future(&self) -> bool {
        self.is_causal && self.padding.is_none() && self.hidden_score <= NEGLIGIBLE
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let (length, block) = (self.length, if self.skips_future() { BLOCK } else { self.length });
        (0..length).step_by(block).map(move |first| first..length.min(first + block))
    }
}

/// One head on one sequence. A square has a row for each query, and a column for each key.
struct Head<'a> {
    all: &'a Attention,
    sequence: usize,
    index: usize,
}

impl Head<'_> {
    fn features(&self) -> Range<usize> {
        let count = self.all.width / self.all.heads;
        self.index * count..(self.index + 1) * count
    }

    fn part_of<'v>(&self, values: &'v [f32]) -> Matrix<'v> {
        let Attention { length, width, .. } = *self.all;
        Matrix::new(&values[self.sequence * length * width..][..length * width], width)
            .columns(self.features())
    }

    fn square_of<'v>(&self, squares: &'v [f32]) -> &'v [f32] {
        let square = self.all.length * self.all.length;
        &squares[(self.sequence * self.all.heads + self.index) * square..][..square]
    }

    /// Adds the product of each query's row with each key's to a square.
    fn compare(&self, of_queries: Matrix, of_keys: Matrix, square: &mut [f32]) {
        let (of_keys, length) = (Packed::new(of_keys.transposed()), self.all.length);
        for queries in self.all.blocks() {
            let target = Target::new(&mut square[queries.start * length..], length).columns(0..queries.end);
            of_keys.add_product(of_queries.rows(queries), target);
        }
    }

    /// Gives each query the keys' rows, weighted by a square.
    fn mix_keys(&self, square: &[f32], of_keys: Matrix, sums: &mut [f32]) {
        let (of_keys, Attention { length, width, .. }) = (Packed::new(of_keys), self.all);
        for queries in self.all.blocks() {
            let target = Target::new(&mut sums[queries.start * width..], *width).columns(self.features());
            of_keys.add_product(Matrix::new(square, *length).columns(0..queries.end).rows(queries), target);
        }
    }

    /// Gives each key the queries' rows, weighted by a square.
    fn mix_queries(&self, square: &[f32], of_queries: Matrix, sums: &mut [f32]) {
        let (of_queries, Attention { length, width, .. }) = (Packed::new(of_queries), self.all);
        for keys in self.all.blocks() {
            let target = Target::new(&mut sums[keys.start * width..], *width).columns(self.features());
            let weights = Matrix::new(square, *length).rows(keys.start..*length).transposed();
            of_queries.add_product_from(keys.start, weights.rows(keys), target);
        }
    }

    /// Turns the products into weights.
    #[inline(always)]
    fn weigh(&self, square: &mut [f32]) {
        let scale = (self.features().len() as f32).sqrt().recip();
        for queries in self.all.blocks() {
            for query in queries.clone() {
                let row = &mut square[query * self.all.length..][..queries.end];
                vector::scale(row, scale);
                self.hide(query, row, self.all.hidden_score);
                vector::softmax(row, 1.0);
            }
        }
    }

    /// Turns the gradient of the weights after dropout into that of the products.
    #[inline(always)]
    fn weigh_backward(&self, weights: &[f32], square: &mut [f32]) {
        let scale = (self.features().len() as f32).sqrt().recip();
        if let Some(kept) = &self.all.kept {
            vector::multiply(square, self.square_of(kept));
        }
        for queries in self.all.blocks() {
            for query in queries.clone() {
                let seen = query * self.all.length..query * self.all.length + queries.end;
                let (weights, row) = (&weights[seen.clone()], &mut square[seen]);
                let mean = vector::dot(row, weights);
                for (gradient, weight) in row.iter_mut().zip(weights) {
                    *gradient = (*gradient - mean) * weight * scale;
                }
                self.hide(query, row, 0.0);
            }
        }
    }

    #[inline(always)]
    fn hide(&self, query: usize, row: &mut [f32], filler: f32) {
        if self.all.is_causal {
            row[query + 1..].fill(filler);
        }
        if let Some(padding) = &self.all.padding {
            for (value, &is_padding) in row.iter_mut().zip(&padding[self.sequence * self.all.length..]) {
                *value = if is_padding { filler } else { *value };
            }
        }
    }

    fn dropped(&self, weights: &[f32]) -> Option<Vec<f32>> {
        let kept = self.square_of(self.all.kept.as_ref()?);
        Some(weights.iter().zip(kept).map(|(weight, kept)| weight * kept).collect())
    }
}
