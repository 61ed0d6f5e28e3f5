//! Writes snapshots in the background, one at a time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn::store::burn_pack::{self, Scalar};
use burn::tensor::DType;

use super::manifest::{Listing, Manifest, NEWEST_VERSION, write_file};
use super::publish::share_file;
use super::{
    MODEL_FILE, RECORD_FILE, Record, Shard, Store, TENSORS_FILE, TRAINING_FILE, TensorSink, Translation,
    encode,
};
use crate::error::{Error, Result, guard_own};

/// A run at one step. It holds handles and not copies, so taking it costs the loop next to nothing.
pub(crate) struct Save {
    /// One for each set of names that have the same content.
    pub(crate) snapshots: Vec<Snapshot>,
    /// The state that the resumable ones share.
    pub(crate) tensor_sink: TensorSink,
    /// In a sharded run, this rank's optimizer state, which is then not in `tensor_sink`.
    pub(crate) shard: Option<Shard>,
    /// The checkpoints to remove afterwards.
    pub(crate) removals: Vec<String>,
}

pub(crate) struct Snapshot {
    pub(crate) record: Record,
    pub(crate) weights: Vec<burn_pack::Tensor>,
    /// Those to resume with, if they are others.
    pub(crate) training_weights: Option<Vec<burn_pack::Tensor>>,
}

pub(crate) struct Writer {
    pub(crate) store: Store,
    sequence: u64,
    pytorch: Translation,
    in_flight: Option<JoinHandle<Result<()>>>,
    /// How much longer the write in flight may wait for other ranks' shards.
    timeout: Arc<OnceLock<Duration>>,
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
            timeout: Arc::default(),
            pinned,
        }
    }

    /// Counts this run's saves on from those of `store`, whose checkpoints it may inherit.
    pub(crate) fn follow(&mut self, store: &Store) {
        self.sequence = self.sequence.max(store.next_sequence());
    }

    /// Call [`wait`](Self::wait) before taking the save, so that only one extra copy of the state ever exists.
    pub(crate) fn start(&mut self, mut save: Save) -> Result<()> {
        for snapshot in &mut save.snapshots {
            snapshot.record.sequence = self.sequence;
            snapshot.record.pytorch = self.pytorch.clone();
            self.pin(|| (snapshot.weights.clone(), snapshot.training_weights.clone()));
        }
        self.pin(|| (save.tensor_sink.clone(), save.shard.clone()));
        self.sequence = self.sequence.saturating_add(1);
        self.timeout = Arc::default();
        let (store, timeout) = (self.store.clone(), self.timeout.clone());
        self.spawn(move || {
            let Some(last) = save.snapshots.last_mut() else {
                return save.removals.iter().try_for_each(|name| store.remove(name));
            };
            last.record.supersedes = std::mem::take(&mut save.removals);
            guard_own(|| write(&store, save, &timeout)).inspect_err(|_| store.abandon())?;
            store.publish()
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

    /// Waits for this rank's files however long they take, and then up to `timeout` for other ranks'.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.timeout.get_or_init(|| timeout);
        let died = |_| Err(Error::checkpoint(self.store.dir(), "the thread that writes checkpoints died"));
        let written = self.in_flight.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(died));
        self.pinned.iter_mut().for_each(Vec::clear);
        written
    }
}

fn write(store: &Store, save: Save, timeout: &OnceLock<Duration>) -> Result<()> {
    let Save { snapshots, tensor_sink, shard, .. } = save;
    let (mut unwritten, mut state) = (Some((tensor_sink, shard)), None);
    for (dir, snapshot) in store.stage(snapshots.len())?.into_iter().zip(snapshots) {
        let mut manifest = Manifest::new(snapshot.version());
        let Snapshot { mut record, weights, training_weights } = snapshot;
        record.version = Some(manifest.version()).filter(|&version| version > 1);
        let no_state = record.run.is_none().then(Vec::new);
        for (file, tensors) in
            [(MODEL_FILE, Some(weights)), (TRAINING_FILE, training_weights), (TENSORS_FILE, no_state)]
        {
            store.require_lock()?;
            tensors.map_or(Ok(()), |tensors| manifest.add(&dir, file, |out| encode(tensors, out)))?;
        }
        if record.run.is_some() {
            if let Some((tensor_sink, shard)) = unwritten.take() {
                state = Some(WrittenState::write(&dir, tensor_sink, shard, timeout)?);
            }
            record.scalars = state.as_ref().expect("it is written").share_with(&dir, &mut manifest)?;
        }
        store.require_lock()?;
        manifest.add(&dir, RECORD_FILE, |out| Ok(serde_json::to_writer_pretty(out, &record)?))?;
        manifest.write(&dir)?;
    }
    Ok(())
}

impl Snapshot {
    /// The oldest that can hold it, so that earlier releases open what they can.
    fn version(&self) -> u64 {
        let Self { record, weights, training_weights } = self;
        let fits_version_1 = !weights.iter().any(|tensor| matches!(tensor.dtype, DType::QFloat(_)))
            && training_weights.is_none()
            && record.omitted.is_empty()
            && record.pytorch.fits_version_1()
            && record.run.as_ref().is_none_or(|run| run.unfinished.is_none());
        if fits_version_1 { 1 } else { NEWEST_VERSION }
    }
}

/// The state's files, in the first checkpoint of a save that has them.
struct WrittenState {
    dir: PathBuf,
    files: Vec<(String, Listing)>,
    scalars: BTreeMap<String, Scalar>,
}

impl WrittenState {
    fn write(
        dir: &Path,
        tensor_sink: TensorSink,
        shard: Option<Shard>,
        timeout: &OnceLock<Duration>,
    ) -> Result<Self> {
        let (tensors, mut scalars) = tensor_sink.unpack();
        let listing = write_file(&dir.join(TENSORS_FILE), |out| encode(tensors, out))?;
        let mut files = vec![(TENSORS_FILE.to_owned(), listing)];
        if let Some(mut shard) = shard {
            shard.write()?;
            scalars.extend(shard.collect(dir, &mut files, timeout)?);
        }
        Ok(Self { dir: dir.to_owned(), files, scalars })
    }

    /// Puts the files into `dir` and its manifest, and returns the numbers for its record.
    fn share_with(&self, dir: &Path, manifest: &mut Manifest) -> Result<BTreeMap<String, Scalar>> {
        for (name, listing) in &self.files {
            if dir != self.dir {
                share_file(&self.dir.join(name), &dir.join(name))?;
            }
            manifest.list(name.clone(), listing.clone());
        }
        Ok(self.scalars.clone())
    }
}
