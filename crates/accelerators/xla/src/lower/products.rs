//! Matrix products.

use fulmen_lazy::ir::{FloatOperationIr, OperationIr, TensorIr};

use super::Scope;
use crate::hlo::Value;

/// Over the last two axes, with the others broadcast.
pub(super) fn matmul<'f>(left: Value<'f>, right: Value<'f>) -> Value<'f> {
    matmul_by(Value::contract, left, right)
}

pub(super) fn matmul_by<'f>(
    contract: impl Fn(Value<'f>, usize, Value<'f>, usize, usize) -> Value<'f>,
    left: Value<'f>,
    right: Value<'f>,
) -> Value<'f> {
    let (own, others) = (left.shape(), right.shape());
    let batch = own.len() - 2;
    if others[..batch].iter().all(|&size| size == 1) {
        return contract(left, batch + 1, right.reshape(&others[batch..]), 0, 0);
    }
    let common: Vec<_> =
        (0..batch).map(|axis| if own[axis] == 1 { others[axis] } else { own[axis] }).collect();
    let [left, right] = [left, right].map(|side| side.expand(&[&common, &side.shape()[batch..]].concat()));
    contract(left, batch + 1, right, batch, batch)
}

impl<'f> Scope<'f> {
    /// The sum over `axes` as one product, if `tensor` is a batch of products and they are its batch axes.
    ///
    /// That is how burn finds the gradient of a weight that a batch shares. XLA would keep it as written,
    /// with a whole gradient in memory for each item.
    pub(super) fn summed_products(&self, tensor: &TensorIr, axes: &[usize]) -> Option<Value<'f>> {
        let OperationIr::Float(_, FloatOperationIr::Matmul(op)) = self.origin(tensor)? else { return None };
        let batch = tensor.shape.len() - 2;
        let is_whole_batch = axes.iter().all(|&axis| axis < batch)
            && (0..batch).all(|axis| axes.contains(&axis) || tensor.shape[axis] == 1);
        if !is_whole_batch || op.lhs.shape[..batch] != op.rhs.shape[..batch] {
            return None;
        }
        let rows = |side: Value<'f>| side.regroup(0..batch + 1, &[side.shape()[..=batch].iter().product()]);
        Some(rows(self.get(&op.lhs).swap(batch, batch + 1)).contract(0, rows(self.get(&op.rhs)), 0, 0))
    }
}
