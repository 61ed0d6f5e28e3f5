//! Writes snapshots in the background, one at a time.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::listing::next_sequence;
use super::names::{OPTIMIZER_FILE, TENSORS_FILE};
use super::save::Save;
use super::shard::Shard;
use super::{Record, Snapshot, Storage};
use crate::Progress;
use crate::comm::Mesh;
use crate::error::{Error, Result, guard_own, refuse};
use crate::state::TensorSink;
use crate::weights::Translation;

/// How long a shard that has been written may take to show on a network file system.
const SHARD_TIMEOUT: Duration = Duration::from_secs(120);
/// The same after a failure, when it may never come.
const SHARD_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// The ranks that have a [`Writer`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Writers {
    FirstRank,
    /// Each writes its own optimizer state, and rank 0 the rest too. The writer's methods are then
    /// collectives, unless they say otherwise.
    EveryRank,
    /// The same, and each also writes its shards of the weights.
    EveryRankWithWeights,
}

pub(crate) struct Writer {
    storage: Arc<dyn Storage>,
    mesh: Mesh,
    writers: Writers,
    sequence: u64,
    pytorch: Translation,
    in_flight: Option<JoinHandle<Result<()>>>,
    /// The names that the write in flight saves, each with its progress.
    saving: Vec<(String, Progress)>,
    /// The same for writes that are complete. The caller takes them.
    pub(crate) completed: Vec<(String, Progress)>,
    /// How much longer the write in flight may wait for other ranks' shards.
    timeout: Arc<OnceLock<Duration>>,
    /// Extra handles that keep the tensors being written alive, on a device that queues its work. burn drops a
    /// handle before it queues the operation that uses it. If the writer thread dropped the last other handle in
    /// between, the tensor would be freed too early.
    pinned: Option<Vec<Box<dyn Send>>>,
}

impl Writer {
    pub(crate) fn new(
        storage: Arc<dyn Storage>,
        mesh: Mesh,
        writers: Writers,
        pytorch: Translation,
        device_queues: bool,
    ) -> Self {
        let pinned = device_queues.then(Vec::new);
        Self {
            sequence: next_sequence(storage.as_ref()),
            storage,
            mesh,
            writers,
            pytorch,
            in_flight: None,
            saving: Vec::new(),
            completed: Vec::new(),
            timeout: Arc::default(),
            pinned,
        }
    }

    /// Counts this run's saves on from those of `storage`, whose checkpoints it may inherit.
    pub(crate) fn follow(&mut self, storage: &dyn Storage) {
        self.sequence = self.sequence.max(next_sequence(storage));
    }

    /// Checks at the start of a run, and not at its first save, that every writing rank sees rank 0's `run_dir`.
    pub(crate) fn require_shared_folder(&self, run_dir: &Path) -> Result<()> {
        if self.writers != Writers::FirstRank
            && let Some(rank) = self.mesh.gather(self.storage.is_shared())?.iter().position(|sees| !sees)
        {
            refuse!(
                "rank {rank} cannot see {}, where each rank of a sharded run writes its part of a checkpoint; \
                 put run_dir on a file system that all nodes share, or in a bucket that all may write to",
                run_dir.display()
            );
        }
        Ok(())
    }

    /// Starts to write `snapshots`, of which the resumable ones share `state`, and then to remove `removals`.
    /// Call [`wait`](Self::wait) before taking them, so that only one extra copy of the state ever exists.
    pub(crate) fn start(
        &mut self,
        mut snapshots: Vec<Snapshot>,
        mut state: TensorSink,
        removals: Vec<String>,
    ) -> Result<()> {
        let has_state = snapshots.iter().any(|snapshot| snapshot.record.run.is_some());
        let is_sharded = match self.writers {
            Writers::FirstRank => false,
            Writers::EveryRank => has_state,
            Writers::EveryRankWithWeights => !snapshots.is_empty(),
        };
        let shared = has_state.then_some(&mut state);
        match is_sharded.then(|| self.split_off_shard(&mut snapshots, shared)).transpose()? {
            shard if self.mesh.is_first() => {
                self.start_save(Save { snapshots, tensor_sink: state, shard, removals })
            }
            Some(shard) => self.start_shard(shard),
            None => Ok(()),
        }
    }

    fn split_off_shard(&self, snapshots: &mut [Snapshot], state: Option<&mut TensorSink>) -> Result<Shard> {
        let folder = if self.mesh.is_first() { self.storage.stage_shards()? } else { Default::default() };
        let (has_weights, mut weights) = (self.writers == Writers::EveryRankWithWeights, Vec::new());
        for (index, snapshot) in snapshots.iter_mut().enumerate().filter(|_| has_weights) {
            snapshot.record.ranks = Some(self.mesh.size());
            weights.extend(snapshot.files().map(|(file, it)| (index, file, std::mem::take(&mut it.shards))));
        }
        let first = snapshots.iter().position(|snapshot| snapshot.record.run.is_some()).unwrap_or(0);
        // Only rank 0's snapshots are written, and what a rank has logged may have split its own differently.
        let (folder, first) = self.mesh.broadcast((folder, first))?;
        let file = if has_weights { TENSORS_FILE } else { OPTIMIZER_FILE };
        let state = state.map(|state| (first, file, state.take_shard()));
        Ok(Shard { folder, rank: self.mesh.rank(), ranks: self.mesh.size(), weights, state })
    }

    fn start_save(&mut self, mut save: Save) -> Result<()> {
        for snapshot in &mut save.snapshots {
            snapshot.record.sequence = self.sequence;
            snapshot.record.pytorch = self.pytorch.clone();
            let Record { names, progress, .. } = &snapshot.record;
            self.saving.extend(names.iter().map(|name| (name.clone(), progress.clone())));
            self.pin(|| (snapshot.weights.clone(), snapshot.training_weights.clone()));
        }
        self.pin(|| (save.tensor_sink.clone(), save.shard.clone()));
        self.sequence = self.sequence.saturating_add(1);
        self.timeout = Arc::default();
        let (storage, timeout) = (self.storage.clone(), self.timeout.clone());
        self.spawn(move || {
            let Some(last) = save.snapshots.last_mut() else {
                return save.removals.iter().try_for_each(|name| storage.remove(name));
            };
            last.record.supersedes = std::mem::take(&mut save.removals);
            guard_own(|| save.write(storage.as_ref(), &timeout)).inspect_err(|_| storage.abort())?;
            storage.commit()
        })
    }

    /// The part of a rank other than 0.
    fn start_shard(&mut self, mut shard: Shard) -> Result<()> {
        self.pin(|| shard.clone());
        let storage = self.storage.clone();
        self.spawn(move || match guard_own(|| shard.write(storage.as_ref())) {
            // Rank 0 has given up the save and removed its folder. It has the cause, and reports that.
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        })
    }

    fn pin<T: Send + 'static>(&mut self, handles: impl FnOnce() -> T) {
        if let Some(pinned) = &mut self.pinned {
            pinned.push(Box::new(handles()));
        }
    }

    fn spawn(&mut self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name("fulmen-checkpoint".to_owned()).spawn(work);
        self.in_flight = Some(thread.map_err(Error::io("start a thread to write", &self.storage.dir()))?);
        Ok(())
    }

    /// Reports a write that has failed, without waiting for one that is still going. No collective.
    pub(crate) fn poll(&mut self) -> Result<()> {
        if self.in_flight.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join(Duration::ZERO)
        } else {
            Ok(())
        }
    }

    /// Waits for the write in flight. Rank 0 waits for the other ranks in a barrier, where it hears of their failure.
    pub(crate) fn wait(&mut self) -> Result<()> {
        if self.writers != Writers::FirstRank {
            if !self.mesh.is_first() {
                self.join(Duration::ZERO)?;
            }
            self.mesh.barrier()?;
        }
        self.join(SHARD_TIMEOUT)
    }

    /// The same with no collective, for a run that has failed.
    pub(crate) fn wait_alone(&mut self) -> Result<()> {
        self.join(SHARD_TIMEOUT_AFTER_FAILURE)
    }

    /// Waits for this rank's files however long they take, and then up to `timeout` for other ranks'.
    fn join(&mut self, timeout: Duration) -> Result<()> {
        self.timeout.get_or_init(|| timeout);
        let died = |_| Err(Error::checkpoint(&self.storage.dir(), "the thread that writes checkpoints died"));
        let written = self.in_flight.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(died));
        self.pinned.iter_mut().for_each(Vec::clear);
        self.completed.extend(self.saving.drain(..).filter(|_| written.is_ok()));
        written
    }
}
