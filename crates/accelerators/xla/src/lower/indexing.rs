//! Reading and writing at indices. XLA clamps a read that is out of range, and skips such a write.

use burn::tensor::IndexingUpdateOp;

use crate::hlo::{Fold, Value, array, list};

/// The slices of `tensor` at `indices`, whose axes take the place of `axis`.
pub(super) fn select<'f>(tensor: Value<'f>, axis: usize, indices: Value<'f>) -> Value<'f> {
    let (whole, places) = (tensor.shape(), indices.shape());
    let shape = [&whole[..axis], &places, &whole[axis + 1..]].concat();
    let tail = format!(
        "{{dimension_numbers = #stablehlo.gather<offset_dims = [{}], collapsed_slice_dims = [{axis}], \
         start_index_map = [{axis}], index_vector_dim = {}>, slice_sizes = {}}}",
        list((0..axis).chain(axis + places.len()..shape.len())),
        places.len(),
        array(tensor.shape_with(axis, 1))
    );
    tensor.function.emit("gather", &[tensor, indices], &tail, &shape, tensor.dtype())
}

/// Writes where [`select`] reads.
pub(super) fn select_assign<'f>(
    tensor: Value<'f>,
    axis: usize,
    indices: Value<'f>,
    values: Value<'f>,
    update: IndexingUpdateOp,
) -> Value<'f> {
    let window = list((0..axis).chain(axis + indices.rank()..values.rank()));
    write(tensor, axis, indices, values, update, &format!("update_window_dims = [{window}]"))
}

/// For each element of `indices`, the element of `tensor` with that index along `axis`, and its own elsewhere.
pub(super) fn gather<'f>(tensor: Value<'f>, axis: usize, indices: Value<'f>) -> Value<'f> {
    let rank = tensor.rank();
    let tail = format!(
        "{{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [{axis}], operand_batching_dims = [{others}], \
         start_indices_batching_dims = [{others}], start_index_map = [{axis}], index_vector_dim = {rank}>, \
         slice_sizes = {}}}",
        array(vec![1; rank]),
        others = other_axes(tensor, axis)
    );
    tensor.function.emit("gather", &[tensor, indices], &tail, &indices.shape(), tensor.dtype())
}

/// Writes where [`gather`] reads.
pub(super) fn scatter<'f>(
    tensor: Value<'f>,
    axis: usize,
    indices: Value<'f>,
    values: Value<'f>,
    update: IndexingUpdateOp,
) -> Value<'f> {
    let others = other_axes(tensor, axis);
    let batching = format!("input_batching_dims = [{others}], scatter_indices_batching_dims = [{others}]");
    write(tensor, axis, indices, values, update, &batching)
}

fn other_axes(tensor: Value, axis: usize) -> String {
    list((0..tensor.rank()).filter(|&other| other != axis))
}

/// `others` says what the axes other than `axis` are.
fn write<'f>(
    tensor: Value<'f>,
    axis: usize,
    indices: Value<'f>,
    values: Value<'f>,
    update: IndexingUpdateOp,
    others: &str,
) -> Value<'f> {
    let (function, dtype) = (tensor.function, tensor.dtype());
    let combine = function.region(dtype, |old, new| match update {
        IndexingUpdateOp::Assign => new,
        IndexingUpdateOp::Add => Fold::Sum.combine(old, new),
        IndexingUpdateOp::Mul => Fold::Product.combine(old, new),
        IndexingUpdateOp::Min => Fold::Min.combine(old, new),
        IndexingUpdateOp::Max => Fold::Max.combine(old, new),
    });
    let tail = format!(
        "{combine} {{scatter_dimension_numbers = #stablehlo.scatter<{others}, inserted_window_dims = [{axis}], \
         scatter_dims_to_operand_dims = [{axis}], index_vector_dim = {}>}}",
        indices.rank()
    );
    function.emit("scatter", &[tensor, indices, values.cast(dtype)], &tail, &tensor.shape(), dtype)
}
