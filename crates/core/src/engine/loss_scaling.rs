//! Whether a step's gradients fit in f16, and what that does to the loss scale.

use super::{Engine, RankState};
use crate::error::{Error, Result};
use crate::precision::LossScale;
use crate::{Progress, Tensors};

/// The least number that f16 rounds to infinity.
const BEYOND_F16: f64 = 65520.0;

/// All ranks get the same answer. This is f16's one wait for the device in each step.
///
/// Micro-batches are summed in f32, so their mean can be finite where the batch in one piece would have
/// overflowed. That counts as an overflow too, or the loss scale would depend on how the batch was split.
pub(super) fn has_overflowed(engine: &Engine, mean: &Tensors, scale: LossScale) -> Result<bool> {
    let limit = BEYOND_F16 / scale.factor();
    let norm = engine.norm(mean)?.map_or(0.0, |norm| norm.into_scalar::<f64>());
    let largest = || {
        let gradients = mean.iter().filter(|(parameter, _)| !parameter.is_buffer());
        let peaks = gradients.map(|(_, gradient)| gradient.clone().abs().max().to_device(engine.device()));
        peaks.reduce(|a, b| a.max_pair(b)).map_or(0.0, |peak| peak.into_scalar::<f64>())
    };
    // No element is above the norm, so a small norm saves the search.
    let is_decided = !norm.is_finite() || norm < limit;
    let own = if is_decided { !norm.is_finite() } else { largest() >= limit };
    match engine.sync.rank_state() {
        RankState::Replicated => Ok(own),
        // The norm of shards is that of all of them.
        RankState::Sharded | RankState::FullySharded if is_decided => Ok(own),
        _ => engine.mesh.any(own),
    }
}

pub(super) fn next_scale(
    scale: LossScale,
    has_overflowed: bool,
    mean: &Tensors,
    progress: &Progress,
) -> Result<LossScale> {
    let next = if has_overflowed { scale.after_overflow() } else { Some(scale.after_clean_step()) };
    next.ok_or_else(|| {
        let path = mean.first_non_finite().unwrap_or("the model");
        let what = format!("even at the least loss scale, the gradient of `{path}`");
        Error::Anomaly { step: progress.global_step + 1, what }
    })
}
