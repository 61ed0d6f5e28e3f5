//! Builds a run's model, restores its checkpoint, places it on the devices and makes it equal on all ranks.

use std::path::PathBuf;

use burn::tensor::FloatDType;
use sha2::{Digest, Sha256};

use super::device::LocalDevice;
use super::exec::Executor;
use super::task::AnyTask;
use crate::checkpoint::Checkpoint;
use crate::comm::Mesh;
use crate::error::{Error, Result, guard_hook, refuse};
use crate::model::{AnyModule, Model, Part, Selection, Splitter};
use crate::options::Options;
use crate::pipeline::AnyStages;
use crate::seed::{self, Purpose};
use crate::weights::safetensors::{decode, encode};
use crate::weights::{Fingerprints, Pieces, fingerprint, require_same_base};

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
    /// For a model that was sharded as it was built, the fingerprints of the whole tensors.
    pub(super) whole: Fingerprints,
}

/// A `checkpoint` replaces lazy weights before they are drawn or read. With a `part`, only that is kept of each.
pub(super) fn build(
    task: &dyn AnyTask,
    origin: Origin,
    checkpoint: Option<&mut Checkpoint>,
    options: &Options,
    executor: &mut dyn Executor,
    devices: &[LocalDevice],
    part: Option<Part>,
) -> Result<InitialModel> {
    let first = &devices[0];
    let (is_fit, is_given) = (matches!(origin, Origin::Training), matches!(origin, Origin::Model(_)));
    let will_omit = is_fit && options.omits_frozen_weights();
    let needs_base = will_omit || checkpoint.as_ref().is_some_and(|it| !it.record.omitted.is_empty());
    let dtype = options.precision.weight_dtype();
    let build = move || {
        let mut module = match origin {
            Origin::Model(module) => match Model::from_result(module.as_ref(), part, dtype, &first.device)? {
                Some(model) => {
                    let stages = stages_of(task, model.module())?;
                    return Ok(InitialModel {
                        model,
                        stages,
                        constants: Fingerprints::new(),
                        whole: Fingerprints::new(),
                    });
                }
                // A copy, because moving the caller's model would also move the batch-norm statistics that it shares.
                None => module.evaluation_copy(),
            },
            _ if checkpoint.is_some() && !needs_base => task.architecture(&first.training_device)?,
            _ => task.model(&first.training_device)?,
        };
        // This refuses the shards that another run has returned.
        Model::from_result(module.as_ref(), None, dtype, &first.device)?;
        let is_saved = is_fit && (options.enable_checkpointing || checkpoint.is_some());
        let mut constants = if is_saved { module.constants() } else { Fingerprints::new() };
        let stages = stages_of(task, module.as_ref())?;
        executor.partition(module.as_ref(), stages.as_ref(), options, devices)?;

        let mut splitter =
            part.map(|part| splitter_for(module.as_ref(), part, dtype, first, true)).transpose()?;
        let mut whole = Fingerprints::new();
        if let Some(splitter) = &mut splitter {
            if needs_base || checkpoint.is_none() {
                module = module.split(splitter);
            }
            let tensors = || module.evaluation_copy().saved_tensors();
            whole = splitter.take_fingerprints(&if needs_base || checkpoint.is_none() {
                tensors()
            } else {
                Vec::new()
            })?;
        } else if needs_base {
            module = executor.place(module, devices);
            whole = fingerprints(module.as_ref())?;
        }
        let mut base = if needs_base { whole.clone() } else { Fingerprints::new() };
        if let Some(checkpoint) = checkpoint {
            module = restore(module, checkpoint, &mut base, splitter.as_mut())?;
        }
        let model = match splitter {
            Some(splitter) => Model::sharded(module.as_ref(), splitter)?,
            None => Model::new(executor.place(module, devices).as_ref(), dtype),
        };
        let model = executor.finish_model(model, is_given, devices)?;
        let layout = model.layout();
        constants
            .retain(|path, _| layout.index_of(path).is_some_and(|it| !layout.parameters[it].is_buffer()));
        Ok(InitialModel {
            model: if will_omit { model.with_base(base) } else { model },
            stages,
            constants,
            whole,
        })
    };
    let seed = seed::derive(options.seed, Purpose::Initialization, &[]);
    guard_hook(|| "configure_model".to_owned(), || first.seeded(seed, build))
}

fn stages_of(task: &dyn AnyTask, module: &dyn AnyModule) -> Result<Option<AnyStages>> {
    guard_hook(|| "configure_stages".to_owned(), || Ok(task.stages(module)))
}

pub(super) fn splitter_for(
    module: &dyn AnyModule,
    part: Part,
    dtype: FloatDType,
    device: &LocalDevice,
    needs_fingerprints: bool,
) -> Result<Splitter> {
    match module.obstacle_to_sharding() {
        Some(obstacle) => refuse!("`fsdp` cannot shard this model: {obstacle}; choose `sharded`"),
        None => Ok(Splitter::new(part, dtype, device.device.clone(), needs_fingerprints)),
    }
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
    splitter: Option<&mut Splitter>,
) -> Result<Box<dyn AnyModule>> {
    let (pieces, file) = (checkpoint.take_weight_pieces()?, checkpoint.model_file());
    let tensors: Vec<_> = pieces.values().map(Pieces::whole).collect();
    let omitted = &checkpoint.record.omitted;
    require_same_base(omitted, base).map_err(|reason| Error::checkpoint(&checkpoint.path, reason))?;
    for tensor in &tensors {
        if base.get(&tensor.name).is_some_and(|initial| fingerprint(tensor).as_ref() != Ok(initial)) {
            base.remove(&tensor.name);
        }
    }
    let module = module.loaded(&file, tensors, omitted)?;
    let Some(splitter) = splitter else { return Ok(module) };
    splitter.select(Selection::Saved(pieces));
    let module = module.split(splitter);
    splitter.require_success().map(|()| module)
}

/// Gives every rank the weights of rank 0, unless a checkpoint has. Shards must be of equal `whole` tensors already.
pub(super) fn make_equal(
    model: Model,
    whole: &Fingerprints,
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
    if model.part().is_some() {
        let first = mesh.broadcast(whole.clone())?;
        if let Some((path, _)) = whole.iter().find(|(path, own)| first.get(*path) != Some(own)) {
            refuse!(
                "rank {} has built another `{path}` than rank 0, and under `fsdp` each keeps a part of its own; \
                 draw the weights from the device's generator, which has one seed on all ranks",
                mesh.rank()
            );
        }
        return Ok(model);
    }
    if is_restored || mesh.is_alone() || have_equal_weights(&model, mesh)? {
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
