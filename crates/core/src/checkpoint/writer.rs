//! Writes snapshots in the background, one at a time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn::store::burn_pack::{self, Scalar};
use burn::tensor::DType;

use super::listing::next_sequence;
use super::manifest::{FileInfo, Manifest, NEWEST_VERSION, write_file};
use super::names::{MODEL_FILE, RECORD_FILE, TENSORS_FILE, TRAINING_FILE};
use super::shard::Shard;
use super::{Record, Storage};
use crate::comm::Mesh;
use crate::error::{Error, Result, guard_own, refuse};
use crate::state::TensorSink;
use crate::weights::Translation;
use crate::weights::safetensors::encode;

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
}

/// A run at one step. It holds handles and not copies, so taking it costs the loop next to nothing.
struct Save {
    /// One for each set of names that have the same content.
    snapshots: Vec<Snapshot>,
    /// The state that the resumable ones share.
    tensor_sink: TensorSink,
    /// In a sharded run, this rank's optimizer state, which is then not in `tensor_sink`.
    shard: Option<Shard>,
    /// The checkpoints to remove afterwards.
    removals: Vec<String>,
}

pub(crate) struct Snapshot {
    pub(crate) record: Record,
    pub(crate) weights: Vec<burn_pack::Tensor>,
    /// The weights to resume with, if they differ from `weights`.
    pub(crate) training_weights: Option<Vec<burn_pack::Tensor>>,
}

pub(crate) struct Writer {
    storage: Arc<dyn Storage>,
    mesh: Mesh,
    writers: Writers,
    sequence: u64,
    pytorch: Translation,
    in_flight: Option<JoinHandle<Result<()>>>,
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
        if self.writers == Writers::EveryRank
            && let Some(rank) = self.mesh.gather(self.storage.is_shared())?.iter().position(|sees| !sees)
        {
            refuse!(
                "rank {rank} cannot see {}, where each rank of a sharded run writes its part of a checkpoint; \
                 put run_dir on a file system that all nodes share",
                run_dir.display()
            );
        }
        Ok(())
    }

    /// Starts to write `snapshots`, of which the resumable ones share `state`, and then to remove `removals`.
    /// Call [`wait`](Self::wait) before taking them, so that only one extra copy of the state ever exists.
    pub(crate) fn start(
        &mut self,
        snapshots: Vec<Snapshot>,
        mut state: TensorSink,
        removals: Vec<String>,
    ) -> Result<()> {
        let has_state = snapshots.iter().any(|snapshot| snapshot.record.run.is_some());
        let is_sharded = has_state && self.writers == Writers::EveryRank;
        match is_sharded.then(|| self.split_off_shard(&mut state)).transpose()? {
            shard if self.mesh.is_first() => {
                self.start_save(Save { snapshots, tensor_sink: state, shard, removals })
            }
            Some(shard) => self.start_shard(shard),
            None => Ok(()),
        }
    }

    fn split_off_shard(&self, state: &mut TensorSink) -> Result<Shard> {
        let folder = if self.mesh.is_first() { self.storage.stage_shards()? } else { Default::default() };
        let (folder, tensor_sink) = (self.mesh.broadcast(folder)?, state.take_shard());
        Ok(Shard { folder, rank: self.mesh.rank(), ranks: self.mesh.size(), tensor_sink })
    }

    fn start_save(&mut self, mut save: Save) -> Result<()> {
        for snapshot in &mut save.snapshots {
            snapshot.record.sequence = self.sequence;
            snapshot.record.pytorch = self.pytorch.clone();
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
            guard_own(|| write(storage.as_ref(), save, &timeout)).inspect_err(|_| storage.abort())?;
            storage.commit()
        })
    }

    /// The part of a rank other than 0.
    fn start_shard(&mut self, mut shard: Shard) -> Result<()> {
        self.pin(|| shard.clone());
        let storage = self.storage.clone();
        self.spawn(move || guard_own(|| shard.write(storage.as_ref())))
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
        if self.writers == Writers::EveryRank {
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
        written
    }
}

fn write(storage: &dyn Storage, save: Save, timeout: &OnceLock<Duration>) -> Result<()> {
    let Save { snapshots, tensor_sink, shard, .. } = save;
    let (mut unwritten, mut state) = (Some((tensor_sink, shard)), None);
    for (dir, snapshot) in storage.stage(snapshots.len())?.into_iter().zip(snapshots) {
        let mut manifest = Manifest::new(snapshot.version());
        let Snapshot { mut record, weights, training_weights } = snapshot;
        record.version = Some(manifest.version()).filter(|&version| version > 1);
        let no_state = record.run.is_none().then(Vec::new);
        for (file, tensors) in
            [(MODEL_FILE, Some(weights)), (TRAINING_FILE, training_weights), (TENSORS_FILE, no_state)]
        {
            if let Some(tensors) = tensors {
                manifest.list(file, write_file(storage, &dir.join(file), |out| encode(tensors, out))?);
            }
        }
        if record.run.is_some() {
            if let Some((tensor_sink, shard)) = unwritten.take() {
                state = Some(WrittenState::write(storage, &dir, tensor_sink, shard, timeout)?);
            }
            record.scalars =
                state.as_ref().expect("it is written").share_with(storage, &dir, &mut manifest)?;
        }
        let fill = |out: &mut dyn std::io::Write| Ok(serde_json::to_writer_pretty(out, &record)?);
        manifest.list(RECORD_FILE, write_file(storage, &dir.join(RECORD_FILE), fill)?);
        manifest.write(storage, &dir)?;
    }
    Ok(())
}

impl Snapshot {
    /// The oldest format version that can hold it, so that earlier releases open as much as they can.
    fn version(&self) -> u64 {
        let Self { record, weights, training_weights } = self;
        let fits_version_1 = !weights.iter().any(|tensor| matches!(tensor.dtype, DType::QFloat(_)))
            && training_weights.is_none()
            && record.omitted.is_empty()
            && record.pytorch.fits_version_1()
            && record.run.as_ref().is_none_or(|run| {
                run.unfinished.is_none() && run.gradient_sync.is_none() && run.other_ranks.is_empty()
            });
        if fits_version_1 { 1 } else { NEWEST_VERSION }
    }
}

/// The state's files, in the first checkpoint of a save that has them.
struct WrittenState {
    dir: PathBuf,
    files: Vec<(String, FileInfo)>,
    scalars: BTreeMap<String, Scalar>,
}

impl WrittenState {
    fn write(
        storage: &dyn Storage,
        dir: &Path,
        tensor_sink: TensorSink,
        shard: Option<Shard>,
        timeout: &OnceLock<Duration>,
    ) -> Result<Self> {
        let (tensors, mut scalars) = tensor_sink.unpack();
        let info = write_file(storage, &dir.join(TENSORS_FILE), |out| encode(tensors, out))?;
        let mut files = vec![(TENSORS_FILE.to_owned(), info)];
        if let Some(mut shard) = shard {
            shard.write(storage)?;
            scalars.extend(shard.collect(storage, dir, &mut files, timeout)?);
        }
        Ok(Self { dir: dir.to_owned(), files, scalars })
    }

    /// Puts the files into `dir` and its manifest, and returns the numbers for its record.
    fn share_with(
        &self,
        storage: &dyn Storage,
        dir: &Path,
        manifest: &mut Manifest,
    ) -> Result<BTreeMap<String, Scalar>> {
        for (name, info) in &self.files {
            if dir != self.dir {
                storage.copy(&self.dir.join(name), &dir.join(name))?;
            }
            manifest.list(name, info.clone());
        }
        Ok(self.scalars.clone())
    }
}
