//! Turns a device's lack of memory into advice.

use crate::error::guard;
use crate::{Context, Error, Plan, Stage};

/// Any other error passes through.
pub(super) fn explain(error: Error, ctx: &Context) -> Error {
    let ask = || Ok(ctx.engine.devices.iter().any(|device| device.processor.is_out_of_memory(&error)));
    if !guard(ask).unwrap_or(false) {
        return error;
    }
    let advice = match &ctx.plan {
        Some(plan) if ctx.stage == Stage::Fit => smaller_batches(plan, ctx),
        _ => "lower batch_size".to_owned(),
    };
    Error::OutOfMemory { advice, cause: Box::new(error) }
}

/// Options that halve what a process takes at once, and leave each update as it was.
fn smaller_batches(plan: &Plan, ctx: &Context) -> String {
    let (global, processes) = (plan.global_batch_size(ctx.progress.epoch), plan.topology().batches() as u64);
    let half = plan.items_at_once() / 2;
    if half == 0 {
        return "one item at a time is already too much, so shrink the model or the items".to_owned();
    }
    if global.is_multiple_of(half * processes) {
        let batches = global / (half * processes);
        format!(
            "batch_size = {half} with accumulate_grad_batches = {batches} keeps the global batch of {global}"
        )
    } else {
        let reset =
            if ctx.options.accumulate_grad_batches > 1 { " and no accumulate_grad_batches" } else { "" };
        format!("batch_size = {half} with global_batch_size = {global}{reset} keeps the global batch")
    }
}
