//! What a hook may see and ask for.

mod model;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::Device;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{check_name, check_weights_name, path_in_run};
use crate::current_hook::CurrentHook;
use crate::engine::Engine;
use crate::error::{Result, refuse};
use crate::logger::Image;
use crate::media::Media;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::overrides::Overrides;
use crate::precision::LossScale;
use crate::requests::Requests;
use crate::seed::{self, Purpose};
use crate::{Activity, Parameter, Plan, Progress, Stage, StopReason, Tensors, Timing};

/// A hook's view of the run. Requests to stop or save take effect at the end of the step, on all
/// ranks, whichever rank made them. Changes to the model or the learning rate must be made on all.
pub struct Context {
    pub(crate) options: Arc<Options>,
    pub(crate) stage: Stage,
    pub(crate) plan: Option<Plan>,
    pub(crate) folder: Option<FolderPaths>,
    pub(crate) engine: Engine,
    pub(crate) evaluation_weights: Option<Tensors>,
    pub(crate) progress: Progress,
    pub(crate) stopped: Option<StopReason>,
    pub(crate) metrics: Metrics,
    pub(crate) is_log_step: bool,
    pub(crate) media: Vec<(String, Media)>,
    pub(crate) current_hook: CurrentHook,
    pub(crate) requests: Requests,
    pub(crate) overrides: Overrides,
    pub(crate) claims: BTreeMap<String, usize>,
    pub(crate) is_admitting: bool,
    /// While an update's gradients are computed, whether a hook has asked to skip it.
    pub(crate) skips_update: Option<bool>,
}

/// Where a run's folder is. The two differ for one in a bucket.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FolderPaths {
    pub(crate) address: PathBuf,
    /// What loggers and hooks write to.
    pub(crate) local: PathBuf,
}

/// The run.
impl Context {
    pub(crate) fn new(
        options: Arc<Options>,
        stage: Stage,
        engine: Engine,
        current_hook: CurrentHook,
    ) -> Self {
        Self {
            options,
            stage,
            plan: None,
            folder: None,
            engine,
            evaluation_weights: None,
            progress: Progress::default(),
            stopped: None,
            metrics: Metrics::default(),
            is_log_step: false,
            media: Vec::new(),
            current_hook,
            requests: Requests::default(),
            overrides: Overrides::default(),
            claims: BTreeMap::new(),
            is_admitting: false,
            skips_update: None,
        }
    }

    /// The trainer's options, with `fast_dev_run` and `overfit_batches` spelt out.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// What the trainer is doing now.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// The plan, inside `fit`.
    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    /// Where training stands.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The run folder, unless the run writes nothing. Only rank 0 should write there.
    ///
    /// For a run in a bucket it is a local copy on rank 0's host, whose changes are uploaded.
    pub fn run_dir(&self) -> Option<&Path> {
        self.folder.as_ref().map(|folder| folder.local.as_path())
    }

    pub(crate) fn run_address(&self) -> Option<&Path> {
        self.folder.as_ref().map(|folder| folder.address.as_path())
    }

    /// Stops `fit` at the end of this step, or once `min_epochs` and `min_steps` are reached.
    ///
    /// The request is this callback's. It is saved, and a resumed run heeds it for as long as it has the callback.
    pub fn request_stop(&mut self, reason: impl Into<String>) {
        self.requests.stops.push((self.current_hook.key().to_owned(), Some(reason.into())));
    }

    /// Takes back this callback's request to stop. Call it when the reason no longer holds, as in
    /// `on_load_checkpoint` if the callback's settings have changed.
    pub fn withdraw_stop(&mut self) {
        self.requests.stops.push((self.current_hook.key().to_owned(), None));
    }

    /// Why `fit` has stopped, from its last `on_save_checkpoint` on.
    pub fn stop_reason(&self) -> Option<&StopReason> {
        self.stopped.as_ref()
    }

    /// How many times `name` has been claimed before in this run. Callbacks of one kind use it in
    /// `setup` to share out names, such as `best`.
    pub fn claim(&mut self, name: &str) -> usize {
        *self.claims.entry(name.to_owned()).and_modify(|claims| *claims += 1).or_default()
    }

    /// Where the time has gone since the previous call. The first call starts the recording.
    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.engine.timeline.take()
    }

    /// Attributes the time since the previous lap to `activity`.
    pub(crate) fn lap(&mut self, activity: Activity) {
        self.engine.timeline.lap(activity);
    }
}

/// Logging.
impl Context {
    /// The latest value of everything logged.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Whether this step's logged values are read. From `on_train_batch_end` on, that includes a step
    /// that validates, ends an epoch or reaches a limit.
    pub fn is_log_step(&self) -> bool {
        self.is_log_step
    }

    /// Makes this step a log step. Call it in `on_train_batch_start`.
    pub fn request_log_step(&mut self) {
        self.is_log_step = true;
    }

    /// Logs a value at this step, log step or not. It stays on this rank, and rank 0's is recorded.
    pub fn log(&mut self, name: &str, value: f64) {
        self.metrics.set(name, value);
    }

    /// Logs a text at this step.
    pub fn log_text(&mut self, name: &str, text: impl Into<String>) {
        self.media.push((name.to_owned(), Media::Text(text.into())));
    }

    /// Logs a picture at this step.
    pub fn log_image(&mut self, name: &str, image: Image) {
        self.media.push((name.to_owned(), Media::Image(image)));
    }

    /// Logs the distribution of some values at this step.
    pub fn log_histogram(&mut self, name: &str, values: Vec<f32>) {
        self.media.push((name.to_owned(), Media::Histogram(values)));
    }
}

/// Optimization.
impl Context {
    /// The running [phase](crate::Optimization::phases). It is empty with one optimizer.
    pub fn phase(&self) -> &str {
        self.engine.phases.get(self.engine.phase).map_or("", |phase| &phase.name)
    }

    /// The rates of the coming updates, named `lr`, then `/phase` and `/group` where there are some.
    pub fn learning_rates(&mut self) -> Vec<(String, f64)> {
        self.engine.phases.iter_mut().flat_map(|phase| phase.learning_rates(&self.progress)).collect()
    }

    /// The running phase's loss scale, when the model computes in f16.
    pub fn loss_scale(&self) -> Option<f64> {
        self.engine.phases.get(self.engine.phase)?.loss_scale.map(LossScale::factor)
    }

    /// Drops the update that is under way, as for a spike or a gradient that is not finite. The weights, the
    /// buffers, the optimizer's state and the schedules stay as they were, on all ranks, whichever rank asked.
    /// The counter `skipped_updates` counts it.
    ///
    /// Call it in `on_before_backward`, `on_after_backward` or `on_before_optimizer_step`.
    #[doc(alias = "drop_update")]
    pub fn skip_update(&mut self) -> Result<()> {
        let Some(skips_update) = &mut self.skips_update else {
            refuse!(
                "`skip_update` was called with no update under way; call it in `on_before_optimizer_step`"
            );
        };
        *skips_update = true;
        Ok(())
    }

    /// Fixes every optimizer's main rate, in place of warm-up and schedules; groups keep their ratio
    /// to it. `None` goes back to the schedules. This is saved, and holds for as long as the run has
    /// this callback.
    pub fn set_learning_rate(&mut self, rate: Option<f64>) -> Result<()> {
        self.overrides.change_rate(&mut self.engine.phases, &self.current_hook, rate)
    }
}

/// Checkpoints. With `enable_checkpointing = false`, requests are dropped.
impl Context {
    /// Saves the whole run as `checkpoints/name` at the end of this step, replacing any of that name. Whoever
    /// reads `best` gets the weights that this step validated, while a resume goes on with training's own.
    ///
    /// From `on_exception` it saves at once, and only the weights if the step had begun to update
    /// them. Such a checkpoint is never chosen by `resume = "auto"`. Under `fsdp` one rank cannot save.
    pub fn save_checkpoint(&mut self, name: &str) -> Result<()> {
        self.check_request(name)?;
        self.requests.checkpoints.insert(name.to_owned());
        Ok(())
    }

    /// The same with only the weights, as evaluation sees them. It cannot be resumed.
    pub fn save_weights(&mut self, name: &str) -> Result<()> {
        self.check_request(name)?;
        check_weights_name(name)?;
        self.requests.weights.insert(name.to_owned());
        Ok(())
    }

    /// Removes `checkpoints/name`, once this step's saves are on disk.
    pub fn remove_checkpoint(&mut self, name: &str) -> Result<()> {
        self.check_request(name)?;
        self.requests.removals.insert(name.to_owned());
        Ok(())
    }

    fn check_request(&self, name: &str) -> Result<()> {
        if self.plan.is_none() {
            refuse!(
                "a hook asked to change the checkpoint `{name}` during a {}; only `fit` keeps checkpoints",
                self.stage
            );
        }
        check_name(name)
    }

    /// Whether a checkpoint would now leave out `parameter`, under `checkpoint_frozen_weights = false`.
    #[doc(hidden)]
    pub fn checkpoint_omits(&self, parameter: &Parameter) -> bool {
        self.engine.model.omits(parameter.path())
    }

    /// Where the checkpoint called `name` is or would be. For a run in a bucket that is an address.
    pub fn checkpoint_path(&self, name: &str) -> Option<PathBuf> {
        self.run_address().map(|run| path_in_run(run, name))
    }
}

/// Devices and ranks. Every rank must make the same collective calls, in the same order.
impl Context {
    /// This process's first device, without autodiff. The model lives there, or in a pipeline its
    /// first stage.
    pub fn device(&self) -> &Device {
        self.engine.device()
    }

    /// The accelerator's figures for each of this process's devices.
    pub fn device_stats(&self) -> Vec<Vec<(String, f64)>> {
        self.engine.devices.iter().map(|device| device.processor.stats()).collect()
    }

    /// Runs `draw` with the device's generator seeded from the seed and the step, so that a hook
    /// that samples is as repeatable as training. Calls must not nest.
    pub fn seeded<T>(&self, draw: impl FnOnce() -> T) -> T {
        let _lock = seed::lock_generator(self.device());
        self.device().seed(seed::derive(self.options.seed, Purpose::Hook, &[self.progress.global_step]));
        draw()
    }

    /// This process's rank. Under `min_ranks` it may change, unless it is 0.
    pub fn rank(&self) -> usize {
        self.engine.mesh.rank()
    }

    /// Its rank on its node.
    pub fn local_rank(&self) -> usize {
        self.engine.mesh.place.local_rank
    }

    /// Processes in the job.
    pub fn world_size(&self) -> usize {
        self.engine.mesh.size()
    }

    /// Whether this is rank 0, which alone should print and write.
    pub fn is_global_zero(&self) -> bool {
        self.engine.mesh.is_first()
    }

    /// Whether this process is joining a job that is under way, until its first step. The others are past
    /// those hooks, so it cannot exchange values with them there. It gets rank 0's state in `on_load_checkpoint`.
    pub fn is_joining(&self) -> bool {
        self.engine.mesh.is_joining()
    }

    fn require_others(&self, collective: &str) -> Result<()> {
        if self.is_joining() {
            refuse!(
                "`{}` calls `{collective}` at the start, which a joining process cannot; skip that if \
                 `ctx.is_joining()`, and pass the value in `on_save_checkpoint`",
                self.current_hook.key()
            );
        }
        Ok(())
    }

    /// Waits for every rank.
    pub fn barrier(&self) -> Result<()> {
        self.engine.mesh.barrier()
    }

    /// Rank 0's `value`.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        self.require_others("broadcast")?;
        self.engine.mesh.broadcast(value)
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.require_others("all_gather")?;
        self.engine.mesh.gather(value)
    }
}
