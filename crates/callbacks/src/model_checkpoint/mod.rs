//! Decides which checkpoints to save and to remove. The trainer writes them.

mod on_disk;
mod template;
mod top_k;

use std::collections::BTreeSet;

use anyhow::Result;
use fulmen_core::checkpoint::{BEST, LAST};
use fulmen_core::internal::{Label, callback_key, is_admitting, label_checkpoint};
use fulmen_core::metrics::Monitor;
use fulmen_core::{Bound, Callback, Context, Error, Planner, Span, Stage, State, StepReport};
use template::{Template, label};
pub use top_k::KeptCheckpoint;
use top_k::TopK;

use crate::monitoring::{broadcast_score, check_interval, validates_or_ends_epoch};

const AFTER_ERROR: &str = "error";
const DEFAULT_METRIC: &str = "val_loss";
const DEFAULT_FILENAME: &str = "{epoch}-{step}";

/// Saves `last`, `best` and the top k checkpoints in the run folder's `checkpoints`.
///
/// It saves after each step that validates or ends an epoch, unless [`every`](Self::every) says
/// otherwise. With `enable_checkpointing = false` it does nothing.
///
/// A checkpoint that is kept for its score gives any reader the weights that earned it, such as an average.
///
/// A trainer may have several. `best` goes to the first with a monitor, and a later one saves
/// `best-METRIC`. Where filenames would clash, the second one's end in `-2`, and so on.
///
/// ```
/// # use std::time::Duration;
/// # use fulmen_callbacks::ModelCheckpoint;
/// let top_three = ModelCheckpoint::max("val_acc").save_top_k(3).filename("{epoch}-{val_acc:.3}");
/// let hourly = ModelCheckpoint::new().every(Duration::from_secs(3600)).save_top_k(2);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelCheckpoint {
    monitor: Option<Monitor>,
    save_top_k: Option<Bound>,
    save_last: bool,
    every: Option<Span>,
    filename: Option<String>,
    weights_only: bool,
    on_error: bool,
    names: Names,
    top_k: TopK,
    /// The first release's top-k checkpoints have no label on disk, so the saved state must list them.
    unlabelled: BTreeSet<String>,
    /// The step at which a save fell due, while that save waits for a score.
    due_since: Option<u64>,
}

/// The checkpoint names that this callback has claimed in the running `fit`.
#[derive(Clone, Debug, Default)]
struct Names {
    best: Option<String>,
    template: Template,
    suffix: String,
    /// The names of checkpoints that other callbacks saved, or that this one saved under another monitor.
    taken: BTreeSet<String>,
}

impl Default for ModelCheckpoint {
    fn default() -> Self {
        Self::new()
    }
}

impl ModelCheckpoint {
    /// Saves `last`, and `best` for the lowest `val_loss` if the task logs one. It has no monitor, so
    /// [`save_top_k`](Self::save_top_k) keeps the newest.
    pub fn new() -> Self {
        Self {
            monitor: None,
            save_top_k: None,
            save_last: true,
            every: None,
            filename: None,
            weights_only: false,
            on_error: false,
            names: Names::default(),
            top_k: TopK::default(),
            unlabelled: BTreeSet::new(),
            due_since: None,
        }
    }

    /// Ranks checkpoints by a metric that should fall. It is an error if nothing logs it.
    pub fn min(name: &str) -> Self {
        Self { monitor: Some(Monitor::min(name)), ..Self::new() }
    }

    /// Ranks checkpoints by a metric that should rise. It is an error if nothing logs it.
    pub fn max(name: &str) -> Self {
        Self { monitor: Some(Monitor::max(name)), ..Self::new() }
    }

    /// Keeps this many checkpoints under names of their own: the best, or with no monitor the newest.
    /// The default is 1 with a monitor or a filename, and otherwise 0.
    pub fn save_top_k(self, count: impl Into<Bound>) -> Self {
        Self { save_top_k: Some(count.into()), ..self }
    }

    /// Whether it also saves `last`, which is the default. A run that stops leaves `last` regardless.
    pub fn save_last(self, save_last: bool) -> Self {
        Self { save_last, ..self }
    }

    /// Saves after each such interval instead. A checkpoint is only ever ranked by its own step's
    /// score, so with a monitor the ranked one waits for the next step that reports it.
    #[doc(alias("every_n_epochs", "every_n_train_steps", "train_time_interval"))]
    pub fn every(self, interval: impl Into<Span>) -> Self {
        Self { every: Some(interval.into()), ..self }
    }

    /// Names the top k. The default, `{epoch}-{step}`, gives `epoch=3-step=40`.
    ///
    /// A field is `epoch` (from 0), `step` or a metric, and is written after its name unless it follows
    /// a `=`. `{step:06}` pads with zeros, and `{val_loss:.3}` sets the decimals.
    pub fn filename(self, template: &str) -> Self {
        Self { filename: Some(template.to_owned()), ..self }
    }

    /// Whether `best` and the top k hold only the weights, which cannot be resumed. `last` stays whole.
    pub fn save_weights_only(self, weights_only: bool) -> Self {
        Self { weights_only, ..self }
    }

    /// Whether a `fit` that fails saves the checkpoint `error`.
    #[doc(alias = "save_on_exception")]
    pub fn save_on_error(self, on_error: bool) -> Self {
        Self { on_error, ..self }
    }

    /// The top k of the latest `fit`, oldest first.
    #[doc(alias = "best_k_models")]
    pub fn kept(&self) -> &[KeptCheckpoint] {
        &self.top_k.kept
    }

    /// Its checkpoint with the best score.
    #[doc(alias("best_model_path", "best_model_score"))]
    pub fn best(&self) -> Option<&KeptCheckpoint> {
        self.top_k.best.as_ref()
    }

    fn capacity(&self) -> Bound {
        self.save_top_k.unwrap_or(u64::from(self.monitor.is_some() || self.filename.is_some()).into())
    }

    fn template(&self) -> Result<Template> {
        Template::parse(self.filename.as_deref().unwrap_or(DEFAULT_FILENAME))
    }

    /// Whether the step after `steps_done` must read its training metrics for this callback. The end of an
    /// interval in steps is known in advance; that of a counter or a time is noticed one step late.
    fn wants_score(&self, steps_done: u64) -> bool {
        match self.every {
            Some(Span::Steps(steps)) => (steps_done + 1).is_multiple_of(steps),
            Some(Span::Epochs(_)) | None => false,
            Some(_) => self.due_since == Some(steps_done),
        }
    }

    fn save(&self, ctx: &mut Context, name: &str) -> Result<()> {
        Ok(if self.weights_only { ctx.save_weights(name) } else { ctx.save_checkpoint(name) }?)
    }

    fn update_best(
        &mut self,
        ctx: &mut Context,
        monitor: &Monitor,
        report: &StepReport,
        score: f64,
    ) -> Result<()> {
        let is_best = self.best().and_then(|best| best.score).is_none_or(|best| monitor.prefers(score, best));
        if let Some(name) = self.names.best.clone().filter(|_| is_best) {
            let best = entry(name, ctx, report, Some(score));
            self.save(ctx, &best.name)?;
            let label = Label { owner: None, epoch: best.epoch, score: Some((monitor.clone(), score)) };
            label_checkpoint(ctx, &best.name, label);
            self.top_k.best = Some(best);
        }
        Ok(())
    }

    fn update_top_k(&mut self, ctx: &mut Context, report: &StepReport, score: Option<f64>) -> Result<()> {
        let (capacity, monitor) = (self.capacity(), self.monitor.as_ref());
        if capacity == Bound::Finite(0) {
            return Ok(());
        }
        // A run that has gone back to an earlier checkpoint comes to the same steps again.
        let repeated = self.top_k.take(ctx.progress().global_step(), score);
        let is_admitted = self.top_k.admits(score, capacity, monitor);
        while let Some(evicted) = self.top_k.evict(capacity, is_admitted, monitor) {
            ctx.remove_checkpoint(&evicted.name)?;
        }
        let name = match repeated {
            Some(repeated) if !is_admitted => return Ok(ctx.remove_checkpoint(&repeated.name)?),
            None if !is_admitted => return Ok(()),
            Some(repeated) => repeated.name,
            None => self.top_k.free_name(&self.broadcast_name(ctx, report)?, &self.names.taken),
        };
        let kept = entry(name, ctx, report, score);
        self.save(ctx, &kept.name)?;
        let owner = Some(callback_key(ctx).to_owned());
        label_checkpoint(
            ctx,
            &kept.name,
            Label { owner, epoch: kept.epoch, score: monitor.cloned().zip(score) },
        );
        self.unlabelled.remove(&kept.name);
        self.top_k.insert(kept);
        Ok(())
    }

    fn broadcast_name(&self, ctx: &Context, report: &StepReport) -> Result<String> {
        let Names { template, suffix, .. } = &self.names;
        for metric in template.metrics() {
            // This call only checks that the metric exists. Its error lists the known names.
            broadcast_score(ctx, &Monitor::min(metric))?;
        }
        let latest = |metric: &str| ctx.metrics().get(metric).unwrap_or(f64::NAN);
        let name = template.render(report.before().epoch(), ctx.progress().global_step(), latest);
        Ok(ctx.broadcast(name + suffix)?)
    }
}

fn entry(name: String, ctx: &Context, report: &StepReport, score: Option<f64>) -> KeptCheckpoint {
    KeptCheckpoint { name, epoch: report.before().epoch(), step: ctx.progress().global_step(), score }
}

/// The suffix that makes `name` unique: none for the first callback to claim it, then `-2` and so on.
fn suffix_for(ctx: &mut Context, name: &str) -> String {
    match ctx.claim(&format!("checkpoints/{name}")) {
        0 => String::new(),
        earlier => format!("-{}", earlier + 1),
    }
}

fn claim_best(ctx: &mut Context) -> Option<String> {
    suffix_for(ctx, BEST).is_empty().then(|| BEST.to_owned())
}

impl Callback for ModelCheckpoint {
    /// The name includes the monitor, so that a resumed run never compares scores of different metrics.
    fn name(&self) -> String {
        match &self.monitor {
            Some(monitor) => format!("ModelCheckpoint({:?} {})", monitor.mode(), monitor.name()),
            None => "ModelCheckpoint".to_owned(),
        }
    }

    fn on_plan(&mut self, _: &mut Planner) -> Result<()> {
        check_interval("ModelCheckpoint", self.every.as_ref())?;
        self.template().map(drop)
    }

    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if ctx.stage() != Stage::Fit {
            return Ok(());
        }
        (self.top_k, self.unlabelled, self.due_since) = Default::default();
        self.names = Names { template: self.template()?, ..Names::default() };
        if self.capacity() != Bound::Finite(0) {
            self.names.suffix = suffix_for(ctx, &self.names.template.without_values());
        }
        if let Some(monitor) = &self.monitor {
            let own = format!("{BEST}-{}", label(monitor.name()));
            self.names.best = claim_best(ctx).or_else(|| Some(format!("{own}{}", suffix_for(ctx, &own))));
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        if ctx.is_joining() {
            (self.top_k, self.due_since, self.names.taken) = state.read(1)?;
            return Ok(());
        }
        (self.top_k, self.due_since) = state.read(1)?;
        self.unlabelled = self.top_k.kept.iter().map(|kept| kept.name.clone()).collect();
        Ok(())
    }

    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        // `best` is claimed here and not in `setup`, so that any callback with a monitor gets it first.
        if self.monitor.is_none() {
            self.names.best = claim_best(ctx);
        }
        if ctx.is_joining() { Ok(()) } else { self.scan_run_folder(ctx) }
    }

    fn on_train_batch_start(&mut self, ctx: &mut Context) -> Result<()> {
        let reads_metrics = self.monitor.is_some() || self.names.template.metrics().next().is_some();
        if reads_metrics && self.wants_score(ctx.progress().global_step()) {
            ctx.request_log_step();
        }
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        if !ctx.options().enable_checkpointing {
            return Ok(());
        }
        let has_scores = validates_or_ends_epoch(report) || self.wants_score(report.before().global_step());
        let is_due = match &self.every {
            // A run that is stopping has just run `validate_at_end`, and that score counts too.
            Some(_) if ctx.stop_reason().is_some() => true,
            Some(interval) => report.ends_interval(ctx, interval)?,
            None => validates_or_ends_epoch(report),
        };
        if is_due && self.save_last {
            ctx.save_checkpoint(LAST)?;
        }

        if self.monitor.is_none() {
            if is_due {
                self.update_top_k(ctx, report, None)?;
            }
            if validates_or_ends_epoch(report)
                && ctx.broadcast(ctx.metrics().get(DEFAULT_METRIC).is_some())?
            {
                let monitor = Monitor::min(DEFAULT_METRIC);
                if let Some(score) = broadcast_score(ctx, &monitor)? {
                    self.update_best(ctx, &monitor, report, score)?;
                }
            }
            return Ok(());
        }

        if is_due {
            self.due_since = Some(ctx.progress().global_step());
        }
        if has_scores
            && let Some(monitor) = self.monitor.clone()
            && let Some(score) = broadcast_score(ctx, &monitor)?
            && self.due_since.take().is_some()
        {
            self.update_top_k(ctx, report, Some(score))?;
            self.update_best(ctx, &monitor, report, score)?;
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, ctx: &mut Context) -> Result<Option<State>> {
        if is_admitting(ctx) {
            return State::new(1, &(&self.top_k, self.due_since, &self.names.taken)).map(Some);
        }
        let kept =
            self.top_k.kept.iter().filter(|kept| self.unlabelled.contains(&kept.name)).cloned().collect();
        State::new(1, &(TopK { kept, best: self.top_k.best.clone() }, self.due_since)).map(Some)
    }

    fn on_exception(&mut self, ctx: &mut Context, _: &Error) -> Result<()> {
        if self.on_error && ctx.plan().is_some() { self.save(ctx, AFTER_ERROR) } else { Ok(()) }
    }
}
