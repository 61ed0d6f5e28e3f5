//! A tensor's values as the kernels read and write them.

use burn::backend::TensorMetadata;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Shape, TensorData};

use crate::floats::Floats;
use crate::matrix::transpose;
use crate::output::{Output, Written};
use crate::threads::{self, ELEMENTS_IN_TASK};

/// Contiguous f32 or bf16 values. Clones share them.
#[derive(Clone)]
pub(crate) struct Values {
    tensor: FlexTensor,
    order: Order,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    RowMajor,
    /// Axis 1 changes fastest. To burn such a tensor is a permuted view, so the order lasts from kernel to kernel.
    ChannelsLast,
}

impl Order {
    /// The one in which `tensor` needs no copy, if there is one.
    pub(crate) fn of(tensor: &FlexTensor) -> Self {
        let is_permuted = !tensor.is_contiguous() && tensor.rank() > 2;
        match is_permuted && tensor.permute(&channels_last(tensor.rank())).is_contiguous() {
            true => Self::ChannelsLast,
            false => Self::RowMajor,
        }
    }
}

impl Values {
    /// Copies them only if `tensor` has them in another order.
    pub(crate) fn new(tensor: &FlexTensor, order: Order) -> Self {
        if order == Order::RowMajor {
            return Self { tensor: tensor.to_contiguous(), order };
        }
        let permuted = tensor.permute(&channels_last(tensor.rank()));
        if permuted.is_contiguous() || !tensor.is_contiguous() {
            return Self { tensor: permuted.to_contiguous(), order };
        }
        let (shape, planes) = (tensor.shape(), Self::new(tensor, Order::RowMajor));
        let plane = shape[2..].iter().product();
        transpose_each(planes.floats(), [shape[1], plane], tensor.dtype()).labelled(order)
    }

    /// `values` rounded to `dtype`.
    pub(crate) fn rounded(values: Vec<f32>, dtype: DType) -> Self {
        Self::from(Written::F32(values)).cast(dtype)
    }

    /// All threads help to write them.
    pub(crate) fn zeros(length: usize, dtype: DType) -> Self {
        let mut output = Output::new(length, dtype);
        threads::map(output.chunks(ELEMENTS_IN_TASK), |_, block| block.write(|_| ()));
        output.into()
    }

    pub(crate) fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        let (values, mut output) = (self.floats(), Output::new(self.floats().len(), dtype));
        threads::map(output.chunks(ELEMENTS_IN_TASK), |task, block| {
            block.store(&values.chunk(task, ELEMENTS_IN_TASK).widened());
        });
        Self { order: self.order, ..output.into() }
    }

    /// Says that they are in that order.
    pub(crate) fn labelled(self, order: Order) -> Self {
        Self { order, ..self }
    }

    pub(crate) fn order(&self) -> Order {
        self.order
    }

    pub(crate) fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    pub(crate) fn floats(&self) -> Floats<'_> {
        Floats::from_bytes(self.tensor.bytes(), self.dtype())
    }

    /// A copy, for a vector such as a bias.
    pub(crate) fn to_vec(&self) -> Vec<f32> {
        self.floats().widened().to_vec()
    }

    /// Copies the values first if they are shared.
    pub(crate) fn make_mut<T: burn::tensor::Element + bytemuck::Pod>(&mut self) -> &mut [T] {
        self.tensor.storage_mut()
    }

    pub(crate) fn into_tensor(self, shape: Shape) -> FlexTensor {
        if self.order == Order::RowMajor {
            return self.tensor.reshape(shape);
        }
        let rank = shape.len();
        let stored = Vec::from_iter(channels_last(rank).into_iter().map(|axis| shape[axis]));
        self.tensor
            .reshape(stored.into())
            .permute(&Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1)))
    }
}

impl From<Written> for Values {
    fn from(values: Written) -> Self {
        fn flat<T: burn::tensor::Element>(values: Vec<T>) -> TensorData {
            let length = values.len();
            TensorData::new(values, [length])
        }
        let data = match values {
            Written::F32(values) => flat(values),
            Written::Bf16(values) => flat(values),
        };
        Self { tensor: FlexTensor::from_data(data), order: Order::RowMajor }
    }
}

impl From<Output> for Values {
    fn from(output: Output) -> Self {
        output.finish().into()
    }
}

fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Transposes each of a list of matrices of this shape.
pub(crate) fn transpose_each(matrices: Floats, [height, width]: [usize; 2], dtype: DType) -> Values {
    let (size, mut output) = (height * width, Output::new(matrices.len(), dtype));
    let in_task = ELEMENTS_IN_TASK.next_multiple_of(size);
    threads::map(output.chunks(in_task), |task, block| {
        let matrices = matrices.chunk(task, in_task).widened();
        block.write(|transposed| {
            for (matrix, transposed) in matrices.chunks(size).zip(transposed.chunks_mut(size)) {
                transpose(matrix, width, transposed);
            }
        });
    });
    output.into()
}
