//! Gives a run its micro-batches in order. They are loaded when needed, or ahead of time by worker threads.

mod prefetch;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Receiver;

use anyhow::anyhow;
use burn::tensor::Device;

use self::prefetch::Threads;
use super::batch::Prefetched;
use super::corrupt::Warnings;
use super::loader::{Extent, Key, Loaded};
use super::sampler::{Sampler, SamplerConfig};
use super::{AnyBatch, Batching, Bookmarks, Loader, LocalBatch, MicroBatch};
use crate::error::{Error, Result};
use crate::options::{MOST_ITEMS, Options};
use crate::seed::{self, Purpose};
use crate::{Stage, Topology};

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
    /// Synchronized statistics span one round, so more rounds would change them.
    keeps_rounds: bool,
    /// The limit on the open epoch's batches.
    at_most: Option<u64>,
    threads: Option<Threads>,
    epoch: Option<Epoch>,
    /// How often a lack of memory has halved the micro-batches. The reader thread shares it.
    halvings: Arc<AtomicU32>,
    /// They follow the batches that have been given out, and not the reader, which may be ahead of a checkpoint.
    pub(crate) bookmarks: Bookmarks,
    /// As they were before the latest batch, which may have to be read again.
    earlier_bookmarks: Bookmarks,
    warnings: Warnings,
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
            keeps_rounds: options.sync_batchnorm && stage == Stage::Fit,
            at_most: None,
            threads: None,
            epoch: None,
            halvings: Arc::default(),
            bookmarks: Bookmarks::default(),
            earlier_bookmarks: Bookmarks::default(),
            warnings: Warnings::default(),
        })
    }

    /// An open feed whose one batch is all of `loader`, in at least so many `rounds`.
    pub(crate) fn of_one_batch(
        &self,
        loader: Loader,
        rounds: usize,
        seed: u64,
        share: Share,
    ) -> Result<Self> {
        let batching = Batching::all_at_once(&loader, rounds, self.launched_processes)?;
        let mut feed = Self { seed, config: SamplerConfig { batching, ..self.config }, ..self.fork(loader) };
        feed.reassign(share);
        feed.open(self.config.epoch, 0, 1, None).map(|()| feed)
    }

    /// A feed that only collates, and does so on other devices.
    pub(crate) fn on_devices(&self, devices: Vec<Device>) -> Self {
        Self { devices: devices.into(), ..self.fork(self.loader.clone()) }
    }

    fn fork(&self, loader: Loader) -> Self {
        Self {
            loader,
            devices: self.devices.clone(),
            at_most: None,
            threads: None,
            epoch: None,
            halvings: self.halvings.clone(),
            bookmarks: Bookmarks::default(),
            earlier_bookmarks: Bookmarks::default(),
            warnings: Warnings::default(),
            ..*self
        }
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
        self.halve_to(batch, self.halvings() + 1);
    }

    /// Brings `batch` and all later ones to so many halvings.
    pub(crate) fn halve_to(&self, batch: &mut LocalBatch, halvings: u32) {
        self.set_halvings(halvings);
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
        // First, so that the old readers and the new do not hold their files and buffers together.
        (self.epoch, self.at_most) = (None, at_most);
        let batching = at_most.map_or(self.batching(), |batches| self.batching().first(batches));
        let mut batching = batching.starting_at(position);
        // Fewer ranks take more rounds, since larger micro-batches might not fit.
        if !self.keeps_rounds {
            batching.rounds = (batching.rounds * self.launched_processes).div_ceil(self.config.processes);
        }
        self.bookmarks = std::mem::take(&mut self.bookmarks).of_epoch(epoch);
        let sampler = Sampler::new(&self.loader, SamplerConfig { batching, ..self.config }, &self.bookmarks);
        let sampler = sampler.map_err(|cause| self.failed(cause))?;
        self.epoch = Some(match self.loader.workers {
            0 => Epoch::Inline(Box::new(sampler)),
            _ => Epoch::Prefetched(self.prefetch(sampler).map_err(|cause| self.failed(cause))?),
        });
        Ok(())
    }

    pub(crate) fn next(&mut self) -> Result<LocalBatch> {
        let batch = match self.epoch.as_mut().expect("an epoch is open") {
            Epoch::Inline(sampler) => sampler.next().map(LocalBatch::new),
            Epoch::Prefetched(batches) => {
                batches.recv().unwrap_or_else(|_| Err(anyhow!("the reader thread has ended")))
            }
        };
        let mut batch = batch.map_err(|cause| self.failed(cause))?;
        batch.halve(self.halvings());
        self.note_bookmarks(&batch);
        if self.loader.skips_corrupt {
            self.leave_out_corrupt(&mut batch)?;
        }
        Ok(batch)
    }

    fn note_bookmarks(&mut self, batch: &LocalBatch) {
        let Extent::Stream { partitions, .. } = self.loader.extent else { return };
        self.earlier_bookmarks.clone_from(&self.bookmarks);
        for item in batch.rounds.iter().flatten().flat_map(|micro_batch| &micro_batch.items) {
            if let Key::Read(_, Some(bookmark)) = item.key {
                self.bookmarks.note((item.position % partitions as u64) as usize, bookmark);
            }
        }
    }

    /// Loads all of the batch now, so that the engine sees only the items and micro-batches that remain.
    fn leave_out_corrupt(&mut self, batch: &mut LocalBatch) -> Result<()> {
        for round in &mut batch.rounds {
            for (device, micro_batch) in round.iter_mut().enumerate() {
                let mut loaded = self.load(micro_batch, device).map_err(|cause| self.failed(cause))?;
                for (position, cause) in loaded.skipped.drain(..) {
                    self.warnings.warn(&cause);
                    micro_batch.items.retain(|item| item.position != position);
                    batch.skipped += 1;
                }
                micro_batch.prefetched = Some(Prefetched::Ready(loaded));
            }
            // The micro-batches after an empty one move to other devices.
            if round.iter().any(|micro_batch| micro_batch.items() == 0) {
                *round = round.iter().filter(|it| it.items() > 0).map(MicroBatch::reloaded).collect();
            }
        }
        batch.rounds.retain(|round| !round.is_empty());
        Ok(())
    }

    pub(crate) fn is_stale(&self, share: Share) -> bool {
        share.generation != self.generation
    }

    /// If the ranks have changed, replaces `batch`, which was the last one, by this process's new share of it.
    pub(crate) fn recut(&mut self, batch: &mut LocalBatch, share: Share) -> Result<()> {
        if self.is_stale(share) {
            self.reassign(share);
            self.bookmarks.clone_from(&self.earlier_bookmarks);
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
        let load = |(device, micro_batch): (usize, &mut MicroBatch)| {
            let Loaded { batch, mut skipped } = self.load(micro_batch, device)?;
            match skipped.pop() {
                Some((_, cause)) => Err(cause.context("an item could be loaded once, but not again")),
                None => Ok(batch.expect("a micro-batch has an item")),
            }
        };
        let batches = round.iter_mut().enumerate().map(load);
        batches.collect::<anyhow::Result<_>>().map_err(|cause| self.failed(cause))
    }

    fn load(&self, micro_batch: &mut MicroBatch, device: usize) -> anyhow::Result<Loaded> {
        match micro_batch.prefetched.take() {
            Some(prefetched) => prefetched.wait(),
            None => (self.loader.load)(&micro_batch.items, self.config.epoch_seed, &self.devices[device]),
        }
    }

    fn failed(&self, cause: anyhow::Error) -> Error {
        let at = match self.stage {
            Stage::Fit => format!("training data, epoch {}", self.config.epoch),
            stage => format!("{stage} loader `{}`", self.loader.name),
        };
        Error::Data { at, cause }
    }
}
