//! Notices that a device has run out of memory, and makes it ready for another attempt.

use burn::tensor::{FloatDType, Tensor};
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
    pub(crate) fn check_round<'a>(
        &self,
        feed: &Feed,
        results: impl Iterator<Item = &'a Tensor<1>>,
    ) -> Result<()> {
        self.flush()?;
        if self.devices.iter().any(|device| device.processor.defers_errors()) {
            self.read_from_each(results)?;
        }
        if feed.halvings() > 0 && self.has_gathered() {
            refuse!(
                "a device ran out of memory, and smaller micro-batches change what the step gathers across the \
                 devices; use activation_checkpointing, or a smaller global batch"
            );
        }
        Ok(())
    }

    fn read_from_each<'a>(&self, tensors: impl Iterator<Item = &'a Tensor<1>>) -> Result<()> {
        let sum = |tensor: &Tensor<1>| tensor.clone().sum().cast(FloatDType::F32).to_device(self.device());
        let sums = Vec::from_iter(tensors.map(sum));
        if sums.is_empty() {
            return Ok(());
        }
        Tensor::cat(sums, 0).try_into_data().map(drop).map_err(|cause| Error::Device(cause.into()))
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
