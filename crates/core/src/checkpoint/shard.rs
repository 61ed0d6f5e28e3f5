//! The files that each rank of a sharded run writes for itself.
//!
//! The ranks write in the background, where they cannot make a collective. So each puts a small file beside its
//! shard to say that it is done, and rank 0 commits the checkpoint once it has seen them all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use burn::store::burn_pack::{self, Scalar};
use serde::{Deserialize, Serialize};

use super::Storage;
use super::manifest::{FileInfo, write_file};
use super::names::{OPTIMIZER_FILE, shard_file};
use crate::codec;
use crate::error::{Error, Result};
use crate::state::TensorSink;
use crate::weights::safetensors::encode;

/// The pause between two looks grows with the wait, since a bucket charges for each.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));

/// One rank's files of one save.
#[derive(Clone)]
pub(super) struct Shard {
    /// Where all ranks put theirs.
    pub(super) folder: PathBuf,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// A snapshot's index, one of its files, and this rank's part of that.
    pub(super) weights: Vec<(usize, &'static str, Vec<burn_pack::Tensor>)>,
    /// The same for the state that the resumable snapshots share, with the first of those.
    pub(super) state: Option<(usize, &'static str, TensorSink)>,
}

/// What one or all ranks have written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    files: Vec<StagedFile>,
    pub(super) scalars: BTreeMap<String, Scalar>,
}

#[derive(Serialize, Deserialize)]
struct StagedFile {
    snapshot: usize,
    is_state: bool,
    name: String,
    info: FileInfo,
}

fn receipt_name(rank: usize) -> String {
    format!("{rank}.receipt")
}

impl Shard {
    pub(super) fn write(&mut self, storage: &dyn Storage) -> Result<()> {
        let mut receipt = Receipt::default();
        let mut files = Vec::from_iter(
            self.weights.drain(..).map(|(index, file, tensors)| (index, false, file, tensors)),
        );
        if let Some((index, file, sink)) = self.state.take() {
            // Under `fsdp` memory is what counts.
            let (tensors, scalars) =
                if file == OPTIMIZER_FILE { sink.unpack() } else { sink.unpack_lazily() };
            files.push((index, true, file, tensors));
            receipt.scalars = scalars;
        }
        for (snapshot, is_state, file, tensors) in files {
            let name = shard_file(file, self.rank);
            let info = write_file(storage, &storage.shard_path(&self.folder, snapshot, &name), |out| {
                encode(tensors, out)
            })?;
            receipt.files.push(StagedFile { snapshot, is_state, name, info });
        }
        let receipt = codec::to_bytes(&receipt).map_err(Error::Internal)?;
        storage.put_atomically(&self.folder.join(receipt_name(self.rank)), &receipt)
    }

    /// All ranks' receipts as one. It waits for as long as it takes, until `timeout` is set.
    pub(super) fn wait_for_all(
        &self,
        storage: &dyn Storage,
        timeout: &OnceLock<Duration>,
    ) -> Result<Receipt> {
        // The sleeps are counted and no clock is read, so that the time for which the job is suspended does not count.
        let (mut waited, mut counted) = (Duration::ZERO, Duration::ZERO);
        loop {
            // NFS remembers for a minute that a name was missing, but lists a folder afresh.
            let present = storage.files_in(&self.folder).map_err(Error::io("read", &self.folder))?;
            let present = BTreeSet::from_iter(present);
            let Some(rank) = (0..self.ranks).find(|&rank| !present.contains(&receipt_name(rank))) else {
                break;
            };
            if timeout.get().is_some_and(|timeout| counted >= *timeout) {
                let reason = format!("rank {rank}'s shard never arrived, so this checkpoint was not saved");
                return Err(Error::checkpoint(&self.folder, reason));
            }
            let pause = (waited / 16).clamp(POLL_INTERVAL.0, POLL_INTERVAL.1);
            thread::sleep(pause);
            (waited, counted) = (waited + pause, counted + timeout.get().map_or(Duration::ZERO, |_| pause));
        }
        let mut all = Receipt::default();
        for path in (0..self.ranks).map(|rank| self.folder.join(receipt_name(rank))) {
            let receipt = storage.read(&path).map_err(Error::io("read", &path))?;
            let Receipt { files, scalars } =
                codec::from_bytes(&receipt).map_err(|cause| Error::checkpoint(&path, cause))?;
            all.files.extend(files);
            all.scalars.extend(scalars);
        }
        Ok(all)
    }

    /// Moves all ranks' files of one `snapshot`, or of the shared state, into `dir`, and lists them.
    pub(super) fn collect(
        &self,
        storage: &dyn Storage,
        receipt: &Receipt,
        snapshot: Option<usize>,
        dir: &Path,
    ) -> Result<Vec<(String, FileInfo)>> {
        let take = |StagedFile { snapshot, name, info, .. }: &StagedFile| {
            storage.rename(&storage.shard_path(&self.folder, *snapshot, name), &dir.join(name))?;
            Ok((name.clone(), info.clone()))
        };
        receipt
            .files
            .iter()
            .filter(|file| Some(file.snapshot).filter(|_| !file.is_state) == snapshot)
            .map(take)
            .collect()
    }
}
