//! From a trainer to a run: ranks, data, the folder, a checkpoint, devices and the model, in that order.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::building::{Built, agree_on_weights, build_model};
use super::locating::locate;
use super::{Lane, Mesh, Run, listeners};
use crate::checkpoint::{Checkpoint, Record};
use crate::context::Context;
use crate::current_hook::CurrentHook;
use crate::data::AnyData;
use crate::error::{Error, Result, guard, guard_hook, guard_own};
use crate::model::AnyModule;
use crate::seed::{self, Purpose};
use crate::task::AnyTask;
use crate::{Companions, Division, Inventory, Plan, Stage, Trainer};

/// Where a run's weights come from.
pub(crate) enum Origin {
    /// `configure_model`, or the checkpoint that the `resume` option finds.
    Training,
    Model(Box<dyn AnyModule>),
    Checkpoint(PathBuf),
}

impl<'t> Run<'t> {
    /// `plan` is called once the data is prepared, and before any device opens.
    pub(super) fn start(
        trainer: &'t mut Trainer,
        mesh: Mesh,
        mut task: Box<dyn AnyTask>,
        stage: Stage,
        data: &dyn AnyData,
        origin: Origin,
        plan: impl FnOnce(&Trainer) -> Result<Option<Plan>>,
    ) -> Result<(Self, Option<Checkpoint>)> {
        let started = guard_own(|| {
            mesh.require_agreement(|| shared_options(trainer, stage))?;
            if mesh.place.local_rank == 0 {
                data.prepare()?;
            }
            mesh.barrier()?;
            let plan = plan(trainer)?;

            let (folder, checkpoint) = if mesh.is_first() { locate(trainer, &origin)? } else { (None, None) };
            let run_dir = mesh.broadcast(folder.as_ref().map(|folder| folder.dir.clone()))?;
            let mut checkpoint = Checkpoint::share(checkpoint, &mesh)?;

            let plan = match checkpoint.as_ref().map(|checkpoint| &checkpoint.record) {
                Some(Record { progress, run: Some(run), .. }) => {
                    plan.map(|it| it.resumed(progress, run.planned_steps))
                }
                _ => plan,
            };

            let lanes = open_lanes(trainer, task.as_ref(), &mesh)?;
            let Built { model, chain, placement, constants } =
                build_model(trainer, task.as_ref(), origin, checkpoint.as_mut(), &lanes)?;
            let model = agree_on_weights(model, checkpoint.is_some(), &mesh, &trainer.options)?;
            let names = listeners(task.hooks(), &mut trainer.callbacks).map(|callback| callback.name());
            let current_hook = CurrentHook::new(names);
            let is_per_device = stage == Stage::Fit && placement.is_none();
            let axis = if is_per_device { crate::comm::Axis::Devices } else { crate::comm::Axis::Processes };
            let timeout = trainer.options.resolved_collective_timeout();
            let peers = crate::Peers::new(&mesh, trainer.seats(mesh.place), timeout);
            let devices = lanes.iter().map(|lane| lane.device.clone()).collect();
            let group =
                crate::comm::Group::along(axis, &mesh, devices, || trainer.accelerator.interconnect(peers))?;
            let ctx = Context {
                options: trainer.options.clone(),
                stage,
                plan,
                run_dir,
                mesh: mesh.clone(),
                lanes,
                group,
                strategy: trainer.strategy.clone(),
                model,
                chain,
                placement,
                stage_times: None,
                evaluation_weights: None,
                phases: Vec::new(),
                phase: 0,
                progress: checkpoint
                    .as_ref()
                    .map(|checkpoint| checkpoint.progress().clone())
                    .unwrap_or_default(),
                stopped: None,
                metrics: Default::default(),
                is_log_step: false,
                media: Vec::new(),
                current_hook,
                requests: Default::default(),
                overrides: Default::default(),
                claims: BTreeMap::new(),
                timeline: Default::default(),
            };
            Ok((ctx, folder, checkpoint, constants))
        });
        let (ctx, folder, checkpoint, constants) = started.inspect_err(|error| {
            mesh.abort(error);
            let _ = mesh.disconnect();
        })?;
        Ok((
            Self {
                trainer,
                task,
                ctx,
                folder,
                constants,
                is_recording: false,
                earlier_summary: None,
                has_ended: false,
                draws: Default::default(),
            },
            checkpoint,
        ))
    }
}

fn shared_options(trainer: &Trainer, stage: Stage) -> BTreeMap<String, String> {
    const MAY_DIFFER: [&str; 4] =
        ["default_root_dir", "devices", "enable_progress_bar", "enable_model_summary"];
    let options = trainer
        .option_table
        .iter()
        .chain(&trainer.task_table)
        .filter(|(name, _)| !MAY_DIFFER.contains(&name.as_str()));
    let facts = options.map(|(name, value)| (format!("the option `{name}`"), value.to_string()));
    facts.chain([("the stage".to_owned(), stage.to_string())]).collect()
}

fn open_lanes(trainer: &Trainer, task: &dyn AnyTask, mesh: &Mesh) -> Result<Vec<Lane>> {
    let count = trainer.topology.devices_per_process;
    let among = mesh.place.processes_on_host * count;
    if let Inventory::Cores(cores) = trainer.accelerator.inventory()
        && among > cores
        && mesh.is_first()
    {
        tracing::warn!("{among} devices share {cores} cores, which works but is slower than {cores} devices");
    }
    let mut lanes = Vec::new();
    for seat in trainer.seats(mesh.place) {
        let processor = guard(|| trainer.accelerator.open(seat))
            .map_err(|cause| Error::unwrap_or(cause, Error::Device))?;
        lanes.push(Lane::new(processor, &trainer.options, &lanes)?);
    }
    // Only a pipeline's last device runs steps.
    let first_with_steps = if trainer.topology.division == Division::Stages { count - 1 } else { 0 };
    let seed = seed::derive(trainer.options.seed, Purpose::Companions, &[]);
    for lane in &mut lanes[first_with_steps..] {
        let mut companions = Companions::new(trainer.options.precision.compute_dtype());
        let configure = || lane.seeded(seed, || task.companions(&lane.device, &mut companions));
        guard_hook(|| "configure_companions".to_owned(), configure)?;
        lane.companions = companions;
    }
    Ok(lanes)
}
