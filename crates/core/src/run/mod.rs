//! One call of `fit`, `validate`, `test` or `predict`. The loop itself is in `training.rs`.

mod buffers;
mod building;
mod divergence;
mod evaluation;
mod fit;
mod flow;
mod folder;
mod gradients;
mod idle_options;
mod lanes;
mod locating;
mod memory;
mod overflow;
mod placing;
mod recording;
mod replicas;
mod restoring;
mod round;
mod saving;
mod settings;
mod sharding;
mod signals;
mod start;
mod stopping;
mod training;
mod validation;

use crate::comm::Mesh;
use crate::rng::RngUse;
use burn::tensor::Device;
pub(crate) use evaluation::evaluate_alone;
pub use fit::{Fit, Fitted};
pub(crate) use folder::RunFolder;
use folder::Summary;
pub(crate) use lanes::Lane;
pub(crate) use locating::resume_header;
pub(crate) use placing::spread;
pub(crate) use recording::Media;
pub(crate) use settings::Settings;
pub(crate) use start::Origin;
pub(crate) use validation::UnfinishedStep;

use crate::checkpoint::Fingerprints;
use crate::error::{Error, Result, guard};
use crate::logger::Status;
use crate::task::AnyTask;
use crate::{Activity, Callback, Context, Division, Stage, Trainer};

/// What every stage has: the task, the hooks, their context and the folder.
pub(crate) struct Run<'t> {
    trainer: &'t mut Trainer,
    task: Box<dyn AnyTask>,
    ctx: Context,
    /// Only rank 0 has it.
    folder: Option<RunFolder>,
    /// The model's, as the run's first attempt built them.
    constants: Fingerprints,
    /// The loggers are open and the folder's files are this run's to write.
    is_recording: bool,
    /// The summary from before this `fit`, whose test scores hold until it takes a step.
    earlier_summary: Option<Summary>,
    has_ended: bool,
    /// Whether steps draw random numbers: in training, and in evaluation.
    draws: [RngUse; 2],
}

/// The task's hooks, then the callbacks.
pub(crate) fn listeners<'a>(
    task: Option<&'a mut dyn Callback>,
    callbacks: &'a mut [Box<dyn Callback>],
) -> impl Iterator<Item = &'a mut dyn Callback> {
    task.into_iter().chain(callbacks.iter_mut().map(|callback| callback.as_mut()))
}

pub(crate) fn call_hook<T>(
    callback: &mut dyn Callback,
    hook: &str,
    call: impl FnOnce(&mut dyn Callback) -> anyhow::Result<T>,
) -> Result<T> {
    guard(|| call(&mut *callback)).map_err(|cause| {
        Error::unwrap_or(cause, |cause| Error::Hook { hook: format!("{}::{hook}", callback.name()), cause })
    })
}

/// Calls a hook on every listener of a [`Run`]: `hook!(run, on_step_end, &report)`.
macro_rules! hook {
    ($run:expr, $hook:ident $(, $argument:expr)*) => {
        $run.each_listener(stringify!($hook), |callback, ctx| callback.$hook(ctx $(, $argument)*))
    };
}
use hook;

impl Run<'_> {
    /// The device that each slice of a round is collated on. In a pipeline that is where the loss is.
    fn slice_devices(&self, stage: Stage) -> Vec<Device> {
        let (lanes, is_pipeline) = (&self.ctx.lanes, self.ctx.placement.is_some());
        let slices = 0..self.ctx.options.slices_per_batch(&self.trainer.topology);
        let lane = |slice| &lanes[if is_pipeline { lanes.len() - 1 } else { slice }];
        slices.map(|slice| lane(slice).device_for(stage).clone()).collect()
    }

    fn is_sharded(&self) -> bool {
        self.trainer.topology.division == Division::Shards && self.ctx.mesh.size() > 1
    }

    fn each_listener(
        &mut self,
        hook: &str,
        mut call: impl FnMut(&mut dyn Callback, &mut Context) -> anyhow::Result<()>,
    ) -> Result<()> {
        for (index, callback) in listeners(self.task.hooks(), &mut self.trainer.callbacks).enumerate() {
            self.ctx.current_hook.enter(index, hook);
            call_hook(callback, hook, |callback| call(callback, &mut self.ctx))?;
        }
        self.ctx.current_hook.leave();
        self.ctx.timeline.lap(Activity::Hooks);
        Ok(())
    }

    /// The same on the way out of a failed run, where one error must not silence the other listeners.
    fn each_listener_regardless(
        &mut self,
        hook: &str,
        mut call: impl FnMut(&mut dyn Callback, &mut Context) -> anyhow::Result<()>,
    ) {
        for (index, callback) in listeners(self.task.hooks(), &mut self.trainer.callbacks).enumerate() {
            self.ctx.current_hook.enter(index, hook);
            warn_on(call_hook(callback, hook, |callback| call(callback, &mut self.ctx)));
        }
    }

    fn require_folder(&self) -> Result<()> {
        self.folder.iter().try_for_each(|folder| folder.lock.require_held())
    }

    /// Warns once for the whole job.
    fn warn(&self, message: std::fmt::Arguments) {
        if self.ctx.mesh.is_first() {
            tracing::warn!("{message}");
        }
    }

    /// Ends a run whose files are complete. The barrier lets any rank read them straight away.
    fn succeed(&mut self) -> Result<()> {
        self.folder = None;
        self.is_recording = false;
        self.ctx.mesh.barrier()?;
        self.has_ended = true;
        self.ctx.mesh.disconnect()
    }

    /// The first half of a failure: the other ranks hear of it before any hook can delay them.
    fn announce_failure(&mut self, error: &Error) {
        self.ctx.mesh.abort(error);
        self.ctx.requests = Default::default();
        if self.require_folder().is_err() {
            (self.is_recording, self.ctx.run_dir) = (false, None);
        }
        self.each_listener_regardless("on_exception", |callback, ctx| callback.on_exception(ctx, error));
    }

    fn end_in_failure(&mut self) {
        self.each_listener_regardless("teardown", |callback, ctx| callback.teardown(ctx));
        warn_on(self.close_loggers(Status::Failed));
        self.folder = None;
        self.has_ended = true;
        warn_on(self.ctx.mesh.disconnect());
    }
}

/// Reports an error that came after the one that is ending the run.
fn warn_on(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("while ending a failed run: {error}");
    }
}
