//! The forward pass, with a softmax that is rescaled whenever a tile has a larger score.

use cubecl::prelude::*;

use super::tiles::*;

/// A query's statistics are its largest score, and one over the sum of its exponentials.
#[cube(launch)]
pub(super) fn attend<E: Float, M: Int>(
    problem: &Problem<E, M>,
    context: &mut [E],
    statistics: &mut [f32],
    #[comptime] tiling: Tiling,
    #[define(E, M)] _elements: [ElemType; 2],
) {
    let (head, first_query) = own_tile(problem.length, problem.heads, tiling);
    if head.item >= problem.batch {
        terminate!();
    }
    let kv_head = problem.kv_head_of(&head);
    let (mut queries, mut keys, mut values) =
        (features_tile(tiling), features_tile(tiling), features_tile(tiling));
    let (mut scores, mut weights) = (pairs_tile(tiling), pairs_tile(tiling));
    let (mut largest, mut sums) = (filled(HIDDEN, tiling.rows), filled(0.0f32, tiling.rows));
    let mut own = filled(0.0f32, comptime![tiling.rows * tiling.columns]);
    load::<E>(&mut queries, &problem.query, &head, first_query, tiling);

    for first_key in range_stepped(0usize, problem.end_of_keys(first_query, tiling), tiling.tile) {
        sync_cube();
        load::<E>(&mut keys, &problem.key, &kv_head, first_key, tiling);
        load::<E>(&mut values, &problem.value, &kv_head, first_key, tiling);
        sync_cube();
        let products = products(&queries, &keys, tiling);
        #[unroll]
        for nth in 0..comptime![tiling.rows * tiling.rows] {
            let (row, column) = (own_row(nth / tiling.rows, tiling), own_column(nth % tiling.rows, tiling));
            let (score, _) =
                problem.score(products[nth], head.item, first_query + row, first_key + column, tiling);
            scores[pair(row, column, tiling)] = score;
        }
        sync_cube();
        #[unroll]
        for nth in 0..tiling.rows {
            let row = own_row(nth, tiling);
            let mut larger = largest[nth];
            for column in 0..tiling.tile {
                larger = larger.max(scores[pair(row, column, tiling)]);
            }
            let shrink = (largest[nth] - larger).exp();
            largest[nth] = larger;
            sums[nth] *= shrink;
            #[unroll]
            for column in 0..tiling.columns {
                own[nth * tiling.columns + column] *= shrink;
            }
            #[unroll]
            for nth_column in 0..tiling.rows {
                let column = own_column(nth_column, tiling);
                let weight = exponential(scores[pair(row, column, tiling)], larger);
                sums[nth] += weight;
                weights[pair(row, column, tiling)] =
                    weight * problem.gain(&head, first_query + row, first_key + column, tiling);
            }
        }
        sync_cube();
        accumulate(&mut own, &weights, &values, tiling);
    }

    sum_rows(&mut sums, &mut scores, tiling);
    #[unroll]
    for nth in 0..tiling.rows {
        let (query, reciprocal) =
            (first_query + own_row(nth, tiling), select(sums[nth] == 0.0, 0.0, 1.0 / sums[nth]));
        #[unroll]
        for column in 0..tiling.columns {
            own[nth * tiling.columns + column] *= reciprocal;
        }
        if UNIT_POS_X == 0 && query < problem.length {
            statistics[2 * head.number_of(query)] = largest[nth];
            statistics[2 * head.number_of(query) + 1] = reciprocal;
        }
    }
    store::<E>(&own, context, &head, first_query, tiling);
}
