//! Linear layers, embeddings, normalization and attention.

use burn::tensor::IndexingUpdateOp;
use fulmen_lazy::ir::{AttentionOpIr, ModuleOperationIr as Op, TensorIr};

use super::products::{matmul, matmul_by};
use super::{Lowered, Scope, indexing};
use crate::hlo::{Fold, Function, Value};

impl<'f> Scope<'f> {
    pub(super) fn layer(&self, op: &Op) -> Lowered<'f> {
        let (get, wide) = (|tensor| self.get(tensor), |tensor| self.wide(tensor));
        let rows = |tensor| self.get(tensor).rows();
        let plus = |x: Value<'f>, bias: &Option<TensorIr>| bias.as_ref().map_or(x, |bias| x + self.get(bias));
        Some(vec![match op {
            Op::Linear(op) => plus(rows(&op.x).contract(1, get(&op.weight), 0, 0), &op.bias),
            Op::LinearXBackward(op) => rows(&op.output_grad).contract(1, get(&op.weight), 1, 0),
            Op::LinearWeightBackward(op) => rows(&op.x).contract(0, rows(&op.output_grad), 0, 0),
            Op::LinearBiasBackward(op) => rows(&op.output_grad).widen().fold(Fold::Sum, [0]),
            Op::Embedding(op) => indexing::select(get(&op.weights), 0, get(&op.indices)),
            Op::EmbeddingBackward(op) => {
                embedding_gradient(get(&op.indices), get(&op.out_grad), &op.out.shape)
            }
            Op::LayerNorm(op) => {
                let (x, last) = (wide(&op.input), op.input.shape.len() - 1);
                let centred = x - x.mean(last);
                let deviation = ((centred * centred).mean(last) + self.scalar(op.epsilon)).unary("sqrt");
                plus(centred / deviation * get(&op.gamma), &op.beta)
            }
            Op::BatchNorm(op) => {
                let channels =
                    |values: Value<'f>| values.reshape(&op.x.shape[1..2]).broadcast_in_dim([1], &op.x.shape);
                let deviation = (wide(&op.variance) + self.scalar(op.epsilon)).unary("sqrt");
                (wide(&op.x) - channels(get(&op.mean))) * channels(wide(&op.gamma) / deviation)
                    + channels(get(&op.beta))
            }
            Op::Attention(op) => self.attention(op),
            _ => return None,
        }])
    }

    /// Over `[batch, heads, positions, features]`. A query that may see no key gives zeros.
    fn attention(&self, op: &AttentionOpIr) -> Value<'f> {
        let products = matmul_by(Value::contract_widely, self.get(&op.query), self.get(&op.key).swap(2, 3));
        let mut scores = match op.options.scale {
            Some(scale) => products * self.scalar(scale),
            None => products / (op.query.shape[3] as f64).sqrt(),
        };
        if let Some(cap) = op.options.softcap.map(|cap| self.scalar(cap)) {
            scores = (scores / cap).unary("tanh") * cap;
        }
        if let Some(mask) = &op.mask {
            scores = scores.replace(self.get(mask), f64::NEG_INFINITY);
        }
        if op.options.is_causal {
            let future = causal_mask(self.function, op.query.shape[2], op.key.shape[2]);
            scores = scores.replace(future, f64::NEG_INFINITY);
        }
        if let Some(bias) = &op.attn_bias {
            scores = scores + self.get(bias);
        }
        let weights = (scores - scores.fold(Fold::Max, [3]).max(f64::from(f32::MIN))).exp();
        let weights = weights / weights.fold(Fold::Sum, [3]).max(f64::from(f32::MIN_POSITIVE));
        matmul(weights.cast(op.value.dtype), self.get(&op.value))
    }
}

/// `[queries, keys]`, true where the key comes after the query. The last query lines up with the last key.
pub(super) fn causal_mask(function: &Function, queries: usize, keys: usize) -> Value<'_> {
    let latest = function.iota(&[queries, keys], 0) + (keys as f64 - queries as f64);
    function.iota(&[queries, keys], 1).compare("GT", latest)
}

/// That of a table of this `shape`, in f32.
pub(super) fn embedding_gradient<'f>(tokens: Value<'f>, gradient: Value<'f>, shape: &[usize]) -> Value<'f> {
    let gradient = gradient.widen();
    indexing::select_assign(gradient.scalar(0.0).expand(shape), 0, tokens, gradient, IndexingUpdateOp::Add)
}
