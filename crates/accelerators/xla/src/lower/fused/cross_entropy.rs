//! A linear map with its loss. The logits are whole.

use burn::tensor::DType;
use fulmen_fused::{CrossEntropy, Operands, operands};

use super::layers::{affine, affine_backward};
use crate::hlo::{Fold, Value};
use crate::lower::activations::log_softmax;

/// What both passes start from. Each has a row for each target.
struct Rows<'f> {
    /// The logarithms of the probabilities.
    logs: Value<'f>,
    is_target: Value<'f>,
    is_ignored: Option<Value<'f>>,
}

impl<'f> Rows<'f> {
    fn new(settings: CrossEntropy, [x, weight, targets]: [Value<'f>; 3], bias: Option<Value<'f>>) -> Self {
        // Rounded first, so that XLA keeps them in 16 bits between the passes.
        let logs = log_softmax(affine(x, weight, bias, settings.is_transposed).cast(x.dtype()).widen(), 1);
        let targets = targets.regroup(1..1, &[1]);
        let targets = if targets.dtype().size() < 4 { targets.cast(DType::I32) } else { targets };
        Self {
            logs,
            is_target: targets.compare("EQ", x.function.iota(&logs.shape(), 1)),
            is_ignored: settings.ignore_index.map(|index| targets.compare("EQ", index as f64)),
        }
    }

    fn zero_ignored(&self, rows: Value<'f>) -> Value<'f> {
        self.is_ignored.map_or(rows, |is_ignored| rows.replace(is_ignored, 0.0))
    }
}

pub(super) fn forward(settings: CrossEntropy, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(x), Some(weight), bias, Some(targets)] = inputs);
    let (rows, smoothing) = (Rows::new(settings, [x, weight, targets], bias), settings.label_smoothing);
    let mut losses = -rows.logs.scalar(0.0).replace(rows.is_target, rows.logs).fold(Fold::Sum, [1]);
    if smoothing > 0.0 {
        losses = losses * (1.0 - smoothing) - rows.logs.mean(1) * smoothing;
    }
    let targets = targets.regroup(1..1, &[1]).cast(DType::F32);
    let is_no_class = targets.compare("LT", 0.0) | targets.compare("GE", rows.logs.shape()[1] as f64);
    let losses = rows.zero_ignored(losses.replace(is_no_class, f64::NAN));
    let count = rows.zero_ignored(losses.scalar(1.0).expand(&losses.shape())).fold_all(Fold::Sum);
    vec![Some(losses.fold_all(Fold::Sum) / count.max(1.0)), Some(count)]
}

pub(super) fn backward(settings: CrossEntropy, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(gradient), Some(x), Some(weight), bias, Some(targets), _, Some(count)] = inputs);
    let (rows, smoothing) = (Rows::new(settings, [x, weight, targets], bias), settings.label_smoothing);
    let wanted =
        rows.is_target.cast(DType::F32) * (1.0 - smoothing) + smoothing / rows.logs.shape()[1] as f64;
    let of_logits = rows.zero_ignored((rows.logs.exp() - wanted) * (gradient / count.max(1.0)));
    // A NaN in an ignored row would otherwise reach the weight's gradient.
    affine_backward(
        of_logits.cast(x.dtype()),
        [Some(rows.zero_ignored(x)), Some(weight)],
        settings.is_transposed,
    )
}
