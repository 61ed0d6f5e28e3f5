//! Sums down the columns of a matrix, in an order that does not depend on the threads.

use crate::floats::Floats;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::vector::{self, vectorized};

/// So many rows are summed in f32, and those sums in f64.
const ROWS_IN_F32: usize = 64;

pub(super) fn sum_of_rows(rows: Floats, width: usize) -> Vec<f32> {
    sum_over_rows(
        [rows],
        [width, width],
        #[inline(always)]
        |sums, [row]| vector::add(sums, row),
    )
}

/// The `count` sums to which `add` adds each row of the `matrices`, whose rows are `width` long.
pub(super) fn sum_over_rows<const N: usize>(
    matrices: [Floats; N],
    [width, count]: [usize; 2],
    add: impl Fn(&mut [f32], [&[f32]; N]) + Sync,
) -> Vec<f32> {
    let in_task = (2 * ELEMENTS_IN_TASK).next_multiple_of(ROWS_IN_F32 * width);
    let sums = threads::map(0..matrices[0].len().div_ceil(in_task), |task, _| {
        let matrices = matrices.map(|matrix| matrix.chunk(task, in_task).widened());
        let (rows, mut totals, mut sums) = (matrices[0].len() / width, vec![0.0; count], vec![0.0; count]);
        vectorized(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let mut slices = [&[][..]; N];
                    for matrix in 0..N {
                        slices[matrix] = &matrices[matrix][row * width..][..width];
                    }
                    add(&mut sums, slices);
                    if (row + 1) % ROWS_IN_F32 == 0 || row + 1 == rows {
                        for (total, sum) in totals.iter_mut().zip(&mut sums) {
                            *total += f64::from(std::mem::take(sum));
                        }
                    }
                }
            },
        );
        totals
    });
    (0..count).map(|index| sums.iter().map(|totals| totals[index]).sum::<f64>() as f32).collect()
}
