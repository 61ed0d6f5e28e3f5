//! Writes snapshots in the background, one at a time.

use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn::store::burn_pack;
use burn::tensor::DType;

use super::manifest::{Manifest, NEWEST_VERSION};
use super::{MODEL_FILE, RECORD_FILE, Record, Shard, Stash, Store, TENSORS_FILE, Translation, encode};
use crate::error::{Error, Result, guard_own};

/// A run at one step. It holds handles and not copies, so taking it costs the loop next to nothing.
pub(crate) struct Snapshot {
    pub(crate) record: Record,
    pub(crate) weights: Vec<burn_pack::Tensor>,
    pub(crate) stash: Stash,
    /// In a sharded run, this rank's optimizer state, which is then not in the stash.
    pub(crate) shard: Option<Shard>,
}

pub(crate) struct Writer {
    pub(crate) store: Store,
    sequence: u64,
    pytorch: Translation,
    in_flight: Option<JoinHandle<Result<()>>>,
    /// How much longer the write in flight may wait for other ranks' shards.
    patience: Arc<OnceLock<Duration>>,
    /// More handles to the tensors in flight, for a device that queues its work. burn gives up a handle before it
    /// queues the handle's use, so another thread that gave up the last one could free the tensor first.
    pinned: Option<Vec<Box<dyn Send>>>,
}

impl Writer {
    pub(crate) fn new(store: Store, pytorch: Translation, device_queues: bool) -> Self {
        let pinned = device_queues.then(Vec::new);
        Self {
            sequence: store.next_sequence(),
            store,
            pytorch,
            in_flight: None,
            patience: Arc::default(),
            pinned,
        }
    }

    /// Writes `snapshots` in order, then removes the checkpoints named in `removals`. Call
    /// [`wait`](Self::wait) before taking them, so that only one extra copy of the state ever exists.
    pub(crate) fn start(&mut self, mut snapshots: Vec<Snapshot>, mut removals: Vec<String>) -> Result<()> {
        for snapshot in &mut snapshots {
            snapshot.record.sequence = self.sequence;
            snapshot.record.pytorch = self.pytorch.clone();
            self.sequence = self.sequence.saturating_add(1);
            self.pin(|| (snapshot.weights.clone(), snapshot.stash.clone(), snapshot.shard.clone()));
        }
        if let Some(last) = snapshots.last_mut() {
            last.record.supersedes = std::mem::take(&mut removals);
        }
        self.patience = Arc::default();
        let (store, patience) = (self.store.clone(), self.patience.clone());
        self.spawn(move || {
            let written = guard_own(|| {
                snapshots.into_iter().try_for_each(|snapshot| write(&store, snapshot, &patience))
            });
            written.inspect_err(|_| store.abandon())?;
            removals.iter().try_for_each(|name| store.remove(name))
        })
    }

    /// The part of a rank other than 0.
    pub(crate) fn start_shard(&mut self, mut shard: Shard) -> Result<()> {
        self.pin(|| shard.clone());
        self.spawn(move || guard_own(|| shard.write()))
    }

    fn pin<T: Send + 'static>(&mut self, handles: impl FnOnce() -> T) {
        if let Some(pinned) = &mut self.pinned {
            pinned.push(Box::new(handles()));
        }
    }

    fn spawn(&mut self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name("fulmen-checkpoint".to_owned()).spawn(work);
        self.in_flight = Some(thread.map_err(Error::io("start a thread to write", self.store.dir()))?);
        Ok(())
    }

    /// Reports a write that has failed, without waiting for one that is still going.
    pub(crate) fn poll(&mut self) -> Result<()> {
        if self.in_flight.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait(Duration::ZERO)
        } else {
            Ok(())
        }
    }

    /// Waits for this rank's files however long they take, and then up to `patience` for other ranks'.
    pub(crate) fn wait(&mut self, patience: Duration) -> Result<()> {
        self.patience.get_or_init(|| patience);
        let died = |_| Err(Error::checkpoint(self.store.dir(), "the thread that writes checkpoints died"));
        let written = self.in_flight.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(died));
        self.pinned.iter_mut().for_each(Vec::clear);
        written
    }
}

fn write(store: &Store, snapshot: Snapshot, patience: &OnceLock<Duration>) -> Result<()> {
    let Snapshot { mut record, weights, stash, shard } = snapshot;
    let dir = store.stage()?;
    // The oldest version that can hold it, so that earlier releases open what they can.
    let is_quantized = weights.iter().any(|tensor| matches!(tensor.dtype, DType::QFloat(_)));
    let fits_version_1 = !is_quantized && record.omitted.is_empty() && record.pytorch.fits_version_1();
    record.version = (!fits_version_1).then_some(NEWEST_VERSION);
    let mut manifest = Manifest::new(record.version.unwrap_or(1));
    manifest.add(&dir, MODEL_FILE, |out| encode(weights, out))?;
    let tensors;
    (tensors, record.scalars) = stash.unpack();
    manifest.add(&dir, TENSORS_FILE, |out| encode(tensors, out))?;
    if let Some(mut shard) = shard {
        shard.write()?;
        record.scalars.extend(shard.collect(&dir, &mut manifest, patience)?);
    }
    manifest.add(&dir, RECORD_FILE, |out| Ok(serde_json::to_writer_pretty(out, &record)?))?;
    manifest.write(&dir)?;
    store.publish(&record)
}
