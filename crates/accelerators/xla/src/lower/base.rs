//! The operations that every kind of tensor has.

use burn::tensor::{DType, Slice};
use fulmen_lazy::ir::BaseOperationIr as Op;

use super::{Lowered, Scope, indexing};
use crate::hlo::{Fold, Padding, Value};

impl<'f> Scope<'f> {
    pub(super) fn base(&self, op: &Op) -> Lowered<'f> {
        let get = |tensor| self.get(tensor);
        let is_true = |tensor| get(tensor).compare("NE", 0.0);
        Some(vec![match op {
            Op::Reshape(op) => get(&op.input),
            Op::Cast(op) => get(&op.input),
            Op::Expand(op) => get(&op.input).expand(&op.out.shape),
            Op::SwapDims(op) => get(&op.input).swap(op.dim1, op.dim2),
            Op::Permute(op) => get(&op.input).permute(&op.axes),
            Op::Flip(op) => get(&op.input).flip(op.axes.iter().copied()),
            Op::Cat(op) => Value::concatenate(&Vec::from_iter(op.tensors.iter().map(get)), op.dim),
            Op::RepeatDim(op) => {
                let once = get(&op.tensor).regroup(op.dim..op.dim, &[1]);
                once.expand(&once.shape_with(op.dim, op.times))
            }
            Op::Unfold(op) => {
                let places = [op.out.shape[op.dim], op.size];
                let indices =
                    self.function.iota(&places, 0) * op.step as f64 + self.function.iota(&places, 1);
                let windows = indexing::select(get(&op.input), op.dim, indices);
                let within = op.dim + 1;
                windows.permute(&Vec::from_iter(
                    (0..windows.rank()).filter(|&axis| axis != within).chain([within]),
                ))
            }
            Op::Slice(op) => {
                let Block { firsts, steps, reversed } = Block::new(&op.ranges, &op.tensor.shape);
                get(&op.tensor).slice(&firsts, &steps, &op.out.shape).flip(reversed)
            }
            Op::SliceAssign(op) => assign(get(&op.tensor), &op.ranges, get(&op.value)),
            Op::Select(op) => indexing::select(get(&op.tensor), op.dim, get(&op.indices)),
            Op::SelectAssign(op) => indexing::select_assign(
                self.wide(&op.tensor),
                op.dim,
                get(&op.indices),
                get(&op.value),
                op.update,
            ),
            Op::Gather(op) => indexing::gather(get(&op.tensor), op.dim, get(&op.indices)),
            Op::Scatter(op) => {
                indexing::scatter(self.wide(&op.tensor), op.dim, get(&op.indices), get(&op.value), op.update)
            }
            Op::MaskWhere(op) => get(&op.tensor).replace(get(&op.mask), get(&op.value)),
            Op::MaskFill(op) => get(&op.tensor).replace(get(&op.mask), self.scalar(op.value)),
            Op::Equal(op) => get(&op.lhs).compare("EQ", get(&op.rhs)),
            Op::NotEqual(op) => get(&op.lhs).compare("NE", get(&op.rhs)),
            Op::EqualElem(op) => get(&op.lhs).compare("EQ", self.scalar(op.rhs)),
            Op::NotEqualElem(op) => get(&op.lhs).compare("NE", self.scalar(op.rhs)),
            Op::Empty(op) | Op::Zeros(op) => self.function.scalar(0.0, op.out.dtype).expand(&op.out.shape),
            Op::Ones(op) => self.function.scalar(1.0, op.out.dtype).expand(&op.out.shape),
            Op::All(op) => is_true(&op.input).fold_all(Fold::Min),
            Op::Any(op) => is_true(&op.input).fold_all(Fold::Max),
            Op::AllDim(op) => is_true(&op.input).fold(Fold::Min, [op.axis]),
            Op::AnyDim(op) => is_true(&op.input).fold(Fold::Max, [op.axis]),
            Op::ScatterNd(_) | Op::GatherNd(_) => return None,
        }])
    }
}

/// burn's slices with positive steps only, and the axes to reverse afterwards.
#[derive(Default)]
struct Block {
    firsts: Vec<usize>,
    steps: Vec<usize>,
    reversed: Vec<usize>,
}

impl Block {
    fn new(slices: &[Slice], shape: &[usize]) -> Self {
        let mut block = Self::default();
        for (axis, &size) in shape.iter().enumerate() {
            let slice = slices.get(axis).copied().unwrap_or(Slice::full());
            let (range, step) = (slice.to_range(size), slice.step().unsigned_abs());
            // A negative step counts from the range's last element, so it may not reach the first.
            let missed = if slice.is_reversed() { range.len().saturating_sub(1) % step } else { 0 };
            block.firsts.push(range.start + missed);
            block.steps.push(step);
            block.reversed.extend(slice.is_reversed().then_some(axis));
        }
        block
    }
}

fn assign<'f>(tensor: Value<'f>, slices: &[Slice], part: Value<'f>) -> Value<'f> {
    let (function, shape, counts) = (tensor.function, tensor.shape(), part.shape());
    let Block { firsts, steps, reversed } = Block::new(slices, &shape);
    let part = part.flip(reversed).cast(tensor.dtype());
    if steps.iter().all(|&step| step == 1) {
        let firsts = firsts.iter().map(|&first| function.scalar(first as f64, DType::I32));
        let operands: Vec<_> = [tensor, part].into_iter().chain(firsts).collect();
        return function.emit("dynamic_update_slice", &operands, "", &shape, tensor.dtype());
    }
    let placing =
        |axis: usize| Padding::placing(counts[axis], firsts[axis] as isize, steps[axis], shape[axis]);
    let padding: Vec<_> = (0..shape.len()).map(placing).collect();
    let spread = |values: Value<'f>| values.pad(&padding, part.scalar(0.0));
    tensor.replace(spread(part.scalar(1.0).expand(&counts)).compare("NE", 0.0), spread(part))
}
