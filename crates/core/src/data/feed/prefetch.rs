//! Samples an epoch on one thread, and loads its micro-batches ahead on others.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, sync_channel};

use burn::tensor::Device;

use super::Feed;
use crate::data::LocalBatch;
use crate::data::batch::Prefetched;
use crate::data::loader::{ItemRef, Load};
use crate::data::sampler::{Sampler, SamplerConfig};
use crate::data::workers::Workers;

pub(super) struct Threads {
    reader: Workers,
    collators: Workers,
}

impl Feed {
    pub(super) fn prefetch(
        &mut self,
        mut sampler: Sampler,
    ) -> anyhow::Result<Receiver<anyhow::Result<LocalBatch>>> {
        let workers = self.loader.workers;
        let threads = match &mut self.threads {
            Some(threads) => threads,
            none => none.insert(Threads {
                reader: Workers::spawn("fulmen-reader", 1)?,
                collators: Workers::spawn("fulmen-worker", workers)?,
            }),
        };
        // About two micro-batches in flight for each worker, as in PyTorch.
        let SamplerConfig { batching, batches_per_step, devices, epoch_seed, .. } = self.config;
        let (sender, batches) =
            sync_channel((2 * workers).div_ceil(batches_per_step * batching.rounds * devices));
        let (collators, load, devices) =
            (threads.collators.clone(), self.loader.load.clone(), self.devices.clone());
        let halvings = self.halvings.clone();
        threads.reader.submit(move || {
            let start = |mut batch: LocalBatch| {
                batch.halve(halvings.load(Ordering::Relaxed));
                for (micro_batch, device) in
                    batch.rounds.iter_mut().flat_map(|round| round.iter_mut().zip(&*devices))
                {
                    let items = micro_batch.items.clone();
                    micro_batch.prefetched =
                        Some(start_loading(&collators, load.clone(), items, epoch_seed, device.clone()));
                }
                batch
            };
            loop {
                let next = sampler.next().map(LocalBatch::new).map(start);
                let has_failed = next.is_err();
                if sender.send(next).is_err() || has_failed {
                    return;
                }
            }
        });
        Ok(batches)
    }
}

fn start_loading(
    workers: &Workers,
    load: Load,
    items: Vec<ItemRef>,
    epoch_seed: u64,
    device: Device,
) -> Prefetched {
    let (sender, pending) = sync_channel(1);
    workers.submit(move || drop(sender.send(load(&items, epoch_seed, &device))));
    Prefetched::Pending(pending)
}
