//! Instructions that move elements and compute nothing.

use std::ops::Range;

use burn::tensor::DType;

use super::{Function, Value, array};

/// What one axis gets before, after and between its elements. A negative amount cuts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Padding {
    pub(crate) before: isize,
    pub(crate) after: isize,
    pub(crate) between: usize,
}

impl Padding {
    /// What puts `count` elements at every `step`th place from `first`, among `size` places.
    pub(crate) fn placing(count: usize, first: isize, step: usize, size: usize) -> Self {
        let spread = Self { between: step - 1, ..Self::default() };
        Self { before: first, after: size as isize - first - spread.applied_to(count) as isize, ..spread }
    }

    fn applied_to(self, size: usize) -> usize {
        (size + size.saturating_sub(1) * self.between).saturating_add_signed(self.before + self.after)
    }
}

impl Function {
    /// Each element's index along `axis`.
    pub(crate) fn iota(&self, shape: &[usize], axis: usize) -> Value<'_> {
        self.emit("iota", &[], &format!("{{iota_dimension = {axis} : i64}}"), shape, DType::I32)
    }
}

impl<'f> Value<'f> {
    fn rearrange(self, name: &str, attributes: &str, shape: &[usize]) -> Self {
        self.function.emit(name, &[self], &format!("{{{attributes}}}"), shape, self.dtype())
    }

    pub(crate) fn reshape(self, shape: &[usize]) -> Self {
        if self.shape() == shape { self } else { self.rearrange("reshape", "", shape) }
    }

    /// Replaces the `axes` by others of these sizes.
    pub(crate) fn regroup(self, axes: Range<usize>, sizes: &[usize]) -> Self {
        let shape = self.shape();
        self.reshape(&[&shape[..axes.start], sizes, &shape[axes.end..]].concat())
    }

    /// Broadcasts, with the last axes aligned.
    pub(crate) fn expand(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            self
        } else {
            self.broadcast_in_dim(shape.len() - self.rank()..shape.len(), shape)
        }
    }

    /// Broadcasts, with its own axes becoming `axes`.
    pub(crate) fn broadcast_in_dim(self, axes: impl IntoIterator<Item = usize>, shape: &[usize]) -> Self {
        self.rearrange("broadcast_in_dim", &format!("broadcast_dimensions = {}", array(axes)), shape)
    }

    pub(crate) fn permute(self, axes: &[usize]) -> Self {
        let shape = self.shape();
        let permuted: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
        self.rearrange("transpose", &format!("permutation = {}", array(axes)), &permuted)
    }

    pub(crate) fn swap(self, one: usize, other: usize) -> Self {
        let mut axes: Vec<_> = (0..self.rank()).collect();
        axes.swap(one, other);
        self.permute(&axes)
    }

    pub(crate) fn flip(self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.rearrange("reverse", &format!("dimensions = {}", array(axes)), &self.shape())
    }

    /// A block of `shape`, with each axis's first index and step.
    pub(crate) fn slice(self, firsts: &[usize], steps: &[usize], shape: &[usize]) -> Self {
        let end = |axis: usize| firsts[axis] + (shape[axis] * steps[axis]).saturating_sub(steps[axis] - 1);
        let (firsts, ends, steps) = (array(firsts), array((0..shape.len()).map(end)), array(steps));
        self.rearrange(
            "slice",
            &format!("start_indices = {firsts}, limit_indices = {ends}, strides = {steps}"),
            shape,
        )
    }

    /// So many entries of one axis.
    pub(crate) fn narrow(self, axis: usize, first: usize, count: usize) -> Self {
        let mut firsts = vec![0; self.rank()];
        firsts[axis] = first;
        self.slice(&firsts, &vec![1; self.rank()], &self.shape_with(axis, count))
    }

    pub(crate) fn flat(self) -> Self {
        self.reshape(&[self.shape().iter().product()])
    }

    /// As a matrix, with a column for each entry of the last axis.
    pub(crate) fn rows(self) -> Self {
        let last = self.rank() - 1;
        self.regroup(0..last, &[self.shape()[..last].iter().product()])
    }

    /// The entry at `index` of the first axis, without that axis.
    pub(crate) fn at(self, index: usize) -> Self {
        self.narrow(0, index, 1).regroup(0..1, &[])
    }

    pub(crate) fn pad(self, padding: &[Padding], filler: Self) -> Self {
        let shape: Vec<_> =
            padding.iter().zip(self.shape()).map(|(axis, size)| axis.applied_to(size)).collect();
        let attributes = format!(
            "{{edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}}}",
            array(padding.iter().map(|axis| axis.before)),
            array(padding.iter().map(|axis| axis.after)),
            array(padding.iter().map(|axis| axis.between))
        );
        self.function.emit("pad", &[self, filler.cast(self.dtype())], &attributes, &shape, self.dtype())
    }

    /// A scalar of its type.
    pub(crate) fn scalar(self, value: f64) -> Self {
        self.function.scalar(value, self.dtype())
    }

    pub(crate) fn concatenate(parts: &[Self], axis: usize) -> Self {
        let shape = parts[0].shape_with(axis, parts.iter().map(|part| part.shape()[axis]).sum());
        let attributes = format!("{{dimension = {axis} : i64}}");
        parts[0].function.emit("concatenate", parts, &attributes, &shape, parts[0].dtype())
    }
}
