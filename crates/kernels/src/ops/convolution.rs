//! Convolution over images.

use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, Tensor, module};

use super::{check_bias, convert};
use crate::cpu;
use crate::graph::is_on_flex;

/// Convolves `[batch, channels, height, width]` images with a `[filters, channels / groups, rows, columns]` weight.
#[track_caller]
pub fn conv2d(
    x: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
) -> Tensor<4> {
    let (images @ [_, channels, height, width], kernel @ [filters, in_group, rows, columns]) =
        (x.dims(), weight.dims());
    let ConvOptions { stride, padding, dilation, groups } = options;
    assert!(
        groups > 0 && channels == in_group * groups && filters.is_multiple_of(groups),
        "conv2d: an input of shape {images:?} does not fit a weight of shape {kernel:?} with groups = {groups}"
    );
    check_bias("conv2d", bias.as_ref(), filters, &kernel);
    let Some(axes) = cpu::axes([height, width], [rows, columns], stride, dilation, padding) else {
        panic!(
            "conv2d: no window of a weight of shape {kernel:?} fits an input of shape {images:?} with {options:?}"
        )
    };
    let (weight, bias) = (convert(weight, x.dtype()), bias.map(|bias| convert(bias, x.dtype())));
    // Flex sums the weight's gradient of f16 in f16, which loses several percent over a large image.
    if x.dtype() == DType::F16 && is_on_flex(&x) {
        return conv2d(x.cast(DType::F32), weight, bias, options).cast(DType::F16);
    }
    cpu::conv2d(&x, &weight, bias.as_ref(), axes, groups)
        .unwrap_or_else(|| module::conv2d(x, weight, bias, options))
}
