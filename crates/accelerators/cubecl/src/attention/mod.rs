//! Flash attention. The scores exist only as one tile in a cube's shared memory, and each pass computes them anew.
//!
//! A cube takes a tile of one head's queries through all the keys, or for the gradients of the keys and values, a tile
//! of keys through all the queries. So no two cubes add to the same result. The products do not use tensor cores.

mod backward;
mod forward;
mod tiles;

use burn::tensor::DType;
use burn_backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Attention, Operands, operands};
use tiles::{ProblemLaunch, Tiling};

use crate::dropout::MaskLaunch;
use crate::launch::{Gpu, UNITS, buffer, cubes, dense, element};

/// The largest tile that fits in shared memory with heads of this `size`.
pub(crate) fn tile_for(gpu: &Gpu, size: usize) -> Option<usize> {
    let floats = gpu.client.properties().hardware.max_shared_memory_size / size_of::<f32>();
    let fits = |&tile: &usize| {
        let width = size.next_multiple_of(side_of(tile));
        4 * tile * (width + 1) + 2 * tile * (tile + 1) <= floats
    };
    [32, 16, 8, 4].into_iter().find(fits)
}

fn side_of(tile: usize) -> usize {
    tile.min(UNITS.isqrt())
}

/// What the three launches share.
struct Launch<'a> {
    gpu: &'a Gpu,
    settings: Attention,
    /// The query, the key and the value.
    inputs: [CubeTensor; 3],
    padding: Option<CubeTensor>,
    seed: Option<CubeTensor>,
    tiling: Tiling,
}

impl<'a> Launch<'a> {
    fn new(
        gpu: &'a Gpu,
        settings: Attention,
        inputs: [CubeTensor; 3],
        masks: [Option<CubeTensor>; 2],
    ) -> Self {
        let ([padding, seed], size) = (masks.map(|mask| mask.map(dense)), inputs[0].meta.shape()[3]);
        let tile = tile_for(gpu, size).expect("the device has the layer");
        let side = side_of(tile);
        let tiling = Tiling {
            size,
            tile,
            side,
            rows: tile / side,
            columns: size.div_ceil(side),
            pitch: size.next_multiple_of(side) + 1,
            is_causal: settings.is_causal,
            is_padded: padding.is_some(),
            has_masked_score: settings.masked_score.is_some(),
            drops: seed.is_some(),
        };
        Self { gpu, settings, inputs: inputs.map(dense), padding, seed, tiling }
    }

    /// The number of tiles in the query or in the key.
    fn tiles_of(&self, input: usize) -> usize {
        let [batch, rows, heads, _] = self.inputs[input].meta.shape().dims();
        batch * heads * rows.div_ceil(self.tiling.tile)
    }

    fn units(&self) -> CubeDim {
        CubeDim::new_2d(self.tiling.side as u32, self.tiling.side as u32)
    }

    fn problem<E: Float, M: Int>(&self) -> ProblemLaunch<E, M> {
        let [[batch, length, heads, _], [_, keys, kv_heads, _]] =
            [0, 1].map(|it| self.inputs[it].meta.shape().dims());
        let [query, key, value] = self.inputs.each_ref().map(buffer);
        ProblemLaunch::new(
            query,
            key,
            value,
            self.gpu.optional(self.padding.as_ref()),
            MaskLaunch::of(self.gpu, self.seed.as_ref(), self.settings.dropout),
            batch,
            length,
            keys,
            heads,
            kv_heads,
            self.settings.scale as f32,
            self.settings.masked_score.unwrap_or_default() as f32,
        )
    }

    fn elements(&self) -> [ElemType; 2] {
        [element(&self.inputs[0]), self.padding.as_ref().map_or(dtype_to_storage_type(DType::U32), element)]
    }
}

pub(crate) fn forward(gpu: &Gpu, settings: Attention, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(query), Some(key), Some(value), padding, seed] = inputs);
    let [batch, length, heads, _] = query.meta.shape().dims();
    let (context, statistics) = (gpu.empty_like(&query), gpu.empty([2, batch, heads, length], DType::F32));
    let launch = Launch::new(gpu, settings, [query, key, value], [padding, seed]);
    forward::attend::launch(
        &gpu.client,
        cubes(launch.tiles_of(0)),
        launch.units(),
        launch.problem(),
        buffer(&context),
        buffer(&statistics),
        launch.tiling,
        launch.elements(),
    );
    vec![Some(context), Some(statistics)]
}

pub(crate) fn backward(gpu: &Gpu, settings: Attention, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!(
        [
            Some(gradient),
            Some(query),
            Some(key),
            Some(value),
            padding,
            seed,
            Some(context),
            Some(statistics)
        ] = inputs
    );
    let [of_query, of_key, of_value] = [&query, &key, &value].map(|input| gpu.empty_like(input));
    let (gradient, offsets) = (dense(gradient), gpu.empty([statistics.meta.num_elements() / 2], DType::F32));
    let launch = Launch::new(gpu, settings, [query, key, value], [padding, seed]);
    backward::gradient_of_queries::launch(
        &gpu.client,
        cubes(launch.tiles_of(0)),
        launch.units(),
        launch.problem(),
        buffer(&gradient),
        buffer(&context),
        buffer(&statistics),
        buffer(&offsets),
        buffer(&of_query),
        launch.tiling,
        launch.elements(),
    );
    backward::gradients_of_keys_and_values::launch(
        &gpu.client,
        cubes(launch.tiles_of(1)),
        launch.units(),
        launch.problem(),
        buffer(&gradient),
        buffer(&statistics),
        buffer(&offsets),
        buffer(&of_key),
        buffer(&of_value),
        launch.tiling,
        launch.elements(),
    );
    vec![Some(of_query), Some(of_key), Some(of_value)]
}
