//! The matrix product under every other kernel.
//!
//! It has the structure of BLIS: [blocks](blocked) that fit the caches, [packed](pack) for a [microkernel]. Either
//! factor may be transposed or bf16, since packing takes care of both.

mod band;
mod blocked;
mod microkernel;
mod pack;
mod peak;
#[cfg(test)]
mod tests;
mod transpose;
mod view;

use band::HEIGHT;
pub(crate) use blocked::{Packed, Store, Target};
use burn::tensor::DType;
pub(crate) use microkernel::Microkernel;
pub use peak::peak_gflops;
pub(crate) use transpose::transpose;
use view::grid;
pub(crate) use view::{Matrix, ranges};

use crate::output::{Block, Output, Written};
use crate::threads;

/// Up to so many multiplications, packing takes longer than multiplying one element at a time.
const MOST_UNPACKED: usize = 256;
/// With fewer multiplications, waking another thread takes longer than the task.
const LEAST_IN_TASK: usize = 1 << 19;
/// A task passes over its result once for each block of the depth, so that should stay in the L3 cache.
const LARGEST_TASK: [usize; 2] = [1056, 2048];
/// Packing an element takes about as long as this many multiplications, and reading one in place a third of that.
const PACKING_COST: usize = 12;

/// `left × right` in `dtype`, plus `bias` in each row, on all threads.
pub(crate) fn product(left: Matrix, right: Matrix, bias: Option<&[f32]>, dtype: DType) -> Written {
    let shape @ [height, width] = [left.shape()[0], right.shape()[1]];
    let mut output = Output::new(height * width, dtype);
    if height * left.shape()[1] * width <= MOST_UNPACKED {
        write_unpacked(left, right, bias, output.matrix(width));
        return output.finish();
    }
    let microkernel = microkernel_for(left, right);
    let task = microkernel.task_shape(left, right);
    let blocks = Vec::from_iter(output.matrix(width).rows(task[0]).flat_map(|rows| rows.columns(task[1])));
    threads::map(blocks.into_iter().zip(grid(shape, task)), |_, (block, [rows, columns])| {
        let bias = bias.map(|bias| &bias[columns.clone()]);
        microkernel.write(left.rows(rows), right.columns(columns), bias, block);
    });
    output.finish()
}

fn write_unpacked(left: Matrix, right: Matrix, bias: Option<&[f32]>, block: Block) {
    let [depth, width] = right.shape();
    block.write(
        #[inline(always)]
        |values| {
            for (row, values) in values.chunks_mut(width).enumerate() {
                for (column, value) in values.iter_mut().enumerate() {
                    let sum =
                        (0..depth).fold(0.0, |sum, k| left.at(row, k).mul_add(right.at(k, column), sum));
                    *value = bias.map_or(sum, |bias| bias[column] + sum);
                }
            }
        },
    );
}

/// Adds `left × right` to `target`, on all threads.
pub(crate) fn add_product(left: Matrix, right: Matrix, target: Target) {
    let microkernel = microkernel_for(left, right);
    let (shape, task) = ([left.shape()[0], right.shape()[1]], microkernel.task_shape(left, right));
    threads::map(target.blocks(task).into_iter().zip(grid(shape, task)), |_, (target, [rows, columns])| {
        microkernel.multiply(left.rows(rows), right.columns(columns), Store::Add, target);
    });
}

/// If one factor is bf16, the other may be rounded to it.
fn microkernel_for(left: Matrix, right: Matrix) -> Microkernel {
    Microkernel::new(if left.values.dtype() == DType::BF16 { DType::BF16 } else { right.values.dtype() })
}

/// At most about `most` rows for each task, so that all threads get equally many tasks.
pub(crate) fn rows_in_task(rows: usize, most: usize) -> usize {
    rows.div_ceil(rows.div_ceil(most).next_multiple_of(threads::available())).next_multiple_of(HEIGHT)
}

impl Microkernel {
    /// The rows and columns of a task with which the threads should finish soonest. Each packs its own factors.
    fn task_shape(self, left: Matrix, right: Matrix) -> [usize; 2] {
        let ([height, depth], [_, width]) = (left.shape(), right.shape());
        let threads = threads::available().min(height * depth * width / LEAST_IN_TASK).max(1);
        let [least_down, least_across] = [height.div_ceil(LARGEST_TASK[0]), width.div_ceil(LARGEST_TASK[1])];
        let shapes = (least_down..least_down + threads).map(|down| {
            let across = (down * least_across).next_multiple_of(threads) / down;
            [
                height.div_ceil(down).next_multiple_of(HEIGHT),
                width.div_ceil(across).next_multiple_of(self.width),
            ]
        });
        let left_cost = if self.rows_in_place(left).is_some() { PACKING_COST / 3 } else { PACKING_COST };
        let time = |&[rows, columns]: &[usize; 2]| {
            let turns = (height.div_ceil(rows) * width.div_ceil(columns)).div_ceil(threads);
            turns * (rows * columns + left_cost * rows + PACKING_COST * columns)
        };
        shapes.min_by_key(time).expect("there is a thread")
    }
}
