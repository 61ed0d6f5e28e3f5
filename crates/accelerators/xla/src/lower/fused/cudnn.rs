//! cuDNN's flash attention, as the custom calls that XLA's CUDA plugin knows. XLA does not find it in plain products.

use burn::tensor::DType;
use serde_json::json;

use super::attention::Problem;
use crate::hlo::{Fold, Target, Value, list};

const PREFIX: &str = "__cudnn$fmha";
const BACKWARD: &str = "Backward";
/// It is added to a padded key's score. f16 holds it, and it leaves no weight.
const PADDED: f64 = -32768.0;

/// How many forward and backward calls a module has.
pub(crate) fn cudnn_calls(module: &str) -> [usize; 2] {
    let names = module.split(PREFIX).skip(1).filter_map(|rest| rest.split('"').next());
    let backward = names.clone().filter(|name| name.ends_with(BACKWARD)).count();
    [names.count() - backward, backward]
}

pub(super) fn applies(problem: &Problem) -> bool {
    let Target::Nvidia { largest_cudnn_head, .. } = problem.query.function.target else { return false };
    let ([.., length, keys], size, settings) =
        (problem.scores_shape(), problem.query.shape()[3], problem.settings);
    problem.query.is_half()
        && size <= largest_cudnn_head
        && size.is_multiple_of(8)
        && length.min(keys) > 1
        // Its seed is fixed at compile time, and its draws depend on how often it has run, so no run could resume.
        && settings.dropout == 0.0
        && settings.masked_score.is_none()
        // Its causal mask lines the first query up with the first key.
        && (!settings.is_causal || length == keys)
        && (problem.padding.is_none() || (length.is_multiple_of(2) && keys.is_multiple_of(2)))
}

/// The context, and the logarithm of the sum of each query's exponentials.
pub(super) fn forward<'f>(problem: &Problem<'f>) -> [Value<'f>; 2] {
    let (Problem { query, key, value, .. }, padding) = (*problem, Padding::of(problem));
    let logs = query.function.declare(&problem.scores_shape()[..3], DType::F32);
    let operands = [query, key, value].into_iter().chain(padding.map(|it| it.bias));
    let [context, logs] = call(problem, false, operands, [by_head(query), logs]);
    [Padding::zero_blind(padding, context.swap(1, 2)), logs]
}

pub(super) fn backward<'f>(
    problem: &Problem<'f>,
    gradient: Value<'f>,
    context: Value<'f>,
    logs: Value<'f>,
) -> [Value<'f>; 3] {
    let (Problem { query, key, value, .. }, padding) = (*problem, Padding::of(problem));
    let gradient = Padding::zero_blind(padding, gradient);
    let operands =
        [query, key, value, logs, gradient].into_iter().chain(padding.map(|it| it.bias)).chain([context]);
    call(problem, true, operands, [query, key, value].map(by_head)).map(|gradient| gradient.swap(1, 2))
}

/// cuDNN takes padding as a bias. A query that sees no key gets none, and its results are replaced by zeros.
#[derive(Clone, Copy)]
struct Padding<'f> {
    /// `[batch, 1, length, keys]`.
    bias: Value<'f>,
    /// `[batch, length, 1, 1]`.
    is_blind: Value<'f>,
}

impl<'f> Padding<'f> {
    fn of(problem: &Problem<'f>) -> Option<Self> {
        let hidden = problem.padding.and_then(|_| problem.hidden())?;
        let is_blind = hidden.fold(Fold::Min, [3]);
        let bias = problem.query.scalar(0.0).replace(hidden, PADDED).replace(is_blind, 0.0);
        Some(Self { bias, is_blind: is_blind.swap(1, 2) })
    }

    fn zero_blind(padding: Option<Self>, by_query: Value<'f>) -> Value<'f> {
        padding.map_or(by_query, |padding| by_query.replace(padding.is_blind, 0.0))
    }
}

/// A result has its heads before its rows. Its layout says otherwise, so swapping them back moves nothing.
fn by_head(like: Value) -> Value {
    let shape = like.shape();
    like.function.declare(&[shape[0], shape[2], shape[1], shape[3]], like.dtype())
}

fn call<'f, const N: usize>(
    problem: &Problem<'f>,
    is_backward: bool,
    operands: impl Iterator<Item = Value<'f>>,
    results: [Value<'f>; N],
) -> [Value<'f>; N] {
    let (function, operands) = (problem.query.function, Vec::from_iter(operands));
    // XLA gives the workspace its size.
    let all_results = [&results[..], &[function.declare(&[0], DType::U8)]].concat();
    let layout = |minor_to_major: Vec<usize>| {
        format!("dense<[{}]> : tensor<{}xindex>", list(&minor_to_major), minor_to_major.len())
    };
    let row_major = |value: &Value| layout((0..value.rank()).rev().collect());
    let of_result =
        |value: &Value| if value.rank() == 4 { layout(vec![3, 1, 2, 0]) } else { row_major(value) };
    let attributes = format!(
        "{{call_target_name = \"{PREFIX}{}Softmax{}\", backend_config = {:?}, operand_layouts = [{}], result_layouts = [{}]}}",
        if problem.padding.is_some() { "ScaleBias" } else { "" },
        if is_backward { BACKWARD } else { "" },
        configuration(problem, is_backward).to_string(),
        list(operands.iter().map(row_major)),
        list(all_results.iter().map(of_result)),
    );
    function.write(&all_results, "stablehlo.custom_call", &operands, &attributes);
    results
}

/// XLA's `GpuBackendConfig`.
fn configuration(problem: &Problem, is_backward: bool) -> serde_json::Value {
    // A product's summed axes and batch axes, on the left and on the right. Scores have their heads second, and the
    // other tensors third.
    let product = |summed: [u8; 2], left_heads: u8| {
        json!({
            "lhs_contracting_dimensions": [summed[0]], "lhs_batch_dimensions": [0, left_heads],
            "rhs_contracting_dimensions": [summed[1]], "rhs_batch_dimensions": [0, 2],
        })
    };
    let (scores, over_keys, over_queries) = (product([3, 3], 2), product([3, 1], 1), product([2, 1], 1));
    let products: &[_] = match is_backward {
        false => &[("bmm1", &scores), ("bmm2", &over_keys)],
        true => &[
            ("bmm1_grad_gemm1", &over_queries),
            ("bmm1_grad_gemm2", &over_keys),
            ("bmm2_grad_gemm1", &over_queries),
            ("bmm2_grad_gemm2", &scores),
        ],
    };
    let mut attention = json!({
        "algorithm": { "math_type": "TENSOR_OP_MATH", "tuning_knobs": { "17": 1, "24": 0 }, "is_cudnn_frontend": true, "workspace_size": 0 },
        "fmha_scale": problem.settings.scale,
        "intermediate_tensor_shape": {
            "element_type": problem.query.dtype().name().to_uppercase(),
            "dimensions": problem.scores_shape(),
            "is_dynamic_dimension": vec![false; 4],
            "layout": { "minor_to_major": [3, 2, 1, 0] },
        },
        "is_flash_attention": true,
        "mask_type": if problem.settings.is_causal { "CAUSAL" } else { "NO_MASK" },
        "dropout_rate": 0,
        "seed": 0,
        "max_seg_per_batch": 1,
    });
    for &(name, axes) in products {
        attention[format!("{name}_dot_dimension_numbers")] = axes.clone();
    }
    json!({ "cudnn_fmha_backend_config": attention })
}
