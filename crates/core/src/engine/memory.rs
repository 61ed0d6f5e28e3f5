//! Notices that a device has run out of memory, and makes it ready for another attempt.

use fulmen_autodiff::internal::free_abandoned_graphs;

use super::Engine;
use crate::data::{Feed, LocalBatch};
use crate::error::{Error, Result, guard, refuse};

impl Engine {
    /// Runs all queued work now, so that a lack of memory shows.
    pub(crate) fn flush(&self) -> Result<()> {
        self.end_step()?;
        self.devices.iter().try_for_each(|it| it.device.sync()).map_err(|cause| Error::Device(cause.into()))
    }

    pub(crate) fn is_out_of_memory(&self, error: &Error) -> bool {
        guard(|| Ok(self.devices.iter().any(|device| device.processor.is_out_of_memory(error))))
            .unwrap_or(false)
    }

    /// Whether smaller micro-batches may avoid `error`, and would give the same result.
    pub(crate) fn can_retry(&self, error: &Error, batch: &LocalBatch) -> bool {
        self.is_out_of_memory(error) && batch.can_be_halved() && !self.has_gathered()
    }

    /// Ends a round under `auto_micro_batches`. Memory may have run out before a step came to its gather.
    pub(crate) fn check_round(&self, feed: &Feed) -> Result<()> {
        self.flush()?;
        if feed.halvings() > 0 && self.has_gathered() {
            refuse!(
                "a device ran out of memory, and smaller micro-batches change what the step gathers across the \
                 devices; use activation_checkpointing, or a smaller global batch"
            );
        }
        Ok(())
    }

    pub(crate) fn free_failed_pass(&self) {
        free_abandoned_graphs();
        for device in &self.devices {
            // What the pass has left in the queue may fail once more.
            _ = guard(|| device.processor.end_step().and(device.device.sync().map_err(Into::into)));
            device.device.memory_cleanup();
        }
    }
}
