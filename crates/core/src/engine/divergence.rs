//! Notices weights that are no longer finite, before they replace a checkpoint or are returned as a result.

use std::collections::BTreeSet;

use burn::tensor::Tensor;

use super::Engine;
use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Divergence {
    /// What was not finite from the start, such as a mask.
    exempt: BTreeSet<String>,
    /// The step and the model's revision at the last check that found nothing.
    checked: Option<(u64, u64)>,
}

impl Divergence {
    pub(crate) fn new(engine: &Engine, step: u64) -> Result<Self> {
        Ok(Self { exempt: non_finite(engine)?, checked: Some((step, engine.model.revision())) })
    }

    /// The path of a weight or buffer that has diverged. A collective, which waits for the device.
    pub(crate) fn find(&mut self, engine: &Engine, step: u64) -> Result<Option<String>> {
        let (now, mut found) = (Some((step, engine.model.revision())), None);
        if self.checked != now {
            found = non_finite(engine)?.difference(&self.exempt).next().cloned();
            self.checked = now.filter(|_| found.is_none());
        }
        engine.mesh.merge(found, Option::or)
    }
}

/// A sum is finite only if all of its terms are, and takes one pass. Frozen weights do not change.
fn non_finite(engine: &Engine) -> Result<BTreeSet<String>> {
    let parameters = &engine.model.layout().parameters;
    let (mut indices, mut sums) = (Vec::new(), Vec::new());
    engine.model.read_each(
        |index| parameters[index].is_trainable() || parameters[index].is_buffer(),
        |index, tensor| {
            indices.push(index);
            sums.push(tensor.sum().cast(burn::tensor::FloatDType::F32).to_device(engine.device()));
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
    engine.model.read_each(
        |index| suspects.contains(&index),
        |index, tensor| {
            if !tensor.is_finite().all().into_scalar::<bool>() {
                found.insert(parameters[index].path().to_owned());
            }
        },
    );
    Ok(found)
}
