//! The backward pass. The first launch also finds each query's offset, `gradient · context`, which softmax takes from
//! the gradients of its weights.

use cubecl::prelude::*;

use super::tiles::*;

/// A pair's weight after dropout, and the gradient of its product. `of_weight` is `gradient · value`.
#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel has no closures")]
fn weight_and_gradient<E: Float, M: Int>(
    problem: &Problem<E, M>,
    statistics: &[f32],
    head: &Head,
    query: usize,
    key: usize,
    product: f32,
    of_weight: f32,
    offset: f32,
    #[comptime] tiling: Tiling,
) -> (f32, f32) {
    let (score, is_seen) = problem.score(product, head.item, query, key, tiling);
    let (number, gain) =
        (head.number_of(query.min(problem.length - 1)), problem.gain(head, query, key, tiling));
    let weight = exponential(score, statistics[2 * number]) * statistics[2 * number + 1];
    (weight * gain, select(is_seen, weight * (of_weight * gain - offset) * problem.scale, 0.0))
}

#[cube(launch)]
pub(super) fn gradient_of_queries<E: Float, M: Int>(
    problem: &Problem<E, M>,
    gradient: &[E],
    context: &[E],
    statistics: &[f32],
    offsets: &mut [f32],
    of_query: &mut [E],
    #[comptime] tiling: Tiling,
    #[define(E, M)] _elements: [ElemType; 2],
) {
    let (head, first_query) = own_tile(problem.length, problem.heads, tiling);
    if head.item >= problem.batch {
        terminate!();
    }
    let kv_head = problem.kv_head_of(&head);
    let (mut queries, mut gradients) = (features_tile(tiling), features_tile(tiling));
    let (mut keys, mut values, mut of_products) =
        (features_tile(tiling), features_tile(tiling), pairs_tile(tiling));
    load::<E>(&mut queries, &problem.query, &head, first_query, tiling);
    load::<E>(&mut gradients, gradient, &head, first_query, tiling);

    // A unit reads only what it has loaded itself.
    load::<E>(&mut values, context, &head, first_query, tiling);
    let mut own_offsets = filled(0.0f32, tiling.rows);
    #[unroll]
    for nth in 0..comptime![tiling.rows * tiling.columns] {
        let index =
            own_row(nth / tiling.columns, tiling) * tiling.pitch + own_column(nth % tiling.columns, tiling);
        own_offsets[nth / tiling.columns] += gradients[index] * values[index];
    }
    sum_rows(&mut own_offsets, &mut of_products, tiling);
    #[unroll]
    for nth in 0..tiling.rows {
        let query = first_query + own_row(nth, tiling);
        if UNIT_POS_X == 0 && query < problem.length {
            offsets[head.number_of(query)] = own_offsets[nth];
        }
    }

    let mut own = filled(0.0f32, comptime![tiling.rows * tiling.columns]);
    for first_key in range_stepped(0usize, problem.end_of_keys(first_query, tiling), tiling.tile) {
        sync_cube();
        load::<E>(&mut keys, &problem.key, &kv_head, first_key, tiling);
        load::<E>(&mut values, &problem.value, &kv_head, first_key, tiling);
        sync_cube();
        let (of_weights, products) =
            (products(&gradients, &values, tiling), products(&queries, &keys, tiling));
        #[unroll]
        for nth in 0..comptime![tiling.rows * tiling.rows] {
            let (row, column) = (own_row(nth / tiling.rows, tiling), own_column(nth % tiling.rows, tiling));
            let (query, key, offset) =
                (first_query + row, first_key + column, own_offsets[nth / tiling.rows]);
            let (_, of_product) = weight_and_gradient::<E, M>(
                problem,
                statistics,
                &head,
                query,
                key,
                products[nth],
                of_weights[nth],
                offset,
                tiling,
            );
            of_products[pair(row, column, tiling)] = of_product;
        }
        sync_cube();
        accumulate(&mut own, &of_products, &keys, tiling);
    }
    store::<E>(&own, of_query, &head, first_query, tiling);
}

/// Here a tile of pairs has a row for each key.
#[cube(launch)]
pub(super) fn gradients_of_keys_and_values<E: Float, M: Int>(
    problem: &Problem<E, M>,
    gradient: &[E],
    statistics: &[f32],
    offsets: &[f32],
    of_key: &mut [E],
    of_value: &mut [E],
    #[comptime] tiling: Tiling,
    #[define(E, M)] _elements: [ElemType; 2],
) {
    let (kv_head, first_key) = own_tile(problem.keys, problem.kv_heads, tiling);
    if kv_head.item >= problem.batch {
        terminate!();
    }
    let (mut queries, mut gradients) = (features_tile(tiling), features_tile(tiling));
    let (mut keys, mut values) = (features_tile(tiling), features_tile(tiling));
    let (mut weights, mut of_products) = (pairs_tile(tiling), pairs_tile(tiling));
    let mut own_keys = filled(0.0f32, comptime![tiling.rows * tiling.columns]);
    let mut own_values = filled(0.0f32, comptime![tiling.rows * tiling.columns]);
    load::<E>(&mut keys, &problem.key, &kv_head, first_key, tiling);
    load::<E>(&mut values, &problem.value, &kv_head, first_key, tiling);

    let group = problem.heads / problem.kv_heads;
    for member in 0..group {
        let head = Head {
            item: kv_head.item,
            index: kv_head.index * group + member,
            rows: problem.length,
            heads: problem.heads,
        };
        for first_query in
            range_stepped(problem.start_of_queries(first_key, tiling), problem.length, tiling.tile)
        {
            sync_cube();
            load::<E>(&mut queries, &problem.query, &head, first_query, tiling);
            load::<E>(&mut gradients, gradient, &head, first_query, tiling);
            sync_cube();
            let (of_weights, products) =
                (products(&values, &gradients, tiling), products(&keys, &queries, tiling));
            #[unroll]
            for nth in 0..comptime![tiling.rows * tiling.rows] {
                let (row, column) =
                    (own_row(nth / tiling.rows, tiling), own_column(nth % tiling.rows, tiling));
                let (query, key) = (first_query + column, first_key + row);
                let offset = offsets[head.number_of(query.min(problem.length - 1))];
                let (weight, of_product) = weight_and_gradient::<E, M>(
                    problem,
                    statistics,
                    &head,
                    query,
                    key,
                    products[nth],
                    of_weights[nth],
                    offset,
                    tiling,
                );
                weights[pair(row, column, tiling)] = weight;
                of_products[pair(row, column, tiling)] = of_product;
            }
            sync_cube();
            accumulate(&mut own_values, &weights, &gradients, tiling);
            accumulate(&mut own_keys, &of_products, &queries, tiling);
        }
    }
    store::<E>(&own_keys, of_key, &kv_head, first_key, tiling);
    store::<E>(&own_values, of_value, &kv_head, first_key, tiling);
}
