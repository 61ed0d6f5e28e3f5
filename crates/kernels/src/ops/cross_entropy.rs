//! A model's last linear map together with its loss.

use std::ops::RangeInclusive;

use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, FloatDType, Int, Tensor};

use super::{Weight, accumulator, convert, linear};
use crate::cpu;
use crate::graph::Input;

/// The settings of [`linear_cross_entropy`], with PyTorch's meanings and defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct CrossEntropy {
    pub(crate) ignore_index: Option<i64>,
    pub(crate) label_smoothing: f64,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { ignore_index: Some(-100), label_smoothing: 0.0 }
    }
}

impl CrossEntropy {
    /// Rows with this target have no loss and no gradient, and do not count in the mean. The default is -100.
    pub fn ignore_index(self, index: i64) -> Self {
        Self { ignore_index: Some(index), ..self }
    }

    /// Spreads this share of each target evenly over all classes. The default is 0.
    ///
    /// # Panics
    /// If it is not from 0 to 1.
    #[track_caller]
    pub fn label_smoothing(self, share: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&share),
            "linear_cross_entropy: label smoothing must be from 0 to 1, not {share}"
        );
        Self { label_smoothing: share, ..self }
    }
}

/// A loss over the targets that are not ignored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TargetLoss {
    /// Their mean loss, or 0 if there are none. It is f32, unless the input is f64.
    pub mean: Tensor<1>,
    count: Count,
}

#[derive(Clone, Debug)]
enum Count {
    Known(usize),
    OnDevice(Box<Tensor<1, Int>>),
}

impl TargetLoss {
    /// How many targets are not ignored. Off the CPU, it waits for the device.
    pub fn count(&self) -> usize {
        match &self.count {
            Count::Known(count) => *count,
            Count::OnDevice(count) => count.clone().into_scalar::<i64>() as usize,
        }
    }
}

/// The cross-entropy of the logits [`linear(x, weight, bias)`](linear()) against a class for each row.
///
/// The CPU kernel skips ignored rows and holds the logits of one block of rows at a time, which gives its loss and
/// its gradients. With many classes a block has at most 512 rows.
///
/// # Panics
/// In the CPU kernel, if a target is neither a class nor ignored. Elsewhere that makes the loss NaN, because a
/// check would wait for the device.
#[track_caller]
pub fn linear_cross_entropy(
    x: Tensor<2>,
    weight: impl Into<Weight>,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
    options: CrossEntropy,
) -> TargetLoss {
    let (weight, shape) = (weight.into(), x.dims());
    weight.check("linear_cross_entropy", &shape, bias.as_ref());
    assert!(
        targets.dims() == [shape[0]],
        "linear_cross_entropy: an input of shape {shape:?} needs a target for each row, not targets of shape {:?}",
        targets.dims()
    );
    tuned(&x, &weight, bias.as_ref(), &targets, options)
        .unwrap_or_else(|| portable(x, weight, bias, targets, options))
}

fn tuned(
    x: &Tensor<2>,
    weight: &Weight,
    bias: Option<&Tensor<1>>,
    targets: &Tensor<1, Int>,
    options: CrossEntropy,
) -> Option<TargetLoss> {
    // Ask first, so that no factor is prepared for a kernel that will not run.
    Input::new(x)?;
    let base = (x.clone(), weight.base.clone().convert(x.dtype()));
    let adapter = weight.adapter.clone().map(|adapter| linear::low_rank_factors(x.clone(), adapter));
    let bias = bias.map(|bias| convert(bias.clone(), x.dtype()));
    let (mean, count) = cpu::linear_cross_entropy(base, adapter, bias.as_ref(), targets, options)?;
    Some(TargetLoss { mean, count: Count::Known(count) })
}

fn portable(
    x: Tensor<2>,
    weight: Weight,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
    options: CrossEntropy,
) -> TargetLoss {
    let ([rows, _], [_, classes], wide) = (x.dims(), weight.base.dims(), accumulator(x.dtype()));
    let targets = targets.reshape([rows, 1]);
    // A scalar that the targets' type cannot hold would wrap around.
    let held = values_of(targets.dtype());
    let ignore_index = options.ignore_index.filter(|index| held.contains(index));
    let is_ignored = ignore_index.map(|index| targets.clone().equal_scalar(index));
    let zero_ignored = |rows: Tensor<2>| match &is_ignored {
        Some(is_ignored) => rows.mask_fill(is_ignored.clone(), 0.0),
        None => rows,
    };

    // A NaN in an ignored row would otherwise reach the weight's gradient.
    let logs = log_softmax(linear(zero_ignored(x), weight, bias).cast(wide), 1);
    let nearest = targets.clone().clamp(0, (classes as i64 - 1).min(*held.end()));
    let mut losses = -logs.clone().gather(1, nearest.clone());
    if options.label_smoothing > 0.0 {
        losses = losses * (1.0 - options.label_smoothing) - logs.mean_dim(1) * options.label_smoothing;
    }
    let total = zero_ignored(losses.mask_fill(nearest.not_equal(targets), f32::NAN)).sum();

    let Some(is_ignored) = is_ignored else {
        return TargetLoss { mean: total / rows.max(1) as f64, count: Count::Known(rows) };
    };
    let count = is_ignored.bool_not().int().sum();
    let mean = total / count.clone().cast(FloatDType::from(wide)).clamp_min(1.0);
    TargetLoss { mean, count: Count::OnDevice(Box::new(count)) }
}

/// The values of an integer type that an `i64` can name.
fn values_of(dtype: DType) -> RangeInclusive<i64> {
    let unused = 64 - 8 * dtype.size();
    match dtype.is_uint() {
        true => 0..=i64::try_from(u64::MAX >> unused).unwrap_or(i64::MAX),
        false => i64::MIN >> unused..=i64::MAX >> unused,
    }
}
