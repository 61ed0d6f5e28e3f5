//! The matrix product under every other kernel.
//!
//! A general library packs both factors in each call. Here the right one is packed once and shared, and the rows
//! of the others may lie anywhere, which is what lets a convolution run without unfolding its input.

mod packed;
mod tiles;
mod view;

pub(crate) use packed::Packed;
pub(crate) use view::{Matrix, Target};

use crate::threads;
use crate::uninit::UninitBuffer;

/// With fewer multiplications, waking another thread takes longer than the task.
const LEAST_IN_TASK: usize = 1 << 19;
/// Each task reads all of the right factor, so it should be tall, but its result should stay in the cache.
const MOST_ROWS_IN_TASK: usize = 192;

/// `left × right`, plus `bias` in each row. `bias` may be empty.
pub(crate) fn product(left: Matrix, right: Matrix, bias: &[f32]) -> Vec<f32> {
    let ([rows, depth], [_, width], right) = (left.shape(), right.shape(), Packed::new(right));
    let height = rows_in_task(rows, depth * width);
    let mut output = UninitBuffer::new(rows * width);
    threads::map(output.parts(height * width), |task, part| {
        let left = left.rows(task * height..task * height + part.len() / width);
        right.write_product(left, bias, part);
    });
    output.into_vec()
}

/// Joins a grid of blocks that has `across` of them in each of its rows. Every block is `height` rows tall.
pub(crate) fn join(blocks: &[Vec<f32>], across: usize, height: usize) -> Vec<f32> {
    let widths: Vec<_> = blocks[..across].iter().map(|block| block.len() / height).collect();
    let width = widths.iter().sum();
    let rows_in_task = threads::ELEMENTS_IN_TASK.div_ceil(width);
    let mut whole = UninitBuffer::new(blocks.len() / across * height * width);
    threads::map(whole.parts(rows_in_task * width), |task, part| {
        let rows = (task * rows_in_task..).take(part.len() / width);
        part.concatenated(rows.flat_map(|row| {
            let (blocks, row) = (&blocks[row / height * across..], row % height);
            blocks.iter().zip(&widths).map(move |(block, &width)| &block[row * width..][..width])
        }));
    });
    whole.into_vec()
}

/// How many rows make a task, so that all threads get equally many tasks. A row takes `multiplications`.
pub(crate) fn rows_in_task(rows: usize, multiplications: usize) -> usize {
    let tasks = rows.div_ceil(MOST_ROWS_IN_TASK).next_multiple_of(threads::available());
    rows.div_ceil(tasks).max(LEAST_IN_TASK / multiplications).next_multiple_of(tiles::HEIGHT)
}

/// For small matrices: it reads one column at a time.
pub(crate) fn transpose(rows: &[f32], width: usize) -> Vec<f32> {
    let mut columns = Vec::with_capacity(rows.len());
    (0..width).for_each(|column| columns.extend(rows[column..].iter().step_by(width)));
    columns
}
