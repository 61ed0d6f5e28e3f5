//! Looking up rows of a table.

use burn::tensor::{DType, Int, Tensor, bf16};

use crate::floats::{Floats, round, widen};
use crate::graph::{Input, record_accumulating};
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;
use crate::vector;

pub(crate) fn embedding(
    table: &Tensor<2>,
    tokens: &Tensor<2, Int>,
    padding: Option<i64>,
) -> Option<Tensor<3>> {
    let ([count, width], [batch, length]) = (table.dims(), tokens.dims());
    let input = Input::new(table).filter(|_| batch * length > 0)?;
    let row = |token: i64| match usize::try_from(token) {
        Ok(row) if row < count => row,
        _ => panic!("embedding: the token {token} is not one of the table's {count} rows"),
    };
    let rows: Vec<_> = tokens.to_data().iter().map(row).collect();
    let output = select_rows(input.values().floats(), width, &rows);
    Some(record_accumulating(input, (output, [batch, length, width]), move |gradient, so_far| {
        let mut for_table = so_far.unwrap_or_else(|| Values::zeros(count * width, gradient.dtype()));
        let mut uses = Vec::from_iter((0..rows.len()).filter(|&place| Some(rows[place] as i64) != padding));
        // A row's uses are summed and rounded before they are added, as when burn adds the two gradients.
        uses.sort_by_key(|&place| rows[place]);
        for uses in uses.chunk_by(|&one, &other| rows[one] == rows[other]) {
            let row = rows[uses[0]];
            let mut sum = vec![0.0; width];
            uses.iter()
                .for_each(|&place| vector::add(&mut sum, &gradient.floats().chunk(place, width).widened()));
            match for_table.dtype() {
                DType::BF16 => {
                    let cells = &mut for_table.make_mut::<bf16>()[row * width..];
                    cells
                        .iter_mut()
                        .zip(sum)
                        .for_each(|(cell, sum)| *cell = round(widen(*cell) + widen(round(sum))));
                }
                _ => vector::add(&mut for_table.make_mut()[row * width..], &sum),
            }
        }
        for_table
    }))
}

pub(super) fn select_rows(table: Floats, width: usize, rows: &[usize]) -> Values {
    let (in_task, mut output) =
        (ELEMENTS_IN_TASK.div_ceil(width), Output::new(rows.len() * width, table.dtype()));
    threads::map(output.chunks(in_task * width).zip(rows.chunks(in_task)), |_, (block, rows)| {
        block.write(
            #[inline(always)]
            |output| {
                for (output, &row) in output.chunks_mut(width).zip(rows) {
                    table.chunk(row, width).widen_into(output);
                }
            },
        );
    });
    output.into()
}
