//! A model's last linear map together with its loss.

use std::ops::RangeInclusive;

use burn::tensor::activation::log_softmax;
use burn::tensor::{Bool, DType, FloatDType, Int, Tensor};
use fulmen_autodiff::internal::erase;
use fulmen_fused::{Layer, Spec};

use super::{Weight, accumulator, convert, linear};
use crate::cpu;
use crate::fused::Fused;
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
    OnDevice(Box<Tensor<1>>),
}

impl TargetLoss {
    /// How many targets are not ignored. Off the CPU, it waits for the device.
    pub fn count(&self) -> usize {
        match &self.count {
            Count::Known(count) => *count,
            Count::OnDevice(count) => count.clone().into_scalar::<f64>() as usize,
        }
    }
}

/// The cross-entropy of the logits [`linear(x, weight, bias)`](linear()) against a class for each row.
///
/// The CPU kernel skips ignored rows and holds the logits of one block of rows at a time, which gives its loss and
/// its gradients. With many classes a block has at most 512 rows. A GPU holds a block of at most 2²⁶ logits, and
/// computes it again in the backward pass.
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
        .unwrap_or_else(|| fused(x, weight, bias, targets, options))
}

fn fused(
    mut x: Tensor<2>,
    weight: Weight,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
    mut options: CrossEntropy,
) -> TargetLoss {
    // A scalar that the targets' type cannot hold would wrap around.
    options.ignore_index.take_if(|index| !values_of(targets.dtype()).contains(index));
    let (CrossEntropy { ignore_index, label_smoothing }, dtype, [rows, _]) = (options, x.dtype(), x.dims());
    let is_transposed = weight.base.is_transposed && weight.adapter.is_none();
    let layer =
        Layer::CrossEntropy(fulmen_fused::CrossEntropy { is_transposed, ignore_index, label_smoothing });
    let Some(fused) = Fused::find(layer, &x, &[weight.base.stored.shape()]) else {
        return portable(x, weight, bias, targets, options);
    };
    let base = weight.base.convert(dtype);
    // An adapter's factors become more inputs of the one product.
    let matrix = match weight.adapter {
        Some(adapter) => {
            let seen = zero_where(x.clone(), ignore_index.map(|index| is_index(&targets, index)));
            let (hidden, up) = linear::low_rank_factors(seen, adapter);
            x = Tensor::cat(vec![x, hidden], 1);
            Tensor::cat(vec![base.into_tensor(), up.into_tensor()], 0)
        }
        None => base.stored,
    };
    let inputs = [Some(erase(x)), Some(erase(matrix)), bias.map(|bias| convert(bias, dtype))];
    let scalar = Spec::new([1], DType::F32);
    let (mean, [count]) = fused.with(Some(targets)).apply(inputs, scalar.clone(), [Some(scalar)]);
    let count = count.filter(|_| ignore_index.is_some()).map(Box::new);
    TargetLoss { mean, count: count.map_or(Count::Known(rows), Count::OnDevice) }
}

/// A column that is true for the rows with this target.
fn is_index(targets: &Tensor<1, Int>, index: i64) -> Tensor<2, Bool> {
    targets.clone().equal_scalar(index).unsqueeze_dim(1)
}

fn zero_where(rows: Tensor<2>, is_ignored: Option<Tensor<2, Bool>>) -> Tensor<2> {
    is_ignored.into_iter().fold(rows, |rows, is_ignored| rows.mask_fill(is_ignored, 0.0))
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
    let is_ignored = options.ignore_index.map(|index| is_index(&targets, index));
    let zero_ignored = |rows| zero_where(rows, is_ignored.clone());
    let (held, targets) = (values_of(targets.dtype()), targets.reshape([rows, 1]));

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
    let count = is_ignored.bool_not().int().sum().cast(FloatDType::from(wide));
    let mean = total / count.clone().clamp_min(1.0);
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
