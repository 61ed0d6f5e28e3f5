//! What callbacks wait for: a score, or the end of an interval.

use anyhow::Result;
use fulmen_core::metrics::Monitor;
use fulmen_core::{Context, Span, StepReport, suggest};

use crate::error::refuse;

/// Whether this step reports scores however often values are logged.
pub(crate) fn is_milestone(report: &StepReport) -> bool {
    report.validates() || report.ends_epoch()
}

/// This step's score. It is rank 0's on every rank, since a value that a hook logs may differ.
pub(crate) fn agreed_score(ctx: &Context, monitor: &Monitor) -> Result<Option<f64>> {
    let own = if ctx.is_global_zero() { monitor.read(ctx.metrics())? } else { None };
    Ok(ctx.broadcast(own)?)
}

pub(crate) fn check_interval(callback: &str, interval: Option<&Span>) -> Result<()> {
    if let Some(interval) = interval.filter(|interval| interval.is_zero()) {
        refuse!("{callback}: `every` is {interval}; give an interval above 0");
    }
    Ok(())
}

/// Whether a multiple of `interval` falls in this step. It holds from `on_train_batch_end` on.
pub(crate) fn ends_interval(ctx: &Context, report: &StepReport, interval: &Span) -> Result<bool> {
    require_counter(ctx, report, interval)?;
    Ok(match interval {
        Span::Epochs(epochs) => report.ends_epoch() && (report.before().epoch() + 1).is_multiple_of(*epochs),
        _ => ctx.progress().crossed(interval, report.before()),
    })
}

/// A span in a counter that no step keeps would never end.
pub(crate) fn require_counter(ctx: &Context, report: &StepReport, span: &Span) -> Result<()> {
    if let Span::Counted(_, name) = span
        && report.updated()
        && ctx.progress().counter(name).is_none()
    {
        let known = ctx.progress().counters().map(|(name, _)| name).chain(["items"]);
        refuse!("`{span}` is in a unit that the training step does not count; {}", suggest(name, known));
    }
    Ok(())
}
