//! What the kernels share: the shape of a launch, its buffers, and sums over a cube.

use burn::tensor::{DType, Shape};
use burn_backend::cubecl::dtype_to_storage_type;
use burn_cubecl::CubeDevice;
use burn_cubecl::ops::numeric::{empty_device_contiguous_dtype, zeros_client};
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::prelude::*;

/// The units of a cube, and the most that every device has.
pub(crate) const UNITS: usize = 256;
/// The elements that a cube takes of an elementwise kernel. Several loads in flight hide their latency.
pub(crate) const BLOCK: usize = fulmen_fused::ALIGNMENT;
pub(crate) const PER_UNIT: usize = BLOCK / UNITS;
/// A cube is summed as a square.
const SIDE: usize = UNITS.isqrt();

pub(crate) struct Gpu {
    pub(crate) client: Client,
    pub(crate) device: CubeDevice,
}

impl Gpu {
    pub(crate) fn new(device: &CubeDevice) -> Self {
        Self { client: device.client(), device: device.clone() }
    }

    /// Row-major, with no gaps.
    pub(crate) fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
        empty_device_contiguous_dtype(self.client.clone(), self.device.clone(), shape.into(), dtype)
    }

    pub(crate) fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
        zeros_client(self.client.clone(), self.device.clone(), shape.into(), dtype)
    }

    pub(crate) fn empty_like(&self, tensor: &CubeTensor) -> CubeTensor {
        self.empty(tensor.meta.shape().clone(), tensor.dtype)
    }

    pub(crate) fn upload<E: CubeElement>(&self, values: &[E], dtype: DType) -> BufferArg {
        let handle = self.client.create_from_slice(E::as_bytes(values));
        CubeTensor::new_contiguous(
            self.client.clone(),
            self.device.clone(),
            [values.len()].into(),
            handle,
            dtype,
        )
        .into_buffer_arg()
    }

    /// The buffer of `tensor`, or one that the kernel will not touch.
    pub(crate) fn optional(&self, tensor: Option<&CubeTensor>) -> BufferArg {
        tensor.map_or_else(|| self.empty([1], DType::F32).into_buffer_arg(), buffer)
    }

    /// The most f32 elements in one buffer.
    pub(crate) fn longest_buffer(&self) -> usize {
        self.client.properties().memory.max_page_size as usize / size_of::<f32>()
    }
}

/// Of a tensor that is [`dense`].
pub(crate) fn buffer(tensor: &CubeTensor) -> BufferArg {
    tensor.clone().into_buffer_arg()
}

/// Row-major, with no gaps.
pub(crate) fn dense(tensor: CubeTensor) -> CubeTensor {
    burn_cubecl::kernel::into_contiguous(tensor)
}

pub(crate) fn element(tensor: &CubeTensor) -> ElemType {
    dtype_to_storage_type(tensor.dtype)
}

/// At least `count` cubes, so a kernel must check `CUBE_POS`.
pub(crate) fn cubes(count: usize) -> CubeCount {
    const LONGEST_AXIS: usize = u16::MAX as usize;
    let rows = count.div_ceil(LONGEST_AXIS);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

pub(crate) fn units() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}

/// This unit's `nth` element of the cube's block.
#[cube]
pub(crate) fn in_block(block: usize, nth: usize) -> usize {
    block * BLOCK + nth * UNITS + UNIT_POS as usize
}

/// The sum of the units' values, which all units must call together.
#[cube]
pub(crate) fn cube_sum(value: f32) -> f32 {
    cube_fold(value, false)
}

/// The same for their maximum.
#[cube]
pub(crate) fn cube_max(value: f32) -> f32 {
    cube_fold(value, true)
}

#[cube]
fn cube_fold(value: f32, #[comptime] takes_max: bool) -> f32 {
    let (unit, mut partial) = (UNIT_POS as usize, Shared::<[f32]>::new_slice(UNITS + SIDE));
    partial[unit] = value;
    sync_cube();
    if unit < SIDE {
        partial[UNITS + unit] = fold(&partial, unit, SIDE, takes_max);
    }
    sync_cube();
    let total = fold(&partial, UNITS, 1usize, takes_max);
    // The compiler may give the next fold the same memory.
    sync_cube();
    total
}

#[cube]
fn fold(values: &Shared<[f32]>, first: usize, step: usize, #[comptime] takes_max: bool) -> f32 {
    let mut total = values[first];
    #[unroll]
    for nth in 1..SIDE {
        let value = values[first + nth * step];
        total = if takes_max { total.max(value) } else { total + value };
    }
    total
}
