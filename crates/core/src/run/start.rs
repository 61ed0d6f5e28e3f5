//! From a trainer to a run: ranks, data, the folder, a checkpoint, devices and the model, in that order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::building::{Built, agree_on_weights, build_model};
use super::folder::RunFolder;
use super::{Lane, Ranks, Run};
use crate::checkpoint::{BEST, Checkpoint, LAST, Store};
use crate::context::Context;
use crate::data::AnyData;
use crate::error::{Error, Result, guard, guard_hook, guard_own, refuse};
use crate::model::AnyModule;
use crate::options::Resume;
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
        task: Box<dyn AnyTask>,
        stage: Stage,
        data: &dyn AnyData,
        origin: Origin,
        plan: impl FnOnce(&Trainer) -> Result<Option<Plan>>,
    ) -> Result<(Self, Option<Checkpoint>)> {
        let ranks = Ranks::connect(trainer)?;
        let started = guard_own(|| {
            ranks.require_agreement(|| shared_options(trainer, stage))?;
            if ranks.place.local_rank == 0 {
                data.prepare()?;
            }
            ranks.barrier()?;
            let plan = plan(trainer)?;

            let (folder, checkpoint) =
                if ranks.is_first() { locate(trainer, &origin)? } else { (None, None) };
            let run_dir = ranks.broadcast(folder.as_ref().map(|folder| folder.dir.clone()))?;
            let mut checkpoint = Checkpoint::share(checkpoint, &ranks)?;

            let lanes = open_lanes(trainer, task.as_ref(), &ranks)?;
            let Built { model, chain, placement } =
                build_model(trainer, task.as_ref(), origin, checkpoint.as_mut(), &lanes)?;
            let model = agree_on_weights(model, checkpoint.is_some(), &ranks, &trainer.options)?;
            let ctx = Context {
                options: trainer.options.clone(),
                stage,
                plan,
                run_dir,
                ranks: ranks.clone(),
                lanes,
                interconnect: crate::interconnect::connect(trainer, &ranks, stage)?,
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
                requests: Default::default(),
                claims: BTreeMap::new(),
                timeline: Default::default(),
            };
            Ok((ctx, folder, checkpoint))
        });
        let (ctx, folder, checkpoint) = started.inspect_err(|error| {
            ranks.abort(error);
            let _ = ranks.disconnect();
        })?;
        Ok((
            Self {
                trainer,
                task,
                ctx,
                folder,
                is_recording: false,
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

/// Claims the run folder and opens the checkpoint, changing nothing that an earlier run left.
fn locate(trainer: &Trainer, origin: &Origin) -> Result<(Option<RunFolder>, Option<Checkpoint>)> {
    let options = &trainer.options;
    let is_fit = matches!(origin, Origin::Training);
    let wanted = match (origin, &options.resume) {
        (Origin::Training, Some(Resume::From(path))) | (Origin::Checkpoint(path), _) => Some(path.as_path()),
        _ => None,
    };
    let is_auto = is_fit && options.resume == Some(Resume::Auto);
    let by_name = wanted.and_then(Path::to_str).filter(|name| [BEST, LAST].contains(name));

    let dir = options.run_dir.clone().or_else(|| match &trainer.latest_fit {
        Some(own) if !is_fit => own.clone(),
        _ => options.existing_run_dir().filter(|_| is_auto || by_name.is_some()),
    });
    let mut checkpoint = match (by_name, &dir) {
        (Some(name), Some(dir)) => Some(Checkpoint::open(Store::of_run(dir).path(name))?),
        (Some(name), None) if trainer.latest_fit.is_some() && !is_fit => {
            refuse!(
                "this trainer's last fit had no run folder to take `{name}` from; pass the model, or a checkpoint's path"
            )
        }
        (Some(name), None) => {
            refuse!(
                "no run under {} has a `{name}` checkpoint; set run_dir, or give a path",
                options.default_root_dir.display()
            )
        }
        (None, _) => wanted.map(Checkpoint::open).transpose()?,
    };

    let writes = !trainer.loggers.is_empty() || (is_fit && options.enable_checkpointing);
    let folder = match dir {
        _ if options.fast_dev_run > 0 => return Ok((None, checkpoint)),
        Some(dir) => RunFolder::claim(&dir)?,
        None if writes => RunFolder::claim_next(&options.default_root_dir)?,
        None => return Ok((None, checkpoint)),
    };
    let resumes_own_fit = (is_auto || (is_fit && by_name == Some(LAST)))
        && trainer.latest_fit.as_ref().and_then(Option::as_ref) == Some(&folder.dir);
    if resumes_own_fit && folder.holds_a_finished_run() && !folder.was_finished_by_the_caller() {
        refuse!(
            "this trainer has finished its fit in {}, and resuming would only return that again; \
             give each fit a trainer with a run_dir of its own",
            folder.dir.display()
        );
    }
    if is_auto {
        checkpoint = folder.store().newest()?;
        if checkpoint.is_none() && folder.holds_a_finished_run() {
            refuse!(
                "{} holds a run that finished with no checkpoint to resume; choose another run_dir",
                folder.dir.display()
            );
        }
    } else if is_fit
        && folder.holds_a_run()
        && !checkpoint.as_ref().is_some_and(|own| folder.contains(&own.path))
    {
        refuse!(
            "{} holds an earlier run; continue it with resume = auto, or choose another run_dir",
            folder.dir.display()
        );
    }
    Ok((Some(folder), checkpoint))
}

fn open_lanes(trainer: &Trainer, task: &dyn AnyTask, ranks: &Ranks) -> Result<Vec<Lane>> {
    let count = trainer.topology.devices_per_process;
    let among = ranks.place.processes_on_host * count;
    if let Inventory::Cores(cores) = trainer.accelerator.inventory()
        && among > cores
        && ranks.is_first()
    {
        tracing::warn!("{among} devices share {cores} cores, which works but is slower than {cores} devices");
    }
    let mut lanes = Vec::new();
    for seat in trainer.seats(ranks.place) {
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
