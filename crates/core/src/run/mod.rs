//! One call of `fit`, `validate`, `test` or `predict`: the loop, its hooks and its records. The loop itself is
//! `Training::step`, in `training/mod.rs`. Whatever depends on the devices or the strategy is the engine's.

mod components;
mod evaluation;
mod fit;
mod folder;
mod hooks;
mod locate;
mod memory;
mod recorder;
mod signals;
mod start;
mod training;

use components::LatestFit;
pub(crate) use components::{Clock, Components, Config};
pub(crate) use evaluation::evaluate_alone;
pub use fit::{Fit, Fitted};
pub(crate) use folder::RunFolder;
use hooks::Hooks;
pub(crate) use hooks::plan_accumulation;
pub(crate) use locate::resume_header;
use recorder::Recorder;
use start::Start;

use crate::checkpoint::{Checkpoint, Record};
use crate::comm::Mesh;
use crate::current_hook::CurrentHook;
use crate::data::{AnyData, Feed, Loader};
use crate::engine::{EngineBuilder, Origin};
use crate::error::{Error, Result, guard_own};
use crate::logger::Status;
use crate::task::TaskWithHooks;
use crate::weights::Fingerprints;
use crate::{Context, Plan, Stage, strategy};

/// What training and evaluation both have.
struct Run<'t> {
    config: &'t Config,
    latest_fit: &'t mut LatestFit,
    hooks: Hooks<'t>,
    ctx: Context,
    recorder: Recorder<'t>,
    /// The model's constant tensors, as the run's first attempt built them.
    constants: Fingerprints,
    has_ended: bool,
}

impl<'t> Run<'t> {
    /// Prepares the data, makes the `plan`, claims the folder, reads any checkpoint and starts the engine.
    fn start(
        components: &'t mut Components,
        mesh: &Mesh,
        task: Box<dyn TaskWithHooks>,
        stage: Stage,
        data: &dyn AnyData,
        origin: Origin,
        plan: impl FnOnce(&Config) -> Result<Option<Plan>>,
    ) -> Result<(Self, Option<Checkpoint>)> {
        components.rank = Some(mesh.rank());
        abort_on_error(mesh, move || {
            let mut mesh = mesh.clone();
            let Start { plan, folder, paths, checkpoint } = if mesh.is_joining() {
                Start::joining(components, &mut mesh, stage, data, plan)
            } else {
                Start::together(components, &mesh, stage, data, &origin, plan)
            }?;
            let Components { config, callbacks, loggers, latest_fit, .. } = components;
            let parallelism = strategy::parallelism(&config.strategy, &mesh.topology, &config.options);
            let mut checkpoint = Checkpoint::share(checkpoint, &mesh, parallelism.shards_weights())?;

            let builder = EngineBuilder {
                options: config.options.clone(),
                accelerator: config.accelerator.as_ref(),
                seats: config.seats(mesh.place),
                mesh,
                parallelism,
                task: task.as_ref(),
            };
            let (engine, constants) = builder.build(origin, checkpoint.as_mut())?;

            let mut hooks = Hooks { task, callbacks };
            let mut ctx = Context::new(config.options.clone(), stage, engine, CurrentHook::new(hooks.keys()));
            (ctx.plan, ctx.folder) = (plan, paths);
            if let Some(Checkpoint { record: Record { progress, run, .. }, .. }) = &checkpoint {
                ctx.progress = progress.clone();
                if let Some(run) = run {
                    ctx.plan = ctx.plan.take().map(|plan| plan.resumed(progress, run.planned_steps));
                }
            }
            let recorder = Recorder::new(loggers, folder);
            Ok((Self { config, latest_fit, hooks, ctx, recorder, constants, has_ended: false }, checkpoint))
        })
    }

    fn mesh(&self) -> &Mesh {
        &self.ctx.engine.mesh
    }

    fn training_feed(&self, data: &dyn AnyData) -> Result<Feed> {
        let feed = self.feed(data.loaders(Stage::Fit)?.remove(0), Stage::Fit)?;
        self.mesh().require_agreement(|| {
            let plan = self.ctx.plan.as_ref().map(Plan::fingerprint).unwrap_or_default();
            [("the training data".to_owned(), format!("{} ({plan})", feed.loader.describe()))].into()
        })?;
        Ok(feed)
    }

    /// The stage's feeds, without any that a limit of 0 turns off.
    fn evaluation_feeds(&self, data: &dyn AnyData, stage: Stage) -> Result<Vec<Feed>> {
        let feeds = data.loaders(stage)?.into_iter().map(|loader| self.feed(loader, stage));
        let mut feeds = feeds.collect::<Result<Vec<_>>>()?;
        feeds.retain(|feed| feed.batching().end != Some(0));
        let sizes: Vec<_> =
            feeds.iter().map(|feed| (feed.loader.describe(), feed.batching().batch)).collect();
        self.mesh().require_agreement(|| {
            [(format!("the {stage} data and its batch size"), format!("{sizes:?}"))].into()
        })?;
        Ok(feeds)
    }

    fn feed(&self, loader: Loader, stage: Stage) -> Result<Feed> {
        let (engine, topology) = (&self.ctx.engine, self.mesh().topology);
        Feed::new(loader, &self.ctx.options, stage, (engine.share(), topology), engine.batch_devices(stage))
    }

    /// Ends a run whose files are complete. The barrier lets any rank read them straight away.
    fn succeed(&mut self) -> Result<()> {
        self.recorder.is_open = false;
        self.recorder.release_folder()?;
        self.mesh().barrier()?;
        self.has_ended = true;
        self.mesh().disconnect()
    }

    /// The first half of a failure. The other ranks are told before any hook can delay that.
    fn announce_failure(&mut self, error: &Error) {
        self.mesh().abort(error);
        self.ctx.requests = Default::default();
        if self.recorder.require_folder().is_err() {
            (self.recorder.is_open, self.ctx.folder) = (false, None);
        }
        self.hooks.call_despite_errors(&mut self.ctx, "on_exception", |it, ctx| it.on_exception(ctx, error));
    }

    fn end_in_failure(&mut self) {
        self.hooks.call_despite_errors(&mut self.ctx, "teardown", |it, ctx| it.teardown(ctx));
        warn_on(self.recorder.close(Status::Failed));
        warn_on(self.recorder.release_folder());
        self.has_ended = true;
        warn_on(self.mesh().disconnect());
    }
}

/// Runs a part of the start of a run, before any hook has been called. If it fails, the other ranks are told.
fn abort_on_error<T>(mesh: &Mesh, part: impl FnOnce() -> Result<T>) -> Result<T> {
    guard_own(part).inspect_err(|error| {
        mesh.abort(error);
        warn_on(mesh.disconnect());
    })
}

/// Reports an error that came after the one that is ending the run.
fn warn_on(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("while ending a failed run: {error}");
    }
}
