//! The files that each rank of a sharded run writes for itself.
//!
//! The ranks write in the background, where they cannot make a collective. So each puts a small file beside its
//! shard to say that it is done, and rank 0 commits the checkpoint once it has seen them all.

use std::collections::BTreeMap;
use std::io::ErrorKind;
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

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One rank's files of one save.
#[derive(Clone)]
pub(super) struct Shard {
    /// Where all ranks put theirs.
    pub(super) folder: PathBuf,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// A snapshot's index, one of its files, and this rank's part of that.
    pub(super) weights: Vec<(usize, &'static str, Vec<burn_pack::Tensor>)>,
    /// The same for the state that the resumable snapshots share.
    pub(super) state: Option<(&'static str, TensorSink)>,
}

/// What one or all ranks have written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    files: Vec<StagedFile>,
    pub(super) scalars: BTreeMap<String, Scalar>,
}

#[derive(Serialize, Deserialize)]
struct StagedFile {
    /// There is none for the shared state.
    snapshot: Option<usize>,
    name: String,
    info: FileInfo,
}

fn staged_path(folder: &Path, snapshot: Option<usize>, name: &str) -> PathBuf {
    folder.join(snapshot.map_or_else(|| name.to_owned(), |index| format!("{index}-{name}")))
}

fn receipt_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("{rank}.receipt"))
}

impl Shard {
    pub(super) fn write(&mut self, storage: &dyn Storage) -> Result<()> {
        let mut receipt = Receipt::default();
        let mut files =
            Vec::from_iter(self.weights.drain(..).map(|(index, file, tensors)| (Some(index), file, tensors)));
        if let Some((file, sink)) = self.state.take() {
            // Under `fsdp` memory is what counts.
            let (tensors, scalars) =
                if file == OPTIMIZER_FILE { sink.unpack() } else { sink.unpack_lazily() };
            files.push((None, file, tensors));
            receipt.scalars = scalars;
        }
        for (snapshot, file, tensors) in files {
            let name = shard_file(file, self.rank);
            let info =
                write_file(storage, &staged_path(&self.folder, snapshot, &name), |out| encode(tensors, out))?;
            receipt.files.push(StagedFile { snapshot, name, info });
        }
        let receipt = codec::to_bytes(&receipt).map_err(Error::Internal)?;
        storage.put_atomically(&receipt_path(&self.folder, self.rank), &receipt)
    }

    /// All ranks' receipts as one. It waits for as long as it takes, until `timeout` is set.
    pub(super) fn wait_for_all(
        &self,
        storage: &dyn Storage,
        timeout: &OnceLock<Duration>,
    ) -> Result<Receipt> {
        let (mut all, mut waited) = (Receipt::default(), Duration::ZERO);
        for rank in 0..self.ranks {
            let path = receipt_path(&self.folder, rank);
            let receipt = loop {
                match storage.read(&path) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                    outcome => break outcome.map_err(Error::io("read", &path))?,
                }
                // Count the sleeps and read no clock, so that the time for which the job is suspended does not count.
                waited += timeout.get().map_or(Duration::ZERO, |_| POLL_INTERVAL);
                if timeout.get().is_some_and(|timeout| waited > *timeout) {
                    let reason =
                        format!("rank {rank}'s shard never arrived, so this checkpoint was not saved");
                    return Err(Error::checkpoint(&self.folder, reason));
                }
                thread::sleep(POLL_INTERVAL);
            };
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
        let take = |StagedFile { name, info, .. }: &StagedFile| {
            storage.rename(&staged_path(&self.folder, snapshot, name), &dir.join(name))?;
            Ok((name.clone(), info.clone()))
        };
        receipt.files.iter().filter(|file| file.snapshot == snapshot).map(take).collect()
    }
}
