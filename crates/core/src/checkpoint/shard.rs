//! The optimizer state that each rank of a sharded run writes for itself.
//!
//! The ranks write in the background, where they cannot make a collective. So each puts a small file beside its
//! shard to say that it is done, and rank 0 commits the checkpoint once it has seen them all.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use burn::store::burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use super::Storage;
use super::manifest::{FileInfo, write_file};
use super::names::shard_file;
use crate::codec;
use crate::error::{Error, Result};
use crate::state::TensorSink;
use crate::weights::safetensors::encode;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(super) struct Shard {
    /// Where all ranks put their shards of this one save.
    pub(super) folder: PathBuf,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) tensor_sink: TensorSink,
}

#[derive(Serialize, Deserialize)]
struct ShardDone {
    info: FileInfo,
    scalars: BTreeMap<String, Scalar>,
}

fn done_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("{rank}.receipt"))
}

impl Shard {
    pub(super) fn write(&mut self, storage: &dyn Storage) -> Result<()> {
        let (tensors, scalars) = std::mem::take(&mut self.tensor_sink).unpack();
        let info = write_file(storage, &self.folder.join(shard_file(self.rank)), |out| encode(tensors, out))?;
        let done = codec::to_bytes(&ShardDone { info, scalars }).map_err(Error::Internal)?;
        storage.put_atomically(&done_path(&self.folder, self.rank), &done)
    }

    /// Moves every rank's file into `dir`, adds it to `files`, and returns the numbers in their state. It waits
    /// for as long as it takes, until `timeout` is set.
    pub(super) fn collect(
        &self,
        storage: &dyn Storage,
        dir: &Path,
        files: &mut Vec<(String, FileInfo)>,
        timeout: &OnceLock<Duration>,
    ) -> Result<BTreeMap<String, Scalar>> {
        let (mut all_scalars, mut waited) = (BTreeMap::new(), Duration::ZERO);
        for rank in 0..self.ranks {
            let (name, path) = (shard_file(rank), done_path(&self.folder, rank));
            let done = loop {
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
            let ShardDone { info, scalars } =
                codec::from_bytes(&done).map_err(|cause| Error::checkpoint(&path, cause))?;
            storage.rename(&self.folder.join(&name), &dir.join(&name))?;
            files.push((name, info));
            all_scalars.extend(scalars);
        }
        Ok(all_scalars)
    }
}
