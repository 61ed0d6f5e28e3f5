//! Turns a device's lack of memory into advice.

use crate::{Context, Error, Plan, Stage};

/// Any other error passes through.
pub(super) fn explain(error: Error, ctx: &Context) -> Error {
    if !ctx.engine.is_out_of_memory(&error) {
        return error;
    }
    let advice = match &ctx.plan {
        _ if ctx.options.auto_micro_batches && ctx.engine.has_gathered() => {
            "the step gathers across the devices, so smaller micro-batches would change it; use activation_checkpointing"
                .to_owned()
        }
        _ if ctx.options.auto_micro_batches => {
            "smaller micro-batches cannot help, so shrink the model or the items, or choose `fsdp`".to_owned()
        }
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
