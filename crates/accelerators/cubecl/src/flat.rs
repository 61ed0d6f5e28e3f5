//! Many tensors in one buffer, so that one launch reaches them all.
//!
//! A list is cut into buckets, and in a bucket's buffer each tensor starts at a new block. The kernels give views of
//! such buffers, and recognize them when they come back. So a model's weights and moments are copied together once.
//! Tensors that lie apart, as new gradients do, take a launch for as many as a kernel can bind.

use std::ops::Range;

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Operands, Spec, operands};

use crate::launch::{BLOCK, Gpu, PER_UNIT, buffer, cubes, dense, element, in_block, units};

/// Copying a bucket that a checkpoint still holds takes 256 MiB more in f32.
const MOST_ELEMENTS: usize = 1 << 26;
/// CUDA's kernels take 4 KB of parameters.
const MOST_SOURCES: usize = 128;
/// The other buffers of a copy, with CubeCL's own.
const OTHER_BINDINGS: usize = 4;

/// Some consecutive tensors of a list.
pub(crate) struct Bucket {
    pub(crate) members: Range<usize>,
    lengths: Vec<usize>,
    first_blocks: Vec<usize>,
    pub(crate) blocks: usize,
}

pub(crate) fn buckets(gpu: &Gpu, lengths: impl IntoIterator<Item = usize>) -> Vec<Bucket> {
    buckets_of_at_most(MOST_ELEMENTS.min(gpu.longest_buffer()) / BLOCK, lengths)
}

/// A tensor of more than `most` blocks has a bucket to itself.
fn buckets_of_at_most(most: usize, lengths: impl IntoIterator<Item = usize>) -> Vec<Bucket> {
    let lengths = Vec::from_iter(lengths);
    let blocks = Vec::from_iter(lengths.iter().map(|length| length.div_ceil(BLOCK)));
    let bucket = |members: Range<usize>| {
        let lengths = lengths[members.clone()].to_vec();
        let first_blocks = fulmen_fused::starts(lengths.iter().copied()).map(|start| start / BLOCK).collect();
        Bucket { blocks: blocks[members.clone()].iter().sum(), members, lengths, first_blocks }
    };
    fulmen_fused::buckets(blocks.iter().copied(), most).into_iter().map(bucket).collect()
}

/// Tells a cube which tensor its block belongs to.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Table {
    /// For each tensor its first block, its length, and a number of the caller's.
    entries: Box<[u32]>,
    pub(crate) tensors: usize,
    pub(crate) blocks: usize,
}

impl TableLaunch {
    fn of(gpu: &Gpu, tensors: impl Iterator<Item = (usize, usize)>) -> Self {
        let (mut entries, mut blocks) = (Vec::new(), 0);
        for (length, number) in tensors {
            entries.extend([blocks, length, number].map(|value| value as u32));
            blocks += length.div_ceil(BLOCK);
        }
        Self::new(gpu.upload(&entries, DType::U32), entries.len() / 3, blocks)
    }
}

#[cube]
impl Table {
    /// The last tensor that starts at or before the cube's block.
    pub(crate) fn own_tensor(&self) -> usize {
        let mut low = 0usize;
        let mut high = self.tensors;
        while high - low > 1 {
            let middle = (low + high) / 2;
            if self.first_block(middle) <= CUBE_POS {
                low = middle;
            } else {
                high = middle;
            }
        }
        low
    }

    pub(crate) fn first_block(&self, tensor: usize) -> usize {
        self.entries[3 * tensor] as usize
    }

    pub(crate) fn length(&self, tensor: usize) -> usize {
        self.entries[3 * tensor + 1] as usize
    }

    pub(crate) fn number(&self, tensor: usize) -> usize {
        self.entries[3 * tensor + 2] as usize
    }

    /// Where the tensor ends in the bucket's buffer.
    pub(crate) fn end(&self, tensor: usize) -> usize {
        self.first_block(tensor) * BLOCK + self.length(tensor)
    }
}

impl Bucket {
    pub(crate) fn table(&self, gpu: &Gpu, numbers: impl Iterator<Item = usize>) -> TableLaunch {
        TableLaunch::of(gpu, self.lengths.iter().copied().zip(numbers))
    }

    pub(crate) fn empty(&self, gpu: &Gpu, dtype: DType) -> CubeTensor {
        gpu.empty([self.blocks * BLOCK], dtype)
    }

    /// The members' values in one buffer, to be read. An absent one is zeros.
    pub(crate) fn join(&self, gpu: &Gpu, members: Operands<CubeTensor>, dtype: DType) -> CubeTensor {
        self.recognize(&members, dtype).unwrap_or_else(|| self.gather(gpu, members, dtype))
    }

    /// The same in a buffer that nothing else holds.
    pub(crate) fn join_to_write(&self, gpu: &Gpu, members: Operands<CubeTensor>, dtype: DType) -> CubeTensor {
        let joined = self.join(gpu, members, dtype);
        // A part of a buffer would keep the rest, whose members have left.
        let unused = joined.handle.size() - joined.handle.size_in_used();
        if joined.can_mut() && unused < (2 * BLOCK * dtype.size()) as u64 {
            return joined;
        }
        let copy = self.empty(gpu, dtype);
        copy_into(gpu, &copy, vec![(0, joined)], false);
        copy
    }

    fn recognize(&self, members: &[Option<CubeTensor>], dtype: DType) -> Option<CubeTensor> {
        let place = |member: &CubeTensor| member.handle.clone().binding().claim_key();
        let (first, last) = (members.first()?.as_ref()?, members.last()?.as_ref()?);
        let (memory, origin, _) = place(first);
        for (member, &block) in members.iter().zip(&self.first_blocks) {
            let member = member
                .as_ref()
                .filter(|it| it.dtype == dtype && it.is_contiguous() && !it.meta.is_tiled())?;
            let (own_memory, start, _) = place(member);
            if (own_memory, start) != (memory, origin + (block * BLOCK * dtype.size()) as u64) {
                return None;
            }
        }
        let mut handle = first.handle.clone();
        handle.offset_end = last.handle.offset_end;
        let length = self.first_blocks.last()? * BLOCK + self.lengths.last()?;
        Some(CubeTensor::new_contiguous(
            first.client.clone(),
            first.device.clone(),
            [length].into(),
            handle,
            dtype,
        ))
    }

    fn gather(&self, gpu: &Gpu, members: Operands<CubeTensor>, dtype: DType) -> CubeTensor {
        let is_whole = members.iter().all(Option::is_some);
        let joined = if is_whole { self.empty(gpu, dtype) } else { gpu.zeros([self.blocks * BLOCK], dtype) };
        copy_into(gpu, &joined, self.placed(members), false);
        joined
    }

    fn placed(&self, members: Operands<CubeTensor>) -> Vec<(usize, CubeTensor)> {
        self.first_blocks.iter().zip(members).filter_map(|(&block, member)| Some((block, member?))).collect()
    }

    /// The members as views of `joined`.
    pub(crate) fn split<'a>(
        &self,
        joined: &CubeTensor,
        shapes: impl Iterator<Item = &'a Shape>,
    ) -> Vec<CubeTensor> {
        let (size, bytes) = (joined.dtype.size(), joined.handle.size_in_used());
        let view = |(&block, shape): (&usize, &Shape)| {
            let start = (block * BLOCK * size) as u64;
            // wgpu binds whole words.
            let end = start + (shape.num_elements() * size).next_multiple_of(4) as u64;
            let handle = joined.handle.clone().offset_start(start).offset_end(bytes.saturating_sub(end));
            CubeTensor::new_contiguous(
                joined.client.clone(),
                joined.device.clone(),
                shape.clone(),
                handle,
                joined.dtype,
            )
        };
        self.first_blocks.iter().zip(shapes).map(view).collect()
    }
}

/// Copies the inputs into new buckets. An absent one is zeros.
pub(crate) fn cast(gpu: &Gpu, inputs: Operands<CubeTensor>, outputs: &[Spec]) -> Operands<CubeTensor> {
    let mut inputs = inputs.into_iter();
    for_each_bucket(gpu, outputs, |bucket, dtype| {
        bucket.gather(gpu, inputs.by_ref().take(bucket.members.len()).collect(), dtype)
    })
}

pub(crate) fn join(gpu: &Gpu, inputs: Operands<CubeTensor>, output: &Spec) -> CubeTensor {
    let bucket =
        buckets_of_at_most(usize::MAX, inputs.iter().flatten().map(|it| it.meta.num_elements())).remove(0);
    bucket.split(&bucket.join(gpu, inputs, output.dtype), [&output.shape].into_iter()).remove(0)
}

pub(crate) fn split(inputs: Operands<CubeTensor>, outputs: &[Spec]) -> Operands<CubeTensor> {
    operands!([Some(joined)] = inputs);
    let shapes = outputs.iter().map(|output| &output.shape);
    let bucket = buckets_of_at_most(usize::MAX, shapes.clone().map(Shape::num_elements)).remove(0);
    bucket.split(&dense(joined), shapes).into_iter().map(Some).collect()
}

pub(crate) fn accumulate(gpu: &Gpu, inputs: Operands<CubeTensor>, outputs: &[Spec]) -> Operands<CubeTensor> {
    let mut inputs = inputs.into_iter();
    for_each_bucket(gpu, outputs, |bucket, dtype| {
        let pairs = bucket.members.clone().map(|_| (inputs.next().flatten(), inputs.next().flatten()));
        let (sums, terms): (Vec<_>, Vec<_>) = pairs.unzip();
        if sums.iter().all(Option::is_none) {
            return bucket.join(gpu, terms, dtype);
        }
        let joined = bucket.join_to_write(gpu, sums, dtype);
        copy_into(gpu, &joined, bucket.placed(terms), true);
        joined
    })
}

fn for_each_bucket(
    gpu: &Gpu,
    outputs: &[Spec],
    mut fill: impl FnMut(&Bucket, DType) -> CubeTensor,
) -> Operands<CubeTensor> {
    let views = |bucket: Bucket| {
        let outputs = &outputs[bucket.members.clone()];
        bucket.split(&fill(&bucket, outputs[0].dtype), outputs.iter().map(|output| &output.shape))
    };
    buckets(gpu, outputs.iter().map(|it| it.shape.num_elements()))
        .into_iter()
        .flat_map(views)
        .map(Some)
        .collect()
}

/// Writes or adds each source from the block beside it on.
fn copy_into(gpu: &Gpu, joined: &CubeTensor, mut sources: Vec<(usize, CubeTensor)>, adds: bool) {
    let bindings = gpu.client.properties().hardware.max_bindings as usize;
    let most = bindings.saturating_sub(OTHER_BINDINGS).clamp(1, MOST_SOURCES);
    sources.sort_by_key(|(_, source)| source.dtype.name());
    for sources in
        sources.chunk_by(|(_, one), (_, other)| one.dtype == other.dtype).flat_map(|it| it.chunks(most))
    {
        let lengths = sources.iter().map(|(block, source)| (source.meta.num_elements(), *block));
        let blocks = lengths.clone().map(|(length, _)| length.div_ceil(BLOCK)).sum();
        let mut buffers = SequenceArg::new();
        sources.iter().for_each(|(_, source)| buffers.push(buffer(&dense(source.clone()))));
        // Each number of sources is another kernel to compile.
        (sources.len()..sources.len().next_power_of_two().min(most))
            .for_each(|_| buffers.push(gpu.optional(None)));
        let (table, elements) = (TableLaunch::of(gpu, lengths), [&sources[0].1, joined].map(element));
        copy::launch(&gpu.client, cubes(blocks), units(), buffers, table, buffer(joined), adds, elements);
    }
}

#[cube(launch)]
fn copy<I: Float, O: Float>(
    sources: &Sequence<Box<[I]>>,
    table: &Table,
    joined: &mut [O],
    #[comptime] adds: bool,
    #[define(I, O)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= table.blocks {
        terminate!();
    }
    let own = table.own_tensor();
    let (block, length, origin) =
        (CUBE_POS - table.first_block(own), table.length(own), table.number(own) * BLOCK);
    // A kernel cannot index its buffers at run time.
    #[unroll]
    for source in 0..sources.len() {
        if own == source {
            for nth in 0..PER_UNIT {
                let index = in_block(block, nth);
                if index < length {
                    let value = O::cast_from(sources[source][index]);
                    joined[origin + index] = if adds { joined[origin + index] + value } else { value };
                }
            }
        }
    }
}
