//! Helpers for callbacks that monitor a score or act at an interval.

use anyhow::Result;
use fulmen_core::internal::refuse;
use fulmen_core::metrics::Monitor;
use fulmen_core::{Context, Span, StepReport};

/// Such a step reports scores even if it is not a log step.
pub(crate) fn validates_or_ends_epoch(report: &StepReport) -> bool {
    report.validates() || report.ends_epoch()
}

/// This step's score. It is rank 0's on every rank, since a value that a hook logs may differ.
pub(crate) fn broadcast_score(ctx: &Context, monitor: &Monitor) -> Result<Option<f64>> {
    let own = if ctx.is_global_zero() { monitor.read(ctx.metrics())? } else { None };
    Ok(ctx.broadcast(own)?)
}

pub(crate) fn check_interval(callback: &str, interval: Option<&Span>) -> Result<()> {
    if let Some(interval) = interval.filter(|interval| interval.is_zero()) {
        refuse!("{callback}: `every` is {interval}; give an interval above 0");
    }
    Ok(())
}
