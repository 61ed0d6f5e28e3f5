//! Builds a run's model, restores its checkpoint, places it on the devices and makes it equal on all ranks.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::device::LocalDevice;
use super::exec::Executor;
use super::task::AnyTask;
use crate::checkpoint::Checkpoint;
use crate::comm::Mesh;
use crate::error::{Error, Result, guard_hook};
use crate::model::{AnyModule, Model};
use crate::options::Options;
use crate::pipeline::AnyStages;
use crate::seed::{self, Purpose};
use crate::weights::safetensors::{decode, encode};
use crate::weights::{Fingerprints, fingerprint, require_same_base};

/// Where a run's weights come from.
pub(crate) enum Origin {
    /// `configure_model`, or the checkpoint that the `resume` option finds.
    Training,
    Model(Box<dyn AnyModule>),
    Checkpoint(PathBuf),
}

pub(super) struct InitialModel {
    pub(super) model: Model,
    pub(super) stages: Option<AnyStages>,
    /// The model's constant tensors as the task built them, before a checkpoint replaced them.
    pub(super) constants: Fingerprints,
}

/// A `checkpoint` replaces lazy weights before they are drawn or read.
pub(super) fn build(
    task: &dyn AnyTask,
    origin: Origin,
    checkpoint: Option<&mut Checkpoint>,
    options: &Options,
    executor: &mut dyn Executor,
    devices: &[LocalDevice],
) -> Result<InitialModel> {
    let first = &devices[0];
    let (is_fit, is_given) = (matches!(origin, Origin::Training), matches!(origin, Origin::Model(_)));
    let will_omit = is_fit && options.omits_frozen_weights();
    let needs_base = will_omit || checkpoint.as_ref().is_some_and(|it| !it.record.omitted.is_empty());
    let build = move || {
        let mut module = match origin {
            // A copy, because moving the caller's model would also move the batch-norm statistics that it shares.
            Origin::Model(module) => module.evaluation_copy(),
            _ if checkpoint.is_some() && !needs_base => task.architecture(&first.training_device)?,
            _ => task.model(&first.training_device)?,
        };
        let is_saved = is_fit && (options.enable_checkpointing || checkpoint.is_some());
        let mut constants = if is_saved { module.constants() } else { Fingerprints::new() };
        let stages = guard_hook(|| "configure_stages".to_owned(), || Ok(task.stages(module.as_ref())))?;
        executor.partition(module.as_ref(), stages.as_ref(), options, devices)?;

        let mut base = Fingerprints::new();
        if needs_base {
            module = executor.place(module, devices);
            base = fingerprints(module.as_ref())?;
        }
        if let Some(checkpoint) = checkpoint {
            module = restore(module, checkpoint, &mut base)?;
        }
        let model = Model::new(executor.place(module, devices).as_ref(), options.precision.weight_dtype());
        let model = executor.finish_model(model, is_given, devices)?;
        let layout = model.layout();
        constants
            .retain(|path, _| layout.index_of(path).is_some_and(|it| !layout.parameters[it].is_buffer()));
        Ok(InitialModel { model: if will_omit { model.with_base(base) } else { model }, stages, constants })
    };
    let seed = seed::derive(options.seed, Purpose::Initialization, &[]);
    guard_hook(|| "configure_model".to_owned(), || first.seeded(seed, build))
}

fn fingerprints(module: &dyn AnyModule) -> anyhow::Result<Fingerprints> {
    let tensors = module.evaluation_copy().saved_tensors().into_iter();
    tensors
        .map(|tensor| Ok((tensor.name.clone(), fingerprint(&tensor).map_err(anyhow::Error::msg)?)))
        .collect()
}

/// Loads the checkpoint's weights, and drops from `base` those that it changes.
fn restore(
    module: Box<dyn AnyModule>,
    checkpoint: &mut Checkpoint,
    base: &mut Fingerprints,
) -> Result<Box<dyn AnyModule>> {
    let (tensors, file) = (checkpoint.take_weights()?, checkpoint.model_file());
    let omitted = &checkpoint.record.omitted;
    require_same_base(omitted, base).map_err(|reason| Error::checkpoint(&checkpoint.path, reason))?;
    for tensor in &tensors {
        if base.get(&tensor.name).is_some_and(|initial| fingerprint(tensor).as_ref() != Ok(initial)) {
            base.remove(&tensor.name);
        }
    }
    module.loaded(&file, tensors, omitted)
}

/// Gives every rank the weights of rank 0, unless a checkpoint has.
pub(super) fn broadcast_weights(
    model: Model,
    is_restored: bool,
    mesh: &Mesh,
    options: &Options,
) -> Result<Model> {
    mesh.require_agreement(|| {
        let outline = model.layout().outline().into_iter().enumerate();
        outline
            .map(|(index, (path, shape))| {
                (format!("the model's tensor {index}"), format!("`{path}` {shape:?}"))
            })
            .collect()
    })?;
    if is_restored || mesh.size() == 1 || have_equal_weights(&model, mesh)? {
        return Ok(model);
    }
    let mut bytes = Vec::new();
    if mesh.is_first() {
        encode(model.saved_tensors(), &mut bytes).map_err(|cause| Error::Internal(cause.into()))?;
        if options.omits_frozen_weights() {
            tracing::warn!("the ranks built different weights, so checkpoints will hold the frozen ones too");
        }
    }
    mesh.broadcast_bytes(&mut bytes)?;
    let tensors = decode(bytes).map_err(Error::Internal)?;
    let module = model.module().training_copy();
    let module = module.loaded("the weights of rank 0".as_ref(), tensors, &Fingerprints::new())?;
    Ok(Model::new(module.as_ref(), options.precision.weight_dtype()))
}

/// With one seed they usually do. Comparing hashes then saves each rank from holding a second copy.
fn have_equal_weights(model: &Model, mesh: &Mesh) -> Result<bool> {
    let mut hash = Sha256::new();
    encode(model.saved_tensors(), &mut hash).map_err(|cause| Error::Internal(cause.into()))?;
    let hashes = mesh.gather(hash.finalize().to_vec())?;
    Ok(hashes.iter().all(|hash| *hash == hashes[0]))
}
