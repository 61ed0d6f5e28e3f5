//! Scaled dot-product attention.

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, DType, Tensor};
use fulmen_autodiff::internal::erase;
use fulmen_fused::{Layer, Spec};

use super::{accumulator, dropout, sums_in_f16};
use crate::cpu;
use crate::fused::Fused;

/// The settings of [`attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    pub(crate) is_causal: bool,
    pub(crate) padding: Option<Tensor<2, Bool>>,
    pub(crate) dropout: f64,
    pub(crate) scale: Option<f64>,
    /// burn's layer gives masked keys a finite score, so a query that sees no key weighs all of them alike.
    pub(crate) masked_score: Option<f64>,
    /// Whether dropout makes the draws that burn's layer makes. The CPU's kernel must then keep the whole mask, and
    /// a fused operation draws its own.
    pub(crate) draws_like_burn: bool,
}

impl Attention {
    /// Hides from each query the keys after it. The last query lines up with the last key.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Hides the keys where the `[batch, keys]` mask is true.
    #[doc(alias = "key_padding_mask")]
    pub fn padding(self, mask: Tensor<2, Bool>) -> Self {
        Self { padding: Some(mask), ..self }
    }

    /// Applies [`dropout`](super::dropout()) to the weights.
    ///
    /// # Panics
    /// If it is not at least 0 and below 1.
    #[track_caller]
    pub fn dropout(self, probability: f64) -> Self {
        assert!(
            (0.0..1.0).contains(&probability),
            "attention: dropout must be at least 0 and below 1, not {probability}"
        );
        Self { dropout: probability, ..self }
    }

    /// Multiplies the scores by this, in place of one over the square root of the head size.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    pub(crate) fn scale_for(&self, size: usize) -> f64 {
        self.scale.unwrap_or_else(|| (size as f64).sqrt().recip())
    }

    fn may_hide_all_keys(&self, length: usize, keys: usize) -> bool {
        self.padding.is_some() || (self.is_causal && length > keys)
    }

    pub(crate) fn drop_out(&self, weights: Tensor<4>) -> Tensor<4> {
        let apply = if self.draws_like_burn { dropout::like_burn } else { dropout::always };
        apply(weights, self.dropout)
    }
}

/// `softmax(query · keyᵀ · scale) · value` for each head, in the layout that projections give.
///
/// The query and the result are `[batch, length, heads, size]`, and the key and the value are
/// `[batch, keys, kv_heads, size]`. Each run of `heads / kv_heads` query heads shares one key and value head.
/// A query that sees no key gives zeros.
#[doc(alias = "scaled_dot_product_attention")]
#[track_caller]
pub fn attention(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>, mut options: Attention) -> Tensor<4> {
    let shapes @ [[batch, _, heads, size], [_, keys, kv_heads, _], _] =
        [&query, &key, &value].map(Tensor::dims);
    assert!(
        shapes[1..] == [[batch, keys, kv_heads, size]; 2] && kv_heads > 0 && heads.is_multiple_of(kv_heads),
        "attention: the query must be [batch, length, heads, size], and the key and the value \
         [batch, keys, kv_heads, size] with heads a multiple of kv_heads, not {shapes:?}"
    );
    let mask = options.padding.as_ref().map_or([batch, keys], Tensor::dims);
    assert!(
        mask == [batch, keys],
        "attention: a key of shape {:?} needs padding of shape [{batch}, {keys}], not {mask:?}",
        shapes[1]
    );
    if ![&query, &key, &value].into_iter().any(Tensor::is_autodiff) {
        options.dropout = 0.0;
    }
    let [key, value] = [key, value].map(|tensor| tensor.cast(query.dtype()));
    cpu::attention([&query, &key, &value], &options).unwrap_or_else(|| fused(query, key, value, options))
}

fn fused(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>, options: Attention) -> Tensor<4> {
    let ([batch, length, heads, size], [_, keys, ..]) = (query.dims(), key.dims());
    let layer = Layer::Attention(fulmen_fused::Attention {
        is_causal: options.is_causal,
        scale: options.scale_for(size),
        dropout: options.dropout,
        // Beside a key that is seen, such a score has no weight either.
        masked_score: options.masked_score.filter(|_| options.may_hide_all_keys(length, keys)),
    });
    let Some(fused) = Fused::find(layer, &query, &[key.shape()]) else {
        return portable(query, key, value, &options);
    };
    let seed =
        (options.dropout > 0.0).then(|| fulmen_fused::dropout::seed(&query.device().without_autodiff()));
    let (context, statistics) = (Spec::of(&query), Spec::new([2, batch, heads, length], DType::F32));
    let inputs = [query, key, value].map(|input| Some(erase(input)));
    fused.with(options.padding).with(seed).apply(inputs, context, [Some(statistics)]).0
}

fn portable(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>, options: &Attention) -> Tensor<4> {
    if sums_in_f16(&query) {
        let [query, key, value] = [query, key, value].map(|input| input.cast(DType::F32));
        return portable(query, key, value, options).cast(DType::F16);
    }
    let ([batch, length, heads, size], [_, keys, kv_heads, _]) = (query.dims(), key.dims());
    let dtype = query.dtype();
    // The heads of a group become more rows of one product, so that no key or value is repeated.
    let grouped = |columns| [batch, kv_heads, heads / kv_heads * length, columns];
    let by_head = |columns| [batch, heads, length, columns];

    let future = options.is_causal.then(|| {
        Tensor::<2, Bool>::tril_mask([length, keys], keys as i64 - length as i64, &query.device()).unsqueeze()
    });
    let padding = options.padding.clone().map(|mask| mask.reshape([batch, 1, 1, keys]));
    let expand = |mask: Tensor<4, Bool>| mask.expand([batch, 1, length, keys]);
    let hidden = future.into_iter().chain(padding).reduce(|one, other| expand(one).bool_or(expand(other)));

    let products = query.swap_dims(1, 2).reshape(grouped(size)).matmul(key.permute([0, 2, 3, 1]));
    let mut scores = products.reshape(by_head(keys)).cast(accumulator(dtype)) * options.scale_for(size);
    if let Some(hidden) = &hidden {
        // A row of infinities would give NaN.
        scores = scores.mask_fill(hidden.clone(), options.masked_score.unwrap_or(f32::MIN.into()));
    }
    let mut weights = softmax(scores, 3).cast(dtype);
    if options.dropout > 0.0 {
        weights = options.drop_out(weights);
    }
    let mut context = weights.reshape(grouped(keys)).matmul(value.swap_dims(1, 2)).reshape(by_head(size));
    let gives_zeros = options.may_hide_all_keys(length, keys) && options.masked_score.is_none();
    if let Some(hidden) = hidden.filter(|_| gives_zeros) {
        context = context.mask_fill(hidden.all_dim(3), 0.0);
    }
    context.swap_dims(1, 2)
}
