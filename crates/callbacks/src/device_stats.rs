//! Logs the accelerator's figures.

use anyhow::Result;
use fulmen_core::{Callback, Context, StepReport};

/// Logs the accelerator's load and memory at each log step, as `device/NAME`. A job with several
/// devices logs `device/INDEX/NAME`, counting through the ranks in order.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceStatsMonitor;

impl DeviceStatsMonitor {
    /// Logs every figure of every device.
    pub fn new() -> Self {
        Self
    }
}

impl Callback for DeviceStatsMonitor {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        if !ctx.is_log_step() {
            return Ok(());
        }
        let devices = ctx.all_gather(ctx.device_stats())?.concat();
        for (index, figures) in devices.iter().enumerate() {
            let prefix = if devices.len() > 1 { format!("device/{index}") } else { "device".to_owned() };
            figures.iter().for_each(|(name, value)| ctx.log(&format!("{prefix}/{name}"), *value));
        }
        Ok(())
    }
}
