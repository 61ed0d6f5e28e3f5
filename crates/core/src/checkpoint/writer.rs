//! Writes snapshots in the background, one at a time.

use std::thread::{self, JoinHandle};

use burn::store::burn_pack;

use super::manifest::Manifest;
use super::{MODEL_FILE, RECORD_FILE, Record, Stash, Store, TENSORS_FILE, encode};
use crate::error::{Error, Result, guard_own};

/// A run at one step. It holds handles and not copies, so taking it costs the loop next to nothing.
pub(crate) struct Snapshot {
    pub(crate) record: Record,
    pub(crate) weights: Vec<burn_pack::Tensor>,
    pub(crate) stash: Stash,
}

pub(crate) struct Writer {
    pub(crate) store: Store,
    sequence: u64,
    in_flight: Option<JoinHandle<Result<()>>>,
}

impl Writer {
    pub(crate) fn new(store: Store) -> Self {
        Self { sequence: store.next_sequence(), store, in_flight: None }
    }

    /// Writes `snapshots` in order, then removes the checkpoints named in `removals`. Call
    /// [`wait`](Self::wait) before taking them, so that only one extra copy of the state ever exists.
    pub(crate) fn start(&mut self, mut snapshots: Vec<Snapshot>, mut removals: Vec<String>) -> Result<()> {
        self.wait()?;
        for snapshot in &mut snapshots {
            snapshot.record.sequence = self.sequence;
            self.sequence = self.sequence.saturating_add(1);
        }
        if let Some(last) = snapshots.last_mut() {
            last.record.supersedes = std::mem::take(&mut removals);
        }
        let store = self.store.clone();
        let work = move || {
            let written =
                guard_own(|| snapshots.into_iter().try_for_each(|snapshot| write(&store, snapshot)));
            written.inspect_err(|_| store.abandon())?;
            removals.iter().try_for_each(|name| store.remove(name))
        };
        let thread = thread::Builder::new().name("fulmen-checkpoint".to_owned()).spawn(work);
        self.in_flight = Some(thread.map_err(Error::io("start a thread to write", self.store.dir()))?);
        Ok(())
    }

    /// Reports a write that has failed, without waiting for one that is still going.
    pub(crate) fn poll(&mut self) -> Result<()> {
        if self.in_flight.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        let died = |_| Err(Error::checkpoint(self.store.dir(), "the thread that writes checkpoints died"));
        self.in_flight.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(died))
    }
}

fn write(store: &Store, Snapshot { mut record, weights, stash }: Snapshot) -> Result<()> {
    let dir = store.stage()?;
    let mut manifest = Manifest::new();
    manifest.add(&dir, MODEL_FILE, |out| encode(weights, out))?;
    let tensors;
    (tensors, record.scalars) = stash.unpack();
    manifest.add(&dir, TENSORS_FILE, |out| encode(tensors, out))?;
    manifest.add(&dir, RECORD_FILE, |out| Ok(serde_json::to_writer_pretty(out, &record)?))?;
    manifest.write(&dir)?;
    store.publish(&record)
}
