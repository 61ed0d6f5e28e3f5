//! Gives a run its micro-batches in order. They are loaded when needed, or ahead of time by worker threads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::anyhow;
use burn::tensor::Device;

use super::loader::{Extent, ItemRef, Load};
use super::sampler::{Sampler, SamplerConfig, StepItems};
use super::workers::Workers;
use super::{AnyBatch, Batching, Loader};
use crate::error::{Error, Result};
use crate::options::{MOST_ITEMS, Options};
use crate::seed::{self, Purpose};
use crate::{Stage, Topology};

/// This process's part of one global batch.
pub(crate) struct LocalBatch {
    /// The rounds run one after another, and the micro-batches of a round at once.
    pub(crate) rounds: Vec<Vec<MicroBatch>>,
    /// The positions that the step covers, over all processes.
    pub(crate) positions: Range<u64>,
    /// Whether this process has, or may have, items after this step.
    pub(crate) has_more: bool,
    halvings: u32,
}

/// The items for one call of the task's step. There is at least one.
pub(crate) struct MicroBatch {
    items: Vec<ItemRef>,
    prefetched: Option<Receiver<anyhow::Result<AnyBatch>>>,
}

impl MicroBatch {
    pub(crate) fn items(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = u64> {
        self.items.iter().map(|item| item.position)
    }

    pub(crate) fn first_position(&self) -> u64 {
        self.items[0].position
    }

    /// The same items, to be loaded once more.
    pub(crate) fn reloaded(&self) -> Self {
        Self { items: self.items.clone(), prefetched: None }
    }
}

impl LocalBatch {
    pub(crate) fn can_be_halved(&self) -> bool {
        self.rounds.iter().flatten().any(|micro_batch| micro_batch.items() > 1)
    }

    /// Turns each round into two, until that has been done so many times.
    fn halve(&mut self, halvings: u32) {
        for _ in self.halvings..halvings {
            let halves = |round: Vec<MicroBatch>| {
                let half = |items: &[ItemRef]| MicroBatch { items: items.to_vec(), prefetched: None };
                let pairs = round.iter().map(|it| it.items.split_at(it.items().div_ceil(2)));
                let (first, mut second): (Vec<_>, Vec<_>) = pairs.map(|(a, b)| (half(a), half(b))).unzip();
                second.retain(|micro_batch| micro_batch.items() > 0);
                [first, second]
            };
            self.rounds = self.rounds.drain(..).flat_map(halves).filter(|round| !round.is_empty()).collect();
        }
        self.halvings = halvings;
    }

    /// The size of the global batch. A stream that has ended leaves some of those positions empty.
    pub(crate) fn global_items(&self) -> f64 {
        (self.positions.end - self.positions.start) as f64
    }

    pub(crate) fn items(&self) -> u64 {
        self.rounds.iter().flatten().map(|micro_batch| micro_batch.items() as u64).sum()
    }
}

/// Which part of each batch is this process's.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    /// Changes whenever the ranks do.
    pub(crate) generation: u64,
    pub(crate) rank: usize,
    pub(crate) processes: usize,
}

pub(crate) struct Feed {
    pub(crate) loader: Loader,
    stage: Stage,
    seed: u64,
    /// Every epoch repeats the first.
    is_fixed: bool,
    devices: Arc<[Device]>,
    config: SamplerConfig,
    generation: u64,
    launched_processes: usize,
    /// The limit on the open epoch's batches.
    at_most: Option<u64>,
    threads: Option<Threads>,
    epoch: Option<Epoch>,
    /// How often a lack of memory has halved the micro-batches. The reader thread shares it.
    halvings: Arc<AtomicU32>,
}

struct Threads {
    reader: Workers,
    collators: Workers,
}

enum Epoch {
    Inline(Box<Sampler>),
    Prefetched(Receiver<anyhow::Result<LocalBatch>>),
}

impl Feed {
    pub(crate) fn new(
        loader: Loader,
        options: &Options,
        stage: Stage,
        (Share { generation, rank, processes }, topology): (Share, Topology),
        devices: Vec<Device>,
    ) -> Result<Self> {
        let loader = loader.for_stage(options, stage);
        if let Extent::Stream { partitions, .. } = loader.extent
            && partitions % processes != 0
            && rank == 0
        {
            tracing::warn!("the {stage} stream's {partitions} partitions load {processes} ranks unevenly");
        }
        let batching = Batching::new(&loader, options, stage, topology.batches())?;
        let config = SamplerConfig {
            batching,
            batches_per_step: 1,
            rank,
            processes,
            devices: devices.len(),
            epoch: 0,
            epoch_seed: 0,
            position: 0,
        };
        let is_fixed = options.overfits(stage) || stage != Stage::Fit;
        Ok(Self {
            loader,
            stage,
            seed: options.seed,
            is_fixed,
            devices: devices.into(),
            config,
            generation,
            launched_processes: topology.world_size(),
            at_most: None,
            threads: None,
            epoch: None,
            halvings: Arc::default(),
        })
    }

    pub(crate) fn batching(&self) -> Batching {
        self.config.batching
    }

    pub(crate) fn halvings(&self) -> u32 {
        self.halvings.load(Ordering::Relaxed)
    }

    pub(crate) fn set_halvings(&self, halvings: u32) {
        self.halvings.store(halvings.min(MOST_ITEMS.ilog2()), Ordering::Relaxed);
    }

    /// Halves the micro-batches of `batch`, and of all later ones.
    pub(crate) fn halve(&self, batch: &mut LocalBatch) {
        self.set_halvings(self.halvings() + 1);
        batch.halve(self.halvings());
    }

    /// Starts an epoch at `position`, ending it after `at_most` batches.
    pub(crate) fn open(
        &mut self,
        epoch: u64,
        position: u64,
        batches_per_step: usize,
        at_most: Option<u64>,
    ) -> Result<()> {
        let epoch = if self.is_fixed { 0 } else { epoch };
        let epoch_seed = seed::derive(self.seed, Purpose::Order, &[epoch]);
        self.config = SamplerConfig { epoch, epoch_seed, position, batches_per_step, ..self.config };
        self.at_most = at_most;
        let batching = at_most.map_or(self.batching(), |batches| self.batching().first(batches));
        let mut batching = batching.starting_at(position);
        // Fewer ranks take more rounds, since larger micro-batches might not fit.
        batching.rounds = (batching.rounds * self.launched_processes).div_ceil(self.config.processes);
        let sampler = Sampler::new(&self.loader, SamplerConfig { batching, ..self.config });
        let sampler = sampler.map_err(|cause| self.failed(cause))?;
        self.epoch = Some(match self.loader.workers {
            0 => Epoch::Inline(Box::new(sampler)),
            _ => Epoch::Prefetched(self.prefetch(sampler).map_err(|cause| self.failed(cause))?),
        });
        Ok(())
    }

    pub(crate) fn next(&mut self) -> Result<LocalBatch> {
        let batch = match self.epoch.as_mut().expect("an epoch is open") {
            Epoch::Inline(sampler) => sampler.next().map(local_batch),
            Epoch::Prefetched(batches) => {
                batches.recv().unwrap_or_else(|_| Err(anyhow!("the reader thread has ended")))
            }
        };
        let mut batch = batch.map_err(|cause| self.failed(cause))?;
        batch.halve(self.halvings());
        Ok(batch)
    }

    /// If the ranks have changed, replaces `batch`, which was the last one, by this process's new share of it.
    pub(crate) fn recut(&mut self, batch: &mut LocalBatch, share: Share) -> Result<()> {
        if share.generation != self.generation {
            self.reassign(share);
            let SamplerConfig { epoch, batches_per_step, .. } = self.config;
            self.open(epoch, batch.positions.start, batches_per_step, self.at_most)?;
            *batch = self.next()?;
        }
        Ok(())
    }

    /// It holds from the next [`open`](Self::open) on.
    pub(crate) fn reassign(&mut self, Share { generation, rank, processes }: Share) {
        (self.generation, self.config.rank, self.config.processes) = (generation, rank, processes);
    }

    /// The batches of one round. Batches need not be `Clone`, so a second call loads them again.
    pub(crate) fn collate(&self, round: &mut [MicroBatch]) -> Result<Vec<AnyBatch>> {
        let load = |(micro_batch, device): (&mut MicroBatch, &Device)| match micro_batch.prefetched.take() {
            Some(batch) => batch.recv().unwrap_or_else(|_| Err(anyhow!("the worker threads have ended"))),
            None => (self.loader.load)(&micro_batch.items, self.config.epoch_seed, device),
        };
        let batches = round.iter_mut().zip(self.devices.iter()).map(load);
        batches.collect::<anyhow::Result<_>>().map_err(|cause| self.failed(cause))
    }

    fn prefetch(&mut self, mut sampler: Sampler) -> anyhow::Result<Receiver<anyhow::Result<LocalBatch>>> {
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
                let next = sampler.next().map(local_batch).map(start);
                let has_failed = next.is_err();
                if sender.send(next).is_err() || has_failed {
                    return;
                }
            }
        });
        Ok(batches)
    }

    fn failed(&self, cause: anyhow::Error) -> Error {
        let at = match self.stage {
            Stage::Fit => format!("training data, epoch {}", self.config.epoch),
            stage => format!("{stage} loader `{}`", self.loader.name),
        };
        Error::Data { at, cause }
    }
}

type Pending = Receiver<anyhow::Result<AnyBatch>>;

fn start_loading(
    workers: &Workers,
    load: Load,
    items: Vec<ItemRef>,
    epoch_seed: u64,
    device: Device,
) -> Pending {
    let (sender, pending) = sync_channel(1);
    workers.submit(move || drop(sender.send(load(&items, epoch_seed, &device))));
    pending
}

fn local_batch(step: StepItems) -> LocalBatch {
    let micro_batch = |items| MicroBatch { items, prefetched: None };
    let rounds = step.rounds.into_iter().map(|round| round.into_iter().map(micro_batch).collect());
    LocalBatch { rounds: rounds.collect(), positions: step.positions, has_more: step.has_more, halvings: 0 }
}
