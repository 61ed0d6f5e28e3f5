//! Embeddings.

use burn::tensor::{Int, Tensor, module};
use fulmen_autodiff::internal::erase;
use fulmen_fused::{Layer, Spec};

use crate::cpu;
use crate::fused::Fused;

/// The `[batch, length, width]` rows of a `[tokens, width]` table. The `padding` token's row gets no gradient.
///
/// # Panics
/// In the CPU kernel, if a token is not a row of the table.
#[track_caller]
pub fn embedding(table: Tensor<2>, tokens: Tensor<2, Int>, padding: Option<i64>) -> Tensor<3> {
    // Without padding, burn's own operation is a single one too.
    let fused =
        padding.and_then(|padding| Fused::find(Layer::Embedding { padding }, &table, &[tokens.shape()]));
    if let Some(fused) = fused {
        let ([batch, length], [_, width]) = (tokens.dims(), table.dims());
        let rows = Spec::new([batch, length, width], table.dtype());
        return fused.with(Some(tokens)).apply([Some(erase(table))], rows, []).0;
    }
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
