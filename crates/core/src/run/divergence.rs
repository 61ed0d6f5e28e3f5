//! Notices weights that are no longer finite, before they replace a checkpoint or pass for a result.

use std::collections::BTreeSet;

use burn::tensor::Tensor;

use crate::Context;
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Divergence {
    /// What was not finite from the start, such as a mask.
    exempt: BTreeSet<String>,
    /// The step and the model's revision at the last check that found nothing.
    checked: Option<(u64, u64)>,
}

impl Divergence {
    pub(super) fn watch(ctx: &Context) -> Result<Self> {
        Ok(Self { exempt: non_finite(ctx)?, checked: Some((ctx.progress.global_step, ctx.model.revision())) })
    }

    /// The path of a weight or buffer that has diverged. A collective, which waits for the device.
    pub(super) fn find(&mut self, ctx: &Context) -> Result<Option<String>> {
        let (now, mut found) = (Some((ctx.progress.global_step, ctx.model.revision())), None);
        if self.checked != now {
            found = non_finite(ctx)?.difference(&self.exempt).next().cloned();
            self.checked = now.filter(|_| found.is_none());
        }
        ctx.mesh.merge(found, Option::or)
    }
}

/// A sum is finite only if all of its terms are, and takes one pass. Frozen weights do not change.
fn non_finite(ctx: &Context) -> Result<BTreeSet<String>> {
    let parameters = ctx.parameters();
    let (mut indices, mut sums) = (Vec::new(), Vec::new());
    ctx.model.read_each(
        |index| parameters[index].is_trainable() || parameters[index].is_buffer(),
        |index, tensor| {
            indices.push(index);
            sums.push(tensor.sum().cast(burn::tensor::FloatDType::F32).to_device(ctx.device()));
        },
    );
    if sums.is_empty() {
        return Ok(BTreeSet::new());
    }
    let sums = Tensor::cat(sums, 0).try_into_vec_as::<f32>().map_err(|cause| Error::Device(cause.into()))?;
    let suspects: BTreeSet<_> =
        indices.into_iter().zip(sums).filter(|(_, sum)| !sum.is_finite()).map(|(index, _)| index).collect();
    // The sum of finite terms may still overflow.
    let mut found = BTreeSet::new();
    ctx.model.read_each(
        |index| suspects.contains(&index),
        |index, tensor| {
            if !tensor.is_finite().all().into_scalar::<bool>() {
                found.insert(parameters[index].path().to_owned());
            }
        },
    );
    Ok(found)
}
