//! Attention: cuDNN's where that applies, and otherwise plain products, whose scores are whole.

use burn::tensor::DType;
use fulmen_fused::{Attention, Operands, operands};

use super::{cudnn, dropout};
use crate::hlo::{Fold, Value};
use crate::lower::activations::softmax;
use crate::lower::layers::causal_mask;

#[derive(Clone, Copy)]
pub(super) struct Problem<'f> {
    pub(super) settings: Attention,
    pub(super) query: Value<'f>,
    pub(super) key: Value<'f>,
    pub(super) value: Value<'f>,
    pub(super) padding: Option<Value<'f>>,
    seed: Option<Value<'f>>,
}

pub(super) fn forward(settings: Attention, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(query), Some(key), Some(value), padding, seed] = inputs);
    let problem = Problem { settings, query, key, value, padding, seed };
    let [context, statistics] = if cudnn::applies(&problem) {
        cudnn::forward(&problem)
    } else {
        let weights = problem.drop_out(problem.weights()).cast(query.dtype());
        let context = problem.grouped(weights).contract(3, value.swap(1, 2), 2, 2);
        [problem.ungrouped(context).swap(1, 2), query.function.scalar(0.0, DType::F32)]
    };
    let [batch, heads, length, _] = problem.scores_shape();
    vec![Some(context), Some(statistics.expand(&[2, batch, heads, length]))]
}

pub(super) fn backward(settings: Attention, inputs: Operands<Value>) -> Operands<Value> {
    operands!(
        [
            Some(gradient),
            Some(query),
            Some(key),
            Some(value),
            padding,
            seed,
            Some(context),
            Some(statistics)
        ] = inputs
    );
    let problem = Problem { settings, query, key, value, padding, seed };
    if cudnn::applies(&problem) {
        return cudnn::backward(&problem, gradient, context, statistics.at(0)).map(Some).into();
    }
    let (weights, gradient, dtype) = (problem.weights(), problem.grouped(gradient.swap(1, 2)), query.dtype());
    let of_weights = problem.drop_out(problem.ungrouped(gradient.contract_widely(3, value.swap(1, 2), 3, 2)));
    let of_scores = weights * (of_weights - (of_weights * weights).fold(Fold::Sum, [3])) * settings.scale;
    let of_scores = problem.hidden().map_or(of_scores, |hidden| of_scores.replace(hidden, 0.0));
    let of_products = problem.grouped(of_scores.cast(dtype));
    let gradients = [
        problem.ungrouped(of_products.contract(3, key.swap(1, 2), 2, 2)),
        of_products.contract(2, problem.grouped(query.swap(1, 2)), 2, 2),
        problem.grouped(problem.drop_out(weights).cast(dtype)).contract(2, gradient, 2, 2),
    ];
    gradients.map(|gradient| Some(gradient.swap(1, 2))).into()
}

impl<'f> Problem<'f> {
    /// `[batch, heads, length, keys]`.
    pub(super) fn scores_shape(&self) -> [usize; 4] {
        let query = self.query.shape();
        [query[0], query[2], query[1], self.key.shape()[1]]
    }

    /// The heads that share a key head become more rows of one product, so that no key or value is repeated.
    fn grouped(&self, by_head: Value<'f>) -> Value<'f> {
        let ([_, heads, length, _], kv_heads) = (self.scores_shape(), self.key.shape()[2]);
        by_head.regroup(1..3, &[kv_heads, heads / kv_heads * length])
    }

    fn ungrouped(&self, grouped: Value<'f>) -> Value<'f> {
        grouped.regroup(1..3, &self.scores_shape()[1..3])
    }

    /// `[batch, 1, length, keys]`, unless every query sees every key.
    pub(super) fn hidden(&self) -> Option<Value<'f>> {
        let ([batch, _, length, keys], function) = (self.scores_shape(), self.query.function);
        let future = self.settings.is_causal.then(|| causal_mask(function, length, keys));
        let padding = self.padding.map(|padding| padding.reshape(&[batch, 1, 1, keys]));
        let hidden = future.into_iter().chain(padding).reduce(|future, padding| future | padding);
        hidden.map(|hidden| hidden.expand(&[batch, 1, length, keys]))
    }

    /// In f32, and before dropout.
    fn weights(&self) -> Value<'f> {
        let products = self.grouped(self.query.swap(1, 2)).contract_widely(3, self.key.swap(1, 2), 3, 2);
        let scores = self.ungrouped(products) * self.settings.scale;
        match (self.hidden(), self.settings.masked_score) {
            (None, _) => softmax(scores, 3),
            (Some(hidden), Some(score)) => softmax(scores.replace(hidden, score), 3),
            // A row of infinities would give NaN.
            (Some(hidden), None) => {
                softmax(scores.replace(hidden, f64::from(f32::MIN)), 3).replace(hidden, 0.0)
            }
        }
    }

    fn drop_out(&self, pairs: Value<'f>) -> Value<'f> {
        let shape @ [batch, heads, length, keys] = self.scores_shape();
        let gains = |seed| dropout::gains(seed, self.settings.dropout, [batch * heads * length, keys]);
        self.seed.map_or(pairs, |seed| pairs * gains(seed).reshape(&shape))
    }
}
