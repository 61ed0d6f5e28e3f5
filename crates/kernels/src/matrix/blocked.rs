//! A product on one thread, in blocks that fit the caches.
//!
//! The depth is cut into equal blocks, whatever the other sizes, and an element is the sum of their sums in that
//! order. So it has the same bits however the rows and columns are shared out.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use super::band::{Band, HEIGHT};
use super::microkernel::{Microkernel, Work};
use super::pack::Rows;
use super::view::{Matrix, grid, ranges};
use crate::output::Block;
use crate::scratch::Scratch;
use crate::threads;

/// In words. A band's rows of the left factor then stay in the L1 cache.
const MOST_DEPTH: usize = 288;
/// Panels are read for every band, so they must stay in the L2 cache, which two threads may share.
const WORDS_IN_PANELS: usize = 36 << 10;

/// What a product does with the target's values.
#[derive(Clone, Copy)]
pub(crate) enum Store<'a> {
    Replace,
    /// Replaces them by the product with this added to each row.
    WithBias(&'a [f32]),
    Add,
}

/// The f32 matrix that a product goes to.
pub(crate) struct Target<'a> {
    start: *mut f32,
    stride: usize,
    shape: [usize; 2],
    values: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive reference to its elements.
unsafe impl Send for Target<'_> {}

impl<'a> Target<'a> {
    pub(crate) fn new(values: &'a mut [f32], width: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            stride: width,
            shape: [values.len() / width, width],
            values: PhantomData,
        }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.shape[1], "the columns are within the target");
        Self { start: self.start.wrapping_add(columns.start), shape: [self.shape[0], columns.len()], ..self }
    }

    /// Cuts it into blocks of this shape, row by row.
    pub(crate) fn blocks(self, block: [usize; 2]) -> Vec<Self> {
        Vec::from_iter(grid(self.shape, block).into_iter().map(|[rows, columns]| Self {
            start: self.start.wrapping_add(rows.start * self.stride + columns.start),
            shape: [rows.len(), columns.len()],
            ..self
        }))
    }
}

/// A right factor that is packed once, for many products.
pub(crate) struct Packed {
    microkernel: Microkernel,
    /// The panels of each block of the depth.
    blocks: Vec<Scratch>,
    block_depth: usize,
    shape: [usize; 2],
}

impl Microkernel {
    fn block_depth(self, depth: usize) -> usize {
        let most = if self.is_paired { 2 * MOST_DEPTH } else { MOST_DEPTH };
        depth.div_ceil(depth.div_ceil(most)).next_multiple_of(16)
    }

    fn block_width(self, block_depth: usize, width: usize) -> usize {
        let most = WORDS_IN_PANELS / self.words(block_depth);
        width.div_ceil(width.div_ceil(most)).next_multiple_of(self.width)
    }

    pub(crate) fn pack(self, right: Matrix) -> Packed {
        let shape @ [depth, _] = right.shape();
        let block_depth = self.block_depth(depth);
        let blocks = threads::map(ranges(depth, block_depth), |_, rows| {
            let mut panels = Scratch::new(self.packed_length([rows.len(), shape[1]]));
            self.pack_right(right.rows(rows), &mut panels);
            panels
        });
        Packed { microkernel: self, blocks, block_depth, shape }
    }

    /// Fills `block` with the product, plus `bias` in each row.
    pub(super) fn write(self, left: Matrix, right: Matrix, bias: Option<&[f32]>, block: Block) {
        let (shape, store) = (block.shape(), bias.map_or(Store::Replace, Store::WithBias));
        let fill = |start, stride| {
            self.multiply(left, right, store, Target { start, stride, shape, values: PhantomData })
        };
        // SAFETY: unless it is told to add, `multiply` writes each element before it reads it.
        unsafe { block.write_uninit(fill) };
    }

    /// Packs each block of the right factor just before its use, so that it is written to the cache and not to memory.
    pub(crate) fn multiply(self, left: Matrix, right: Matrix, store: Store, mut target: Target) {
        let ([height, depth], [_, width]) = (left.shape(), right.shape());
        assert!(
            depth > 0 && right.shape()[0] == depth && target.shape == [height, width],
            "the factors fit each other"
        );
        let block_depth = self.block_depth(depth);
        let block_width = self.block_width(block_depth, width);
        let mut panels = Scratch::new(self.packed_length([block_depth, block_width]));
        let mut left_scratch = None;
        for depths in ranges(depth, block_depth) {
            let left = left.columns(depths.clone());
            let rows = self.rows_in_place(left).unwrap_or_else(|| self.pack_left(left, &mut left_scratch));
            let store = if depths.start == 0 { store } else { Store::Add };
            for columns in ranges(width, block_width) {
                self.pack_right(right.rows(depths.clone()).columns(columns.clone()), &mut panels);
                self.multiply_block(&rows, (&panels, rows.depth), store, (&mut target, columns));
            }
        }
    }

    /// The `panels` come with their depth, which may be more than that of the `rows`.
    fn multiply_block(
        self,
        rows: &Rows,
        (panels, panel_depth): (&[f32], usize),
        store: Store,
        (target, columns): (&mut Target, Range<usize>),
    ) {
        assert!(
            rows.count == target.shape[0]
                && columns.end <= target.shape[1]
                && rows.depth <= panel_depth
                && panels.len() >= panel_depth * columns.len().next_multiple_of(self.width)
                && panels.as_ptr().addr().is_multiple_of(2 * self.width),
            "the factors and the target fit each other"
        );
        for top in (0..rows.count).step_by(HEIGHT) {
            let row = |row: usize| {
                rows.words[(top + row).min(rows.count - 1) * rows.stride..][..rows.depth].as_ptr()
            };
            let first = target.start.wrapping_add(top * target.stride + columns.start);
            let (addend, addend_stride) = match store {
                Store::Replace => (ptr::null(), 0),
                Store::WithBias(bias) => (bias[columns.clone()].as_ptr(), 0),
                Store::Add => (first.cast_const(), target.stride),
            };
            let band = Band {
                rows: std::array::from_fn(row),
                height: HEIGHT.min(rows.count - top),
                depth: rows.depth,
                panels: panels.as_ptr(),
                panel_stride: panel_depth * self.width,
                width: columns.len(),
                addend,
                addend_stride,
                target: first,
                stride: target.stride,
            };
            // SAFETY: the rows and the bias were sliced, the assertion covers the panels and the target, and a
            // microkernel exists only if the processor has its instructions.
            unsafe { (self.run)(Work::Band(&band)) };
        }
    }
}

impl Packed {
    /// `left` times as many of this factor's rows as `left` has columns, in as many columns as the target has.
    pub(crate) fn multiply(&self, left: Matrix, store: Store, mut target: Target) {
        let (microkernel, [_, depth], [_, width]) = (self.microkernel, left.shape(), target.shape);
        assert!((1..=self.shape[0]).contains(&depth) && width <= self.shape[1], "the factors fit each other");
        let mut scratch = None;
        for (depths, panels) in ranges(depth, self.block_depth).zip(&self.blocks) {
            let left = left.columns(depths.clone());
            let rows =
                microkernel.rows_in_place(left).unwrap_or_else(|| microkernel.pack_left(left, &mut scratch));
            let panel_depth = microkernel.words(self.block_depth.min(self.shape[0] - depths.start));
            let store = if depths.start == 0 { store } else { Store::Add };
            for columns in ranges(width, microkernel.block_width(self.block_depth, width)) {
                let panels = (&panels[columns.start * panel_depth..], panel_depth);
                microkernel.multiply_block(&rows, panels, store, (&mut target, columns));
            }
        }
    }
}
