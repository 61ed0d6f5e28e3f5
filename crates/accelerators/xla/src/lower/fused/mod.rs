//! Fulmen's fused operations. A backward pass computes again what it needs of the forward pass, and XLA merges the two.

mod attention;
mod cross_entropy;
mod cudnn;
mod dropout;
mod layers;
mod norms;
mod update;

pub(crate) use cudnn::cudnn_calls;
use fulmen_fused::{Layer, Op, Operands};
use fulmen_lazy::FusedCall;

use super::Scope;
use crate::hlo::Value;

impl<'f> Scope<'f> {
    /// The outputs that the call asks for.
    pub(super) fn fused(&self, call: &FusedCall) -> Vec<Value<'f>> {
        let inputs: Operands<_> = call.inputs().into_iter().map(|input| Some(self.get(input?))).collect();
        let outputs = call.outputs();
        let results = match call.op() {
            Op::Forward(layer) => match *layer {
                Layer::Linear { widths, is_transposed } => layers::linear(widths, is_transposed, inputs),
                Layer::Embedding { .. } => layers::embedding(inputs),
                Layer::Activation(kind) => layers::activation(kind, inputs),
                Layer::Rotary { theta } => layers::rotary(theta, inputs[0], 1.0),
                Layer::Dropout { probability } => dropout::apply(probability, [inputs[0], inputs[1]]),
                Layer::Norm(norm) => norms::norm(norm, inputs),
                Layer::BatchNorm(norm) => norms::batch_norm(norm, inputs),
                Layer::Attention(settings) => attention::forward(settings, inputs),
                Layer::CrossEntropy(settings) => cross_entropy::forward(settings, inputs),
            },
            Op::Backward(layer) => match *layer {
                Layer::Linear { widths, is_transposed } => {
                    layers::linear_backward(widths, is_transposed, inputs)
                }
                Layer::Embedding { padding } => layers::embedding_backward(padding, inputs, &outputs),
                Layer::Activation(kind) => layers::activation_backward(kind, inputs),
                Layer::Rotary { theta } => layers::rotary(theta, inputs[0], -1.0),
                Layer::Dropout { probability } => dropout::apply(probability, [inputs[0], inputs[2]]),
                Layer::Norm(norm) => norms::norm_backward(norm, inputs),
                Layer::BatchNorm(norm) => norms::batch_norm_backward(norm, inputs),
                Layer::Attention(settings) => attention::backward(settings, inputs),
                Layer::CrossEntropy(settings) => cross_entropy::backward(settings, inputs),
            },
            Op::Cast => inputs,
            Op::Zeros => update::zeros(self.function, &outputs),
            Op::Join => update::join(inputs),
            Op::Split => update::split(inputs, &outputs),
            Op::Accumulate => update::accumulate(&inputs),
            Op::Sums { of_squares } => update::sums(self.function, inputs, *of_squares),
            Op::Update(settings) => update::update(settings, &inputs),
        };
        let wanted = results.into_iter().zip(outputs).filter(|(_, output)| output.is_some());
        wanted.map(|(result, _)| result.expect("a lowering gives what is wanted")).collect()
    }
}
