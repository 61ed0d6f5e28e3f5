//! burn's transformer encoder, put together from the tuned layers.

use burn::nn::activation::Activation;
use burn::nn::attention::{MhaInput, MultiHeadAttention, generate_autoregressive_mask};
use burn::nn::transformer::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderLayer};
use burn::tensor::{Bool, Tensor};

use super::linear::fused_linear;
use crate::Tuned;
use crate::ops::{self, Attention};

/// What self-attention takes. A causal mask is a flag and not a tensor, so that half the work can be skipped.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sequences {
    x: Tensor<3>,
    is_causal: bool,
    padding: Option<Tensor<2, Bool>>,
}

impl Sequences {
    /// `[sequences, length, width]` activations, in which every position sees every other.
    pub fn new(x: Tensor<3>) -> Self {
        Self { x, is_causal: false, padding: None }
    }

    /// Hides from each position those after it.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Hides the positions where the `[sequences, length]` mask is true.
    #[doc(alias = "key_padding_mask")]
    pub fn padded(self, padding: Tensor<2, Bool>) -> Self {
        Self { padding: Some(padding), ..self }
    }

    fn with(&self, x: Tensor<3>) -> Self {
        Self { x, ..self.clone() }
    }
}

/// It gives the context. With `quiet_softmax` it falls back to burn.
impl Tuned<Sequences> for MultiHeadAttention {
    type Output = Tensor<3>;

    fn tuned(&self, input: Sequences) -> Tensor<3> {
        let Sequences { x, is_causal, padding } = input;
        let shape @ [sequences, length, _] = x.dims();
        if self.quiet_softmax {
            let future = is_causal.then(|| generate_autoregressive_mask(sequences, length, &x.device()));
            let input = padding.into_iter().fold(MhaInput::self_attn(x), MhaInput::mask_pad);
            return self.forward(future.into_iter().fold(input, MhaInput::mask_attn)).context;
        }
        let heads = [sequences, length, self.n_heads, self.d_k];
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|layer| {
            fused_linear(layer, &x, heads).unwrap_or_else(|| layer.tuned(x.clone()).reshape(heads))
        });
        let dropout = if self.dropout.training.is_enabled() { self.dropout.prob } else { 0.0 };
        let options = Attention {
            is_causal,
            padding,
            dropout,
            scale: None,
            masked_score: Some(self.min_float),
            draws_like_burn: true,
        };
        let context = ops::attention(query, key, value, options);
        fused_linear(&self.output, &context, shape)
            .unwrap_or_else(|| self.output.tuned(context.reshape(shape)))
    }
}

impl<const D: usize> Tuned<Tensor<D>> for PositionWiseFeedForward {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        let inner = self.linear_inner.tuned(input);
        let active = match &self.activation {
            Activation::Gelu(gelu) => gelu.tuned(inner),
            Activation::Relu(relu) => relu.tuned(inner),
            Activation::SwiGlu(swiglu) => swiglu.tuned(inner),
            other => other.forward(inner),
        };
        self.linear_outer.tuned(self.dropout.forward(active))
    }
}

impl Tuned<Sequences> for TransformerEncoderLayer {
    type Output = Tensor<3>;

    fn tuned(&self, input: Sequences) -> Tensor<3> {
        // The branch is on the left, because nothing else holds it and so the sum can reuse its memory.
        let attend = |x: Tensor<3>, seen| self.dropout.forward(self.mha.tuned(input.with(seen))) + x;
        let feed = |x: Tensor<3>, seen| self.dropout.forward(self.pwff.tuned(seen)) + x;
        let x = input.x.clone();
        if self.norm_first {
            let x = attend(x.clone(), self.norm_2.tuned(x));
            feed(x.clone(), self.norm_1.tuned(x))
        } else {
            let x = self.norm_1.tuned(attend(x.clone(), x));
            self.norm_2.tuned(feed(x.clone(), x))
        }
    }
}

impl Tuned<Sequences> for TransformerEncoder {
    type Output = Tensor<3>;

    fn tuned(&self, input: Sequences) -> Tensor<3> {
        self.layers.iter().fold(input.x.clone(), |x, layer| layer.tuned(input.with(x)))
    }
}
