//! Changes to a tensor on the host. Each is carried out when the tensor is read, so one is in memory at a time.

use burn::store::bridge::{deferred, map_data, to_data};
use burn::store::burn_pack::Tensor;
use burn::tensor::quantization::{BlockLayout, QuantizedBytes};
use burn::tensor::{DType, TensorData};

/// A float tensor in `dtype`. Other kinds stay as they are.
pub(super) fn cast(tensor: Tensor, dtype: DType) -> Tensor {
    if tensor.dtype == dtype || !tensor.dtype.is_float() {
        return tensor;
    }
    let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
    map_data(tensor, name, dtype, shape, move |data| data.convert_dtype(dtype))
}

/// A quantized tensor in f32. Others stay as they are.
pub(super) fn dequantized(tensor: Tensor) -> Tensor {
    let DType::QFloat(scheme) = tensor.dtype else { return tensor };
    let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
    map_data(tensor, name, DType::F32, shape, move |data| {
        let (bytes, shape, _) = data.into_parts();
        let (values, scales) = QuantizedBytes { bytes, scheme, shape: shape.clone() }.into_vec_i8();
        let blocks = scheme.block_size().map(|block| BlockLayout::new(&shape, &block));
        let restore = |(index, value): (usize, i8)| {
            let block = blocks.as_ref().map_or(0, |blocks| blocks.block_of(index));
            scales.global.unwrap_or(1.0) * scales.block[block] * f32::from(value)
        };
        TensorData::new(values.into_iter().enumerate().map(restore).collect(), shape)
    })
}

/// A matrix, transposed if `is_wanted`.
pub(super) fn transposed_if(is_wanted: bool, tensor: Tensor) -> Tensor {
    let (true, &[rows, columns]) = (is_wanted, &tensor.shape[..]) else { return tensor };
    let tensor = dequantized(tensor);
    let (name, dtype) = (tensor.name.clone(), tensor.dtype);
    map_data(tensor, name, dtype, [columns, rows].into(), move |data| {
        let bytes = match dtype.size() {
            8 => transpose::<8>(data.as_bytes(), rows, columns),
            4 => transpose::<4>(data.as_bytes(), rows, columns),
            2 => transpose::<2>(data.as_bytes(), rows, columns),
            _ => transpose::<1>(data.as_bytes(), rows, columns),
        };
        TensorData::from_bytes_vec(bytes, [columns, rows], dtype)
    })
}

fn transpose<const WIDTH: usize>(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
    /// The rows in a block, whose cache lines stay loaded while their columns are copied.
    const BAND: usize = 32;
    let (from, mut to) = (bytes.as_chunks::<WIDTH>().0, vec![[0; WIDTH]; rows * columns]);
    for top in (0..rows).step_by(BAND) {
        for column in 0..columns {
            for row in top..rows.min(top + BAND) {
                to[column * rows + row] = from[row * columns + column];
            }
        }
    }
    to.into_flattened()
}

/// One of `count` equal blocks of a tensor's rows. There is none if the rows do not divide evenly.
pub(super) fn part(tensor: Tensor, index: usize, count: usize) -> Option<Tensor> {
    let (name, dtype, mut shape) = (tensor.name.clone(), tensor.dtype, tensor.shape.to_vec());
    *shape.first_mut().filter(|rows| rows.is_multiple_of(count))? /= count;
    Some(map_data(tensor, name, dtype, shape.clone().into(), move |data| {
        let length = data.as_bytes().len() / count;
        TensorData::from_bytes_vec(data.as_bytes()[index * length..][..length].to_vec(), shape.clone(), dtype)
    }))
}

/// The rows of `parts`, which have one shape.
pub(super) fn concatenated(name: String, parts: Vec<Tensor>) -> Tensor {
    let (dtype, mut shape) = (parts[0].dtype, parts[0].shape.to_vec());
    shape[0] *= parts.len();
    deferred(name, dtype, shape.clone().into(), None, move || {
        let mut bytes = Vec::new();
        for part in &parts {
            bytes.extend_from_slice(to_data(part)?.convert_dtype(dtype).as_bytes());
        }
        Ok(TensorData::from_bytes_vec(bytes, shape.clone(), dtype))
    })
}

/// `base + scale · left · right` in f32, whatever their types: 16 bits would round much of the update away.
pub(super) fn merged(base: Tensor, [left, right]: [Tensor; 2], scale: f32) -> Tensor {
    let (rank, columns) = (right.shape[0], right.shape[1]);
    deferred(base.name.clone(), DType::F32, base.shape.clone(), None, move || {
        let [sum, left, right] = [&base, &left, &right].map(|it| to_data(it).map(TensorData::convert::<f32>));
        let (mut sum, left, right) = (sum?, left?, right?);
        let [left, right] = [&left, &right].map(|factor| factor.as_slice::<f32>().expect("it is converted"));
        let rows = sum.as_mut_slice::<f32>().expect("it is converted").chunks_mut(columns);
        let mut update = vec![0.0; columns];
        for (row, weights) in rows.zip(left.chunks(rank)) {
            update.fill(0.0);
            for (weight, basis) in weights.iter().zip(right.chunks(columns)) {
                update.iter_mut().zip(basis).for_each(|(update, value)| *update += weight * value);
            }
            row.iter_mut().zip(&update).for_each(|(value, update)| *value += scale * update);
        }
        Ok(sum)
    })
}
