//! Pooling over the axes after the batch and the channels.

use fulmen_lazy::ir::ModuleOperationIr as Op;

use super::{Lowered, Scope};
use crate::hlo::{Fold, Padding, Value, Window};

impl<'f> Scope<'f> {
    pub(super) fn pooling(&self, op: &Op) -> Lowered<'f> {
        macro_rules! pool {
            (1, $op:ident, $dilation:expr) => {
                Pool::new([$op.kernel_size], [$op.stride], [$op.padding], [$dilation], &$op.x.shape)
            };
            (2, $op:ident, $dilation:expr) => {
                Pool::new($op.kernel_size, $op.stride, $op.padding, $dilation, &$op.x.shape)
            };
        }
        let (get, wide) = (|tensor| self.get(tensor), |tensor| self.wide(tensor));
        Some(vec![match op {
            Op::MaxPool1d(op) => pool!(1, op, op.dilation).max(wide(&op.x), &op.out.shape),
            Op::MaxPool2d(op) => pool!(2, op, op.dilation).max(wide(&op.x), &op.out.shape),
            Op::MaxPool1dWithIndices(op) => {
                return pool!(1, op, op.dilation).arg_max(wide(&op.x), &op.out.shape);
            }
            Op::MaxPool2dWithIndices(op) => {
                return pool!(2, op, op.dilation).arg_max(wide(&op.x), &op.out.shape);
            }
            Op::MaxPool1dWithIndicesBackward(op) => {
                pool!(1, op, op.dilation).max_gradient(wide(&op.grad), get(&op.indices))
            }
            Op::MaxPool2dWithIndicesBackward(op) => {
                pool!(2, op, op.dilation).max_gradient(wide(&op.grad), get(&op.indices))
            }
            Op::AvgPool1d(op) => pool!(1, op, 1).mean(wide(&op.x), op.count_include_pad, &op.out.shape),
            Op::AvgPool2d(op) => pool!(2, op, [1; 2]).mean(wide(&op.x), op.count_include_pad, &op.out.shape),
            Op::AvgPool1dBackward(op) => pool!(1, op, 1).mean_gradient(wide(&op.grad), op.count_include_pad),
            Op::AvgPool2dBackward(op) => {
                pool!(2, op, [1; 2]).mean_gradient(wide(&op.grad), op.count_include_pad)
            }
            Op::AdaptiveAvgPool1d(op) => adaptive_mean(wide(&op.x), &op.out.shape),
            Op::AdaptiveAvgPool2d(op) => adaptive_mean(wide(&op.x), &op.out.shape),
            Op::AdaptiveAvgPool3d(op) => adaptive_mean(wide(&op.x), &op.out.shape),
            Op::AdaptiveAvgPool1dBackward(op) => adaptive_mean_gradient(wide(&op.grad), &op.out.shape),
            Op::AdaptiveAvgPool2dBackward(op) => adaptive_mean_gradient(wide(&op.grad), &op.out.shape),
            Op::AdaptiveAvgPool3dBackward(op) => adaptive_mean_gradient(wide(&op.grad), &op.out.shape),
            _ => return None,
        }])
    }
}

/// A window for every axis of the input. The output's shape says whether a last, partial window counts.
struct Pool {
    windows: Vec<Window>,
    input: Vec<usize>,
}

impl Pool {
    fn new<const N: usize>(
        size: [usize; N],
        stride: [usize; N],
        padding: [usize; N],
        dilation: [usize; N],
        input: &[usize],
    ) -> Self {
        let window = |axis: usize| Window {
            size: size[axis],
            stride: stride[axis],
            dilation: dilation[axis],
            before: padding[axis] as isize,
            spacing: 1,
        };
        Self {
            windows: [Window::POINT; 2].into_iter().chain((0..N).map(window)).collect(),
            input: input.to_vec(),
        }
    }

    fn max<'f>(&self, x: Value<'f>, output: &[usize]) -> Value<'f> {
        x.fold_windows(Fold::Max, &self.windows, output)
    }

    /// The maxima, and the first place of each in its flattened channel.
    fn arg_max<'f>(&self, x: Value<'f>, output: &[usize]) -> Lowered<'f> {
        let best = self.max(x, output);
        let first = self.taps().into_iter().map(|tap| {
            let value = self.read(x, &tap, f64::NEG_INFINITY, output);
            let place = self.read(self.places(x), &tap, f64::INFINITY, output);
            place.replace(value.compare("NE", best) & value.compare("EQ", value), f64::INFINITY)
        });
        Some(vec![best, first.reduce(Value::min)?])
    }

    /// Selects and pads, which fuse, where a scatter would run one element at a time.
    fn max_gradient<'f>(&self, gradient: Value<'f>, indices: Value<'f>) -> Value<'f> {
        let (output, zero) = (gradient.shape(), gradient.scalar(0.0));
        self.taps().into_iter().fold(zero, |sum, tap| {
            let place = self.read(self.places(gradient), &tap, f64::INFINITY, &output);
            let placing = |axis: usize| {
                let Window { stride, before, .. } = self.windows[axis];
                Padding::placing(output[axis], tap[axis] as isize - before, stride, self.input[axis])
            };
            let padding: Vec<_> = (0..output.len()).map(placing).collect();
            sum + gradient.replace(place.compare("NE", indices), 0.0).pad(&padding, zero)
        })
    }

    /// Each element's offset within a window.
    fn taps(&self) -> Vec<Vec<usize>> {
        self.windows.iter().fold(vec![Vec::new()], |taps, window| {
            let offsets = (0..window.size).map(|index| index * window.dilation);
            offsets.flat_map(|offset| taps.iter().map(move |tap| [&tap[..], &[offset]].concat())).collect()
        })
    }

    /// What each window has at `tap`, which is `filler` in the padding.
    fn read<'f>(&self, x: Value<'f>, tap: &[usize], filler: f64, output: &[usize]) -> Value<'f> {
        let around = |axis: usize| {
            let window = self.windows[axis];
            Padding { before: window.before, after: window.after(self.input[axis], output[axis]), between: 0 }
        };
        let strides: Vec<_> = self.windows.iter().map(|window| window.stride).collect();
        x.pad(&Vec::from_iter((0..tap.len()).map(around)), x.scalar(filler)).slice(tap, &strides, output)
    }

    /// Each input element's index in its flattened channel.
    fn places<'f>(&self, like: Value<'f>) -> Value<'f> {
        let index = |axis| like.function.iota(&self.input, axis);
        (3..self.input.len()).fold(index(2), |outer, axis| outer * self.input[axis] as f64 + index(axis))
    }

    fn mean<'f>(&self, x: Value<'f>, counts_padding: bool, output: &[usize]) -> Value<'f> {
        x.fold_windows(Fold::Sum, &self.windows, output) / self.counts(x, counts_padding, output)
    }

    fn mean_gradient<'f>(&self, gradient: Value<'f>, counts_padding: bool) -> Value<'f> {
        let windows: Vec<_> = self.windows.iter().map(|window| window.transposed()).collect();
        let shares = gradient / self.counts(gradient, counts_padding, &gradient.shape());
        shares.fold_windows(Fold::Sum, &windows, &self.input)
    }

    /// How many elements each window holds. What a partial window has beyond the padding never counts.
    fn counts<'f>(&self, like: Value<'f>, counts_padding: bool, output: &[usize]) -> Value<'f> {
        (2..output.len()).fold(like.scalar(1.0), |product, axis| {
            let Window { size, stride, before, .. } = self.windows[axis];
            let margin = if counts_padding { before as f64 } else { 0.0 };
            let start = like.function.iota(&output[2..], axis - 2) * stride as f64 - before as f64;
            product
                * ((start + size as f64).min(self.input[axis] as f64 + margin) - start.max(-margin)).max(1.0)
        })
    }
}

fn adaptive_mean<'f>(x: Value<'f>, output: &[usize]) -> Value<'f> {
    // Each contraction takes the first of the axes that are left, and puts its result last.
    let sizes = x.shape().into_iter().zip(output).skip(2);
    sizes.fold(x, |x, (from, &to)| x.contract(2, shares(x, from, to), 1, 0))
}

fn adaptive_mean_gradient<'f>(gradient: Value<'f>, input: &[usize]) -> Value<'f> {
    let sizes = input.iter().zip(gradient.shape()).skip(2);
    sizes.fold(gradient, |gradient, (&from, to)| gradient.contract(2, shares(gradient, from, to), 0, 0))
}

/// A `[to, from]` matrix of each element's share in each window. A window holds all that overlap it.
fn shares(like: Value, from: usize, to: usize) -> Value {
    let window = like.function.iota(&[to, from], 0) * from as f64;
    let element = like.function.iota(&[to, from], 1) * to as f64;
    let overlaps = (element + to as f64).compare("GT", window) & element.compare("LT", window + from as f64);
    let weights = overlaps.cast(like.dtype());
    weights / weights.fold(Fold::Sum, [1])
}
