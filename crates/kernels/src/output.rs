//! A kernel's result, of which each task writes its own block.
//!
//! It starts uninitialized. `vec![0.0; n]` would clear it all on one thread, while the other threads wait.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::tensor::{DType, bf16};

use crate::floats::round;
use crate::scratch::Scratch;
use crate::vector::vectorized;

pub(crate) struct Output {
    cells: Cells,
    written: AtomicUsize,
}

enum Cells {
    F32(Box<[MaybeUninit<f32>]>),
    Bf16(Box<[MaybeUninit<bf16>]>),
}

/// An output that has been written.
pub(crate) enum Written {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

impl Output {
    pub(crate) fn new(length: usize, dtype: DType) -> Self {
        let cells = match dtype {
            DType::BF16 => Cells::Bf16(Box::new_uninit_slice(length)),
            _ => Cells::F32(Box::new_uninit_slice(length)),
        };
        Self { cells, written: AtomicUsize::new(0) }
    }

    /// All of it, as rows of `width`.
    pub(crate) fn matrix(&mut self, width: usize) -> Block<'_> {
        *self.written.get_mut() = 0;
        let (start, length) = match &mut self.cells {
            Cells::F32(cells) => (Start::F32(cells.as_mut_ptr()), cells.len()),
            Cells::Bf16(cells) => (Start::Bf16(cells.as_mut_ptr()), cells.len()),
        };
        Block {
            start,
            stride: width,
            shape: [length / width, width],
            written: &self.written,
            cells: PhantomData,
        }
    }

    /// Pieces of `length` elements. The last may be shorter.
    pub(crate) fn chunks(&mut self, length: usize) -> impl ExactSizeIterator<Item = Block<'_>> {
        let whole = self.len();
        self.matrix(whole).columns(length)
    }

    fn len(&self) -> usize {
        match &self.cells {
            Cells::F32(cells) => cells.len(),
            Cells::Bf16(cells) => cells.len(),
        }
    }

    pub(crate) fn finish(self) -> Written {
        assert_eq!(self.written.load(Relaxed), self.len(), "every block is written");
        // SAFETY: the blocks do not overlap and each counts once, so every cell has been written.
        unsafe {
            match self.cells {
                Cells::F32(cells) => Written::F32(cells.assume_init().into_vec()),
                Cells::Bf16(cells) => Written::Bf16(cells.assume_init().into_vec()),
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Start {
    F32(*mut MaybeUninit<f32>),
    Bf16(*mut MaybeUninit<bf16>),
}

/// A rectangle of an output. Splitting it and writing it both use it up, so no two blocks overlap.
pub(crate) struct Block<'a> {
    start: Start,
    stride: usize,
    shape: [usize; 2],
    written: &'a AtomicUsize,
    cells: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive reference to its cells.
unsafe impl Send for Block<'_> {}

impl Block<'_> {
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Takes away its first `count` rows, or its first columns if `axis` is 1.
    pub(crate) fn take_first(&mut self, axis: usize, count: usize) -> Self {
        let mut first = Self { ..*self };
        first.shape[axis] = count.min(self.shape[axis]);
        self.shape[axis] -= first.shape[axis];
        let offset = first.shape[axis] * [self.stride, 1][axis];
        self.start = match self.start {
            Start::F32(start) => Start::F32(start.wrapping_add(offset)),
            Start::Bf16(start) => Start::Bf16(start.wrapping_add(offset)),
        };
        first
    }

    pub(crate) fn rows(mut self, height: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..self.shape[0].div_ceil(height)).map(move |_| self.take_first(0, height))
    }

    pub(crate) fn columns(mut self, width: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..self.shape[1].div_ceil(width)).map(move |_| self.take_first(1, width))
    }

    /// Fills it with `values`, row by row.
    pub(crate) fn store(self, values: &[f32]) {
        let [height, width] = self.shape;
        assert_eq!(values.len(), height * width, "the values fill the block");
        vectorized(
            #[inline(always)]
            || {
                for (row, values) in values.chunks(width).enumerate() {
                    match self.start {
                        Start::F32(start) => {
                            // SAFETY: the row is within the block.
                            let cells =
                                unsafe { slice::from_raw_parts_mut(start.add(row * self.stride), width) };
                            cells.write_copy_of_slice(values);
                        }
                        Start::Bf16(start) => {
                            // SAFETY: the row is within the block.
                            let cells =
                                unsafe { slice::from_raw_parts_mut(start.add(row * self.stride), width) };
                            for (cell, &value) in cells.iter_mut().zip(values) {
                                cell.write(round(value));
                            }
                        }
                    }
                }
            },
        );
        self.written.fetch_add(values.len(), Relaxed);
    }

    /// Fills it with what `fill` makes of zeros. `fill` is [`vectorized`], so mark it `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn write<R>(self, fill: impl FnOnce(&mut [f32]) -> R) -> R {
        let ([height, width], mut scratch) = (self.shape, None);
        let values = match self.start {
            // SAFETY: the rows follow each other, so these are the block's cells, and they are first zeroed.
            Start::F32(start) if height == 1 || width == self.stride => unsafe {
                start.write_bytes(0, height * width);
                slice::from_raw_parts_mut(start.cast(), height * width)
            },
            _ => &mut scratch.insert(Scratch::zeros(height * width))[..],
        };
        let result = vectorized(
            #[inline(always)]
            || fill(values),
        );
        match scratch {
            Some(values) => self.store(&values),
            None => _ = self.written.fetch_add(height * width, Relaxed),
        }
        result
    }

    /// Gives `fill` the address of an f32 matrix of this shape and the stride of its rows, and nothing to clear.
    ///
    /// # Safety
    /// `fill` must write every element, and read none before that.
    pub(crate) unsafe fn write_uninit(self, fill: impl FnOnce(*mut f32, usize)) {
        let [height, width] = self.shape;
        if let Start::F32(start) = self.start {
            fill(start.cast(), self.stride);
            self.written.fetch_add(height * width, Relaxed);
        } else {
            let mut values = Scratch::new(height * width);
            fill(values.as_mut_ptr(), width);
            self.store(&values);
        }
    }
}

/// The `count` chunks of an output that may not exist, such as the gradient of a frozen input.
pub(crate) fn optional_chunks(
    output: &mut Option<Output>,
    length: usize,
    count: usize,
) -> impl ExactSizeIterator<Item = Option<Block<'_>>> {
    let mut chunks = output.as_mut().map(|output| output.chunks(length));
    (0..count).map(move |_| chunks.as_mut()?.next())
}

/// [`Block::write`] for a block that may not exist.
#[inline(always)]
pub(crate) fn write_optional(block: Option<Block>, fill: impl FnOnce(Option<&mut [f32]>)) {
    match block {
        Some(block) => block.write(
            #[inline(always)]
            |values| fill(Some(values)),
        ),
        None => vectorized(
            #[inline(always)]
            || fill(None),
        ),
    }
}
