//! Shows how far a run has come.

mod rate_meter;
mod screen;

use anyhow::Result;
use fulmen_core::{Bound, Callback, Context, Error, Pass, Plan, Stage, StepReport, StopReason};
use rate_meter::RateMeter;
use screen::Screen;

use crate::text::{clock, number, printable};

/// The monitors of this crate log more figures than a line can hold.
const HIDDEN_PREFIXES: [&str; 2] = ["device/", "throughput/"];

/// Shows progress, rate, time left and the latest metrics on stderr.
///
/// A terminal gets a live bar. Anything else gets a plain line every 30 seconds, with no escape codes.
/// Both get a line at the end of each epoch. It never waits for the device, so training metrics change
/// only at log steps.
#[doc(alias = "TQDMProgressBar")]
#[derive(Default)]
#[must_use]
pub struct ProgressBar {
    metrics: Option<Vec<String>>,
    /// `Some` only on rank 0, and only during a run.
    view: Option<View>,
}

impl ProgressBar {
    /// A bar with every metric but the `device/` and `throughput/` figures.
    pub fn new() -> Self {
        Self::default()
    }

    /// Shows only these metrics, in this order, each from when it is first logged.
    pub fn metrics<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { metrics: Some(names.into_iter().map(str::to_owned).collect()), ..self }
    }

    fn with_view(&mut self, change: impl FnOnce(&mut View)) -> Result<()> {
        self.view.as_mut().map(change);
        Ok(())
    }
}

struct View {
    screen: Screen,
    metrics: Option<Vec<String>>,
    /// `run` and `epoch` both count global steps, but only `run` includes the time spent validating.
    run: RateMeter,
    epoch: RateMeter,
    pass: RateMeter,
}

impl View {
    fn show_training(&mut self, ctx: &Context) {
        let (progress, step) = (ctx.progress(), ctx.progress().global_step());
        let (done, total) = match ctx.plan().and_then(|plan| plan.steps_in_epoch(progress.epoch())) {
            Some(steps) => {
                let done = progress.step_in_epoch();
                (done, Some(steps.min(done.saturating_add(steps_left(ctx).unwrap_or(u64::MAX)))))
            }
            // A stream's epoch has no known end, though the run may have one.
            None => (step, steps_left(ctx).map(|left| step + left)),
        };
        let eta = total.and_then(|total| self.epoch.time_for(step, total.saturating_sub(done)));
        let parts = [
            Some(fraction(done, total)),
            self.epoch.rate(step, "steps"),
            eta.map(|eta| format!("ETA {eta}")),
        ];
        let details = self.line(parts, Some(ctx));
        self.screen.update(&format!("Epoch {}", progress.epoch()), done, total, &details);
    }

    fn print_epoch_line(&mut self, ctx: &Context, title: &str, time_left: Option<String>) {
        let step = ctx.progress().global_step();
        let parts = [
            Some(format!("{title}: step {step}")),
            self.epoch.rate(step, "steps"),
            time_left.map(|time| format!("{time} to go")),
        ];
        let line = self.line(parts, Some(ctx));
        self.screen.print_line(&line);
    }

    fn show_evaluation(&mut self, pass: &Pass) {
        let (done, total) = (pass.batches_done, pass.batches);
        let eta = total.and_then(|total| self.pass.time_for(done, total.saturating_sub(done)));
        let parts = [
            Some(fraction(done, total)),
            self.pass.rate(done, "batches"),
            eta.map(|eta| format!("ETA {eta}")),
        ];
        let details = self.line(parts, None);
        self.screen.update(&title(pass.stage), done, total, &details);
    }

    /// The parts that are present, then the metrics of `ctx`.
    fn line(&self, parts: impl IntoIterator<Item = Option<String>>, ctx: Option<&Context>) -> String {
        let metrics: Vec<_> = match (ctx.map(Context::metrics), &self.metrics) {
            (None, _) => Vec::new(),
            (Some(all), Some(names)) => {
                names.iter().filter_map(|name| Some((name.as_str(), all.get(name)?))).collect()
            }
            (Some(all), None) => all
                .iter()
                .filter(|(name, _)| !HIDDEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
                .collect(),
        };
        let metrics =
            metrics.into_iter().map(|(name, value)| format!("{}={}", printable(name), number(value)));
        parts.into_iter().flatten().chain(metrics).collect::<Vec<_>>().join("  ")
    }
}

fn steps_left(ctx: &Context) -> Option<u64> {
    let total = ctx.plan().and_then(Plan::total_steps).and_then(Bound::finite)?;
    Some(total.saturating_sub(ctx.progress().global_step()))
}

fn fraction(done: u64, total: Option<u64>) -> String {
    total.map_or_else(|| format!("{done}/?"), |total| format!("{done}/{total}"))
}

fn title(stage: Stage) -> String {
    let mut title = stage.to_string();
    title[..1].make_ascii_uppercase();
    title
}

impl Callback for ProgressBar {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        let meter = RateMeter::starting_at(ctx.progress().global_step());
        let view = || View {
            screen: Screen::new(),
            metrics: self.metrics.clone(),
            run: meter,
            epoch: meter,
            pass: meter,
        };
        self.view = ctx.is_global_zero().then(view);
        Ok(())
    }

    fn on_train_epoch_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.with_view(|view| view.epoch = RateMeter::starting_at(ctx.progress().global_step()))
    }

    fn on_train_batch_start(&mut self, ctx: &mut Context) -> Result<()> {
        self.with_view(|view| {
            if view.screen.is_due() {
                view.show_training(ctx);
            }
        })
    }

    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        self.with_view(|view| {
            if report.ends_epoch() {
                let time_left =
                    steps_left(ctx).and_then(|left| view.run.time_for(ctx.progress().global_step(), left));
                view.print_epoch_line(ctx, &format!("Epoch {}", report.before().epoch()), time_left);
            }
        })
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        self.with_view(|view| {
            view.screen.clear();
            if ctx.progress().step_in_epoch() > 0 {
                view.print_epoch_line(ctx, &format!("Epoch {}, unfinished", ctx.progress().epoch()), None);
            }
            if let Some(reason) = ctx.stop_reason().filter(|reason| !matches!(reason, StopReason::Limit(_))) {
                view.screen.print_line(&format!("Stopped: {}", printable(&reason.to_string())));
            }
        })
    }

    fn on_evaluation_start(&mut self, _: &mut Context, _: &Pass) -> Result<()> {
        self.with_view(|view| view.pass = RateMeter::starting_at(0))
    }

    fn on_evaluation_batch_start(&mut self, _: &mut Context, pass: &Pass) -> Result<()> {
        self.with_view(|view| {
            if view.screen.is_due() {
                view.show_evaluation(pass);
            }
        })
    }

    fn on_evaluation_end(&mut self, ctx: &mut Context, pass: &Pass) -> Result<()> {
        self.with_view(|view| {
            let took = view.pass.elapsed();
            view.epoch.exclude(took);
            if ctx.plan().is_none() {
                let head =
                    format!("{}: batch {} after {}", title(pass.stage), pass.batches_done, clock(took));
                let line = view.line([Some(head)], Some(ctx));
                view.screen.print_line(&line);
            }
        })
    }

    fn on_exception(&mut self, _: &mut Context, _: &Error) -> Result<()> {
        self.with_view(|view| view.screen.clear())
    }

    fn teardown(&mut self, _: &mut Context) -> Result<()> {
        self.with_view(|view| view.screen.clear())?;
        self.view = None;
        Ok(())
    }
}
