//! Tiles in shared memory, and their products.
//!
//! The units of a cube form a square. Each holds in registers the rows and the columns of a result that lie a side of
//! that square apart.

use cubecl::prelude::*;

use crate::dropout::Mask;

/// The score of a key that has no weight. A shader may assume that there is no infinity.
pub(super) const HIDDEN: f32 = -1e38;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// Of a head.
    pub(super) size: usize,
    /// The queries or keys of a tile.
    pub(super) tile: usize,
    /// Of the square of units.
    pub(super) side: usize,
    /// The rows of a tile that a unit holds.
    pub(super) rows: usize,
    /// The features of a row that a unit holds.
    pub(super) columns: usize,
    /// A tile's rows are an odd number apart, so that a column is spread over the banks of shared memory.
    pub(super) pitch: usize,
    pub(super) is_causal: bool,
    pub(super) is_padded: bool,
    pub(super) has_masked_score: bool,
    pub(super) drops: bool,
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Problem<E: Float, M: Int> {
    pub(super) query: Box<[E]>,
    pub(super) key: Box<[E]>,
    pub(super) value: Box<[E]>,
    padding: Box<[M]>,
    mask: Mask,
    pub(super) batch: usize,
    pub(super) length: usize,
    pub(super) keys: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) scale: f32,
    masked_score: f32,
}

/// One head of one item, in a tensor of `[batch, rows, heads, size]`.
#[derive(CubeType)]
pub(super) struct Head {
    pub(super) item: usize,
    pub(super) index: usize,
    pub(super) rows: usize,
    pub(super) heads: usize,
}

#[cube]
impl Head {
    /// Where a row starts in the tensor.
    pub(super) fn start_of(&self, row: usize, #[comptime] size: usize) -> usize {
        ((self.item * self.rows + row) * self.heads + self.index) * size
    }

    /// A row's number among those of all items and heads.
    pub(super) fn number_of(&self, row: usize) -> usize {
        (self.item * self.heads + self.index) * self.rows + row
    }
}

/// The cube's head, and the first row of its tile. The item is beyond the batch if the cube is spare.
#[cube]
pub(super) fn own_tile(rows: usize, heads: usize, #[comptime] tiling: Tiling) -> (Head, usize) {
    let tiles = rows.div_ceil(tiling.tile);
    let head = Head { item: CUBE_POS / tiles / heads, index: CUBE_POS / tiles % heads, rows, heads };
    (head, CUBE_POS % tiles * tiling.tile)
}

#[cube]
impl<E: Float, M: Int> Problem<E, M> {
    pub(super) fn kv_head_of(&self, head: &Head) -> Head {
        Head {
            item: head.item,
            index: head.index / (self.heads / self.kv_heads),
            rows: self.keys,
            heads: self.kv_heads,
        }
    }

    /// The end of the keys that have a weight for some query of the tile.
    pub(super) fn end_of_keys(&self, first_query: usize, #[comptime] tiling: Tiling) -> usize {
        if comptime![tiling.is_causal && !tiling.has_masked_score] {
            ((first_query + tiling.tile + self.keys).max(self.length) - self.length).min(self.keys)
        } else {
            self.keys
        }
    }

    /// The first query for which some key of the tile has a weight.
    pub(super) fn start_of_queries(&self, first_key: usize, #[comptime] tiling: Tiling) -> usize {
        if comptime![tiling.is_causal && !tiling.has_masked_score] {
            (first_key + self.length).max(self.keys) - self.keys
        } else {
            0usize.runtime()
        }
    }

    /// The score of a pair whose product is given, and whether it depends on that.
    pub(super) fn score(
        &self,
        product: f32,
        item: usize,
        query: usize,
        key: usize,
        #[comptime] tiling: Tiling,
    ) -> (f32, bool) {
        let mut score = HIDDEN.runtime();
        let mut is_seen = false;
        if query < self.length && key < self.keys {
            is_seen = true;
            if tiling.is_causal {
                is_seen = key + self.length <= query + self.keys;
            }
            if tiling.is_padded {
                is_seen = is_seen && u32::cast_from(self.padding[item * self.keys + key]) == 0;
            }
            if is_seen {
                score = product * self.scale;
            } else if tiling.has_masked_score {
                score = self.masked_score;
            }
        }
        (score, is_seen)
    }

    /// What dropout multiplies a weight by.
    pub(super) fn gain(&self, head: &Head, query: usize, key: usize, #[comptime] tiling: Tiling) -> f32 {
        if tiling.drops { self.mask.at(head.number_of(query), key) } else { 1.0f32.runtime() }
    }
}

/// A weight, before it is divided by the sum of its row's.
#[cube]
pub(super) fn exponential(score: f32, largest: f32) -> f32 {
    select(score == HIDDEN, 0.0, (score - largest).exp())
}

/// This unit's `nth` row of a tile.
#[cube]
pub(super) fn own_row(nth: usize, #[comptime] tiling: Tiling) -> usize {
    UNIT_POS_Y as usize + nth * tiling.side
}

/// This unit's `nth` column of a tile.
#[cube]
pub(super) fn own_column(nth: usize, #[comptime] tiling: Tiling) -> usize {
    UNIT_POS_X as usize + nth * tiling.side
}

/// A tile of queries, keys or values.
#[cube]
pub(super) fn features_tile(#[comptime] tiling: Tiling) -> Shared<[f32]> {
    Shared::<[f32]>::new_slice(comptime![tiling.tile * tiling.pitch])
}

/// A tile with a number for each pair of a query and a key.
#[cube]
pub(super) fn pairs_tile(#[comptime] tiling: Tiling) -> Shared<[f32]> {
    Shared::<[f32]>::new_slice(comptime![tiling.tile * (tiling.tile + 1)])
}

#[cube]
pub(super) fn pair(row: usize, column: usize, #[comptime] tiling: Tiling) -> usize {
    row * comptime![tiling.tile + 1] + column
}

#[cube]
pub(super) fn filled(value: f32, #[comptime] length: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(length);
    #[unroll]
    for index in 0..length {
        values[index] = value;
    }
    values
}

/// Fills `tile` with the head's rows from `first` on, and with zeros beyond them.
#[cube]
pub(super) fn load<E: Float>(
    tile: &mut Shared<[f32]>,
    tensor: &[E],
    head: &Head,
    first: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for nth in 0..tiling.rows {
        let row = own_row(nth, tiling);
        let start = head.start_of(first + row, tiling.size);
        #[unroll]
        for nth_column in 0..tiling.columns {
            let column = own_column(nth_column, tiling);
            let mut value = 0.0f32;
            if first + row < head.rows && column < tiling.size {
                value = f32::cast_from(tensor[start + column]);
            }
            tile[row * tiling.pitch + column] = value;
        }
    }
}

/// Writes this unit's part of a tile to the head's rows from `first` on.
#[cube]
pub(super) fn store<E: Float>(
    own: &Array<f32>,
    tensor: &mut [E],
    head: &Head,
    first: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for nth in 0..tiling.rows {
        let row = first + own_row(nth, tiling);
        #[unroll]
        for nth_column in 0..tiling.columns {
            let column = own_column(nth_column, tiling);
            if row < head.rows && column < tiling.size {
                tensor[head.start_of(row, tiling.size) + column] =
                    E::cast_from(own[nth * tiling.columns + nth_column]);
            }
        }
    }
}

/// This unit's part of `left · rightᵀ`.
#[cube]
pub(super) fn products(
    left: &Shared<[f32]>,
    right: &Shared<[f32]>,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut own = filled(0.0f32, comptime![tiling.rows * tiling.rows]);
    for feature in 0..tiling.size {
        #[unroll]
        for row in 0..tiling.rows {
            let factor = left[own_row(row, tiling) * tiling.pitch + feature];
            #[unroll]
            for column in 0..tiling.rows {
                own[row * tiling.rows + column] +=
                    factor * right[own_column(column, tiling) * tiling.pitch + feature];
            }
        }
    }
    own
}

/// Adds this unit's part of `pairs · features`.
#[cube]
pub(super) fn accumulate(
    own: &mut Array<f32>,
    pairs: &Shared<[f32]>,
    features: &Shared<[f32]>,
    #[comptime] tiling: Tiling,
) {
    for inner in 0..tiling.tile {
        #[unroll]
        for row in 0..tiling.rows {
            let factor = pairs[pair(own_row(row, tiling), inner, tiling)];
            #[unroll]
            for column in 0..tiling.columns {
                own[row * tiling.columns + column] +=
                    factor * features[inner * tiling.pitch + own_column(column, tiling)];
            }
        }
    }
}

/// Replaces each unit's term for each of its rows by the row's sum. All units must call it together.
#[cube]
pub(super) fn sum_rows(own: &mut Array<f32>, scratch: &mut Shared<[f32]>, #[comptime] tiling: Tiling) {
    sync_cube();
    #[unroll]
    for row in 0..tiling.rows {
        scratch[pair(own_row(row, tiling), UNIT_POS_X as usize, tiling)] = own[row];
    }
    sync_cube();
    #[unroll]
    for row in 0..tiling.rows {
        own[row] = 0.0;
        for column in 0..tiling.side {
            own[row] += scratch[pair(own_row(row, tiling), column, tiling)];
        }
    }
}
