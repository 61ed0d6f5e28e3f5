//! Instructions that combine many elements into one.

use burn::tensor::DType;

use super::{Target, Value, array, list};

#[derive(Clone, Copy)]
pub(crate) enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

impl Fold {
    pub(crate) fn combine<'f>(self, left: Value<'f>, right: Value<'f>) -> Value<'f> {
        match self {
            Self::Sum => left + right,
            Self::Product => left * right,
            Self::Max => left.max(right),
            Self::Min => left.min(right),
        }
    }

    /// The neutral element for the type of `like`.
    fn start(self, like: Value) -> Value {
        like.scalar(match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max if like.dtype().is_bool() => 0.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        })
    }

    fn region(self, like: Value) -> String {
        like.function.region(like.dtype(), |left, right| self.combine(left, right))
    }
}

/// How a window slides along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    /// The padding before the first element. That after the last follows from the result's size.
    pub(crate) before: isize,
    /// How far apart the input's elements are set.
    pub(crate) spacing: usize,
}

impl Window {
    pub(crate) const POINT: Self = Self { size: 1, stride: 1, dilation: 1, before: 0, spacing: 1 };

    /// The padding that gives `to` windows over `from` elements.
    pub(crate) fn after(self, from: usize, to: usize) -> isize {
        let span = |count: usize, step: usize| (count as isize - 1) * step as isize;
        span(to, self.stride) + span(self.size, self.dilation) - span(from, self.spacing) - self.before
    }

    /// The window that carries gradients back through this one, with its weights reversed.
    pub(crate) fn transposed(self) -> Self {
        let before = ((self.size - 1) * self.dilation) as isize - self.before;
        Self { stride: self.spacing, spacing: self.stride, before, ..self }
    }

    /// The attributes for sliding `windows` from one shape to another, except the two dilations.
    fn attributes(windows: &[Self], from: &[usize], to: &[usize]) -> String {
        let pair = |axis: usize| {
            format!("[{}, {}]", windows[axis].before, windows[axis].after(from[axis], to[axis]))
        };
        let (count, strides) = (windows.len(), array(windows.iter().map(|window| window.stride)));
        format!(
            "window_strides = {strides}, padding = dense<[{}]> : tensor<{count}x2xi64>",
            list((0..count).map(pair))
        )
    }
}

impl<'f> Value<'f> {
    /// The `axes` are kept, with size 1.
    pub(crate) fn fold(self, fold: Fold, axes: impl IntoIterator<Item = usize>) -> Self {
        let (axes, shape) = (Vec::from_iter(axes), self.shape());
        let sizes = || (0..shape.len()).map(|axis| (!axes.contains(&axis)).then_some(shape[axis]));
        let (operands, rest) = ([self, fold.start(self)], Vec::from_iter(sizes().flatten()));
        let tail = format!("{} {{dimensions = {}}}", fold.region(self), array(&axes));
        let folded = self.function.emit("reduce", &operands, &tail, &rest, self.dtype());
        folded.reshape(&Vec::from_iter(sizes().map(|size| size.unwrap_or(1))))
    }

    pub(crate) fn fold_all(self, fold: Fold) -> Self {
        self.fold(fold, 0..self.rank())
    }

    pub(crate) fn mean(self, axis: usize) -> Self {
        self.fold(Fold::Sum, [axis]) / self.shape()[axis] as f64
    }

    /// Folds each place of a window, which has an entry for every axis.
    pub(crate) fn fold_windows(self, fold: Fold, windows: &[Window], shape: &[usize]) -> Self {
        let operands = [self, fold.start(self)];
        let tail = format!(
            "{} {{window_dimensions = {}, base_dilations = {}, window_dilations = {}, {}}}",
            fold.region(self),
            array(windows.iter().map(|window| window.size)),
            array(windows.iter().map(|window| window.spacing)),
            array(windows.iter().map(|window| window.dilation)),
            Window::attributes(windows, &self.shape(), shape)
        );
        self.function.emit("reduce_window", &operands, &tail, shape, self.dtype())
    }

    /// `roles` says what the first two axes of this, the kernel and the result are, such as `b, f`.
    /// `groups` is the feature group count and the batch group count.
    pub(crate) fn convolve(
        self,
        kernel: Self,
        windows: &[Window],
        roles: [&str; 3],
        groups: [usize; 2],
        shape: &[usize],
    ) -> Self {
        let [input, weights, output] = roles.map(|roles| format!("[{roles}, {}]", list(0..windows.len())));
        let tail = format!(
            "{{dimension_numbers = #stablehlo.conv<{input}x{weights}->{output}>, lhs_dilation = {}, \
             rhs_dilation = {}, feature_group_count = {} : i64, batch_group_count = {} : i64, {}, {}}}",
            array(windows.iter().map(|window| window.spacing)),
            array(windows.iter().map(|window| window.dilation)),
            groups[0],
            groups[1],
            Window::attributes(windows, &self.shape()[2..], &shape[2..]),
            self.precision()
        );
        self.function.emit("convolution", &[self, kernel], &tail, shape, self.product_type())
    }

    /// Sums the products along one axis of each. The first `batch` axes of both pair up, and the result has
    /// those, then this one's others, then `other`'s.
    pub(crate) fn contract(self, own_axis: usize, other: Self, other_axis: usize, batch: usize) -> Self {
        self.contract_in(self.product_type(), own_axis, other, other_axis, batch)
    }

    /// The same, with a result that is never rounded to 16 bits.
    pub(crate) fn contract_widely(
        self,
        own_axis: usize,
        other: Self,
        other_axis: usize,
        batch: usize,
    ) -> Self {
        let dtype = if self.is_half() { DType::F32 } else { self.dtype() };
        self.contract_in(dtype, own_axis, other, other_axis, batch)
    }

    fn contract_in(
        self,
        dtype: DType,
        own_axis: usize,
        other: Self,
        other_axis: usize,
        batch: usize,
    ) -> Self {
        let (mut shape, mut others) = (self.shape(), other.shape());
        shape.remove(own_axis);
        others.remove(other_axis);
        shape.extend(&others[batch..]);
        let tail = format!(
            "{{dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{batch}], \
             rhs_batching_dimensions = [{batch}], lhs_contracting_dimensions = [{own_axis}], \
             rhs_contracting_dimensions = [{other_axis}]>, {}}}",
            self.precision(),
            batch = list(0..batch)
        );
        self.function.emit("dot_general", &[self, other.cast(self.dtype())], &tail, &shape, dtype)
    }

    /// Products of 16-bit floats are summed in f32. cuBLAS and cuDNN do that unasked, and have their fastest kernels
    /// for a result in the factors' type.
    fn product_type(self) -> DType {
        if self.is_half() && self.function.target == Target::Portable { DType::F32 } else { self.dtype() }
    }

    /// By default a TPU multiplies in bf16, and a GPU multiplies f32 in TF32.
    fn precision(self) -> String {
        let may_round = match self.function.target {
            Target::Portable => self.dtype() == DType::BF16,
            Target::Nvidia { allows_tf32, .. } => self.is_half() || allows_tf32,
        };
        let level = if may_round { "DEFAULT" } else { "HIGHEST" };
        format!("precision_config = [#stablehlo<precision {level}>, #stablehlo<precision {level}>]")
    }
}
