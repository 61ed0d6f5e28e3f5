//! Convolutions over one to three axes, plain and transposed.
//!
//! A transposed convolution is a plain one's gradient by its input, so three formulas serve them all.

use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use fulmen_lazy::ir::{ModuleOperationIr as Op, TensorIr};

use super::{Lowered, Scope};
use crate::hlo::{Fold, Value, Window};

impl<'f> Scope<'f> {
    pub(super) fn convolution(&self, op: &Op) -> Lowered<'f> {
        // burn has a type for each operation and number of axes, and they share only their fields' names.
        macro_rules! plain {
            ($op:ident) => {
                Convolution::plain(ConvOptions::from($op.options.clone()), &$op.weight)
            };
        }
        macro_rules! transposed {
            ($op:ident) => {
                Convolution::transposed(ConvTransposeOptions::from($op.options.clone()), &$op.weight)
            };
        }
        macro_rules! lowerings {
            ($([$($variant:ident),*]($op:ident) => $lowering:expr,)*) => {
                match op {
                    $($(Op::$variant($op) => $lowering,)*)*
                    _ => return None,
                }
            };
        }
        let get = |tensor| self.get(tensor);
        let biased = |x: Value<'f>, bias: &Option<TensorIr>| {
            bias.as_ref().map_or(x, |bias| x + self.get(bias).broadcast_in_dim([1], &x.shape()))
        };
        Some(vec![lowerings! {
            [Conv1d, Conv2d, Conv3d](op) =>
                biased(plain!(op).forward(get(&op.x), get(&op.weight), &op.out.shape), &op.bias),
            [Conv1dXBackward, Conv2dXBackward, Conv3dXBackward](op) =>
                plain!(op).input_gradient(get(&op.output_grad), get(&op.weight), &op.out.shape),
            [Conv1dWeightBackward, Conv2dWeightBackward, Conv3dWeightBackward](op) =>
                plain!(op).weight_gradient(get(&op.x), get(&op.output_grad), &op.out.shape),
            [ConvTranspose1d, ConvTranspose2d, ConvTranspose3d](op) =>
                biased(transposed!(op).input_gradient(get(&op.x), get(&op.weight), &op.out.shape), &op.bias),
            [ConvTranspose1dWeightBackward, ConvTranspose2dWeightBackward, ConvTranspose3dWeightBackward](op) =>
                transposed!(op).weight_gradient(get(&op.output_grad), get(&op.x), &op.out.shape),
            [Conv1dBiasBackward, Conv2dBiasBackward, Conv3dBiasBackward](op) =>
                sum_by_channel(self.wide(&op.output_grad)),
            [ConvTranspose1dBiasBackward, ConvTranspose2dBiasBackward, ConvTranspose3dBiasBackward](op) =>
                sum_by_channel(self.wide(&op.output_grad)),
        }])
    }
}

fn sum_by_channel(x: Value) -> Value {
    x.fold(Fold::Sum, (0..x.rank()).filter(|&axis| axis != 1))
}

struct Convolution {
    windows: Vec<Window>,
    groups: usize,
}

impl Convolution {
    const USUAL_ROLES: [&str; 3] = ["b, f", "o, i", "b, f"];

    fn plain<const N: usize>(options: ConvOptions<N>, weight: &TensorIr) -> Self {
        let ConvOptions { stride, padding, dilation, groups, .. } = options;
        Self::new(weight, stride, padding.map(|(before, _)| before), dilation, groups)
    }

    /// The plain convolution that leads from a transposed one's output back to its input.
    fn transposed<const N: usize>(options: ConvTransposeOptions<N>, weight: &TensorIr) -> Self {
        Self::new(weight, options.stride, options.padding, options.dilation, options.groups)
    }

    fn new<const N: usize>(
        weight: &TensorIr,
        stride: [usize; N],
        before: [usize; N],
        dilation: [usize; N],
        groups: usize,
    ) -> Self {
        let window = |axis: usize| Window {
            size: weight.shape[2 + axis],
            stride: stride[axis],
            dilation: dilation[axis],
            before: before[axis] as isize,
            spacing: 1,
        };
        Self { windows: (0..N).map(window).collect(), groups }
    }

    fn forward<'f>(&self, x: Value<'f>, weight: Value<'f>, shape: &[usize]) -> Value<'f> {
        x.convolve(weight, &self.windows, Self::USUAL_ROLES, [self.groups, 1], shape)
    }

    fn input_gradient<'f>(&self, gradient: Value<'f>, weight: Value<'f>, shape: &[usize]) -> Value<'f> {
        // Within each group, the input and output channels change places.
        let by_group = weight.regroup(0..1, &[self.groups, weight.shape()[0] / self.groups]);
        let mirrored = by_group.swap(1, 2).regroup(0..2, &[shape[1]]).flip(2..shape.len());
        let windows: Vec<_> = self.windows.iter().map(|window| window.transposed()).collect();
        gradient.convolve(mirrored, &windows, Self::USUAL_ROLES, [self.groups, 1], shape)
    }

    /// The gradient slides over the input as a kernel, with the batch for its channels.
    fn weight_gradient<'f>(&self, x: Value<'f>, gradient: Value<'f>, shape: &[usize]) -> Value<'f> {
        let swapped = |(window, &size): (&Window, _)| Window {
            size,
            stride: window.dilation,
            dilation: window.stride,
            ..*window
        };
        let windows: Vec<_> = self.windows.iter().zip(&gradient.shape()[2..]).map(swapped).collect();
        x.convolve(gradient, &windows, ["f, b", "i, o", "f, b"], [1, self.groups], shape)
    }
}
