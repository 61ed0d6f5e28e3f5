//! Embeddings.

use burn::tensor::{Int, Tensor, module};

use crate::cpu;

/// The `[batch, length, width]` rows of a `[tokens, width]` table. The `padding` token's row gets no gradient.
///
/// # Panics
/// In the CPU kernel, if a token is not a row of the table.
#[track_caller]
pub fn embedding(table: Tensor<2>, tokens: Tensor<2, Int>, padding: Option<i64>) -> Tensor<3> {
    cpu::embedding(&table, &tokens, padding).unwrap_or_else(|| {
        let rows = module::embedding(table, tokens.clone());
        match padding.filter(|_| rows.is_autodiff() && rows.is_tracked()) {
            Some(padding) => {
                let is_padding = tokens.equal_scalar(padding).unsqueeze_dim::<3>(2).expand(rows.shape());
                rows.clone().mask_where(is_padding, rows.detach())
            }
            None => rows,
        }
    })
}
