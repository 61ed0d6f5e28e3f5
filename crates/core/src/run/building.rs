//! Builds a run's model, puts it on its devices, and gives every rank the same weights.

use sha2::{Digest, Sha256};

use super::{Lane, Mesh, Origin, spread};
use crate::checkpoint::{self, Checkpoint, Fingerprints, fingerprint, require_same_base};
use crate::error::{Error, Result, guard_hook};
use crate::model::{AnyModule, Model};
use crate::options::Options;
use crate::pipeline::{AnyStages, Placement};
use crate::seed::{self, Purpose};
use crate::task::AnyTask;
use crate::{Division, Trainer};

pub(super) struct Built {
    pub(super) model: Model,
    pub(super) chain: Option<AnyStages>,
    pub(super) placement: Option<Placement>,
    /// As the task built them, before a checkpoint replaced them.
    pub(super) constants: Fingerprints,
}

/// A `checkpoint` replaces lazy weights before they are drawn or read.
pub(super) fn build_model(
    trainer: &Trainer,
    task: &dyn AnyTask,
    origin: Origin,
    checkpoint: Option<&mut Checkpoint>,
    lanes: &[Lane],
) -> Result<Built> {
    let (options, first) = (trainer.options.as_ref(), &lanes[0]);
    let is_fit = matches!(origin, Origin::Training);
    let will_omit = is_fit && options.omits_frozen_weights();
    let needs_base = will_omit || checkpoint.as_ref().is_some_and(|it| !it.record.omitted.is_empty());
    let (is_given, is_pipeline) =
        (matches!(origin, Origin::Model(_)), trainer.topology.division == Division::Stages);
    let build = move || {
        let mut module = match origin {
            // A model that the caller keeps must not have its shared statistics moved.
            Origin::Model(module) => module.evaluation_copy(),
            _ if checkpoint.is_some() && !needs_base => task.architecture(&first.training_device)?,
            _ => task.model(&first.training_device)?,
        };
        let is_saved = is_fit && (options.enable_checkpointing || checkpoint.is_some());
        let mut constants = if is_saved { module.constants() } else { Fingerprints::new() };
        let chain = guard_hook(|| "configure_stages".to_owned(), || Ok(task.stages(module.as_ref())))?;
        let capacities: Vec<_> = lanes.iter().map(|lane| lane.processor.capacity()).collect();
        let placement = is_pipeline
            .then(|| Placement::new(chain.as_ref(), &module.param_infos(), options, &capacities))
            .transpose()?;
        let place = |module| placement.iter().fold(module, |module, at| spread(module, lanes, at));

        let mut base = Fingerprints::new();
        if needs_base {
            module = place(module);
            base = fingerprints(module.as_ref())?;
        }
        if let Some(checkpoint) = checkpoint {
            module = restore(module, checkpoint, &mut base)?;
        }
        let model = Model::new(place(module).as_ref(), options.precision.weight_dtype());
        placement.iter().try_for_each(|at| at.require_unshared_buffers(&model.layout().parameters))?;
        let model = if is_given && placement.is_none() { model.on(&first.training_device) } else { model };
        let layout = model.layout();
        constants
            .retain(|path, _| layout.index_of(path).is_some_and(|it| !layout.parameters[it].is_buffer()));
        Ok(Built {
            model: if will_omit { model.with_base(base) } else { model },
            chain,
            placement,
            constants,
        })
    };
    guard_hook(
        || "configure_model".to_owned(),
        || first.seeded(seed::derive(options.seed, Purpose::Initialization, &[]), build),
    )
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
pub(super) fn agree_on_weights(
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
        checkpoint::encode(model.saved_tensors(), &mut bytes)
            .map_err(|cause| Error::Internal(cause.into()))?;
        if options.omits_frozen_weights() {
            tracing::warn!("the ranks built different weights, so checkpoints will hold the frozen ones too");
        }
    }
    mesh.broadcast_bytes(&mut bytes)?;
    let tensors = checkpoint::decode(bytes).map_err(Error::Internal)?;
    let module = model.module().training_copy();
    let module = module.loaded("the weights of rank 0".as_ref(), tensors, &Fingerprints::new())?;
    Ok(Model::new(module.as_ref(), options.precision.weight_dtype()))
}

/// One seed usually gives them, and then no rank need hold a second copy.
fn have_equal_weights(model: &Model, mesh: &Mesh) -> Result<bool> {
    let mut hash = Sha256::new();
    checkpoint::encode(model.saved_tensors(), &mut hash).map_err(|cause| Error::Internal(cause.into()))?;
    let hashes = mesh.gather(hash.finalize().to_vec())?;
    Ok(hashes.iter().all(|hash| *hash == hashes[0]))
}
