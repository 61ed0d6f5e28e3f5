//! The optimizer state that each rank of a sharded run writes for itself.
//!
//! The ranks write in the background, where they cannot make a collective. So each leaves a receipt
//! beside its file, and rank 0 publishes the checkpoint once it has seen them all.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use burn::store::burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use super::manifest::{Listing, write_file};
use super::{TensorSink, encode};
use crate::codec;
use crate::error::{Error, Result};
use crate::fs::WholeFile;

const BETWEEN_LOOKS: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(crate) struct Shard {
    /// Where all ranks put their shards of this one save.
    pub(crate) folder: PathBuf,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) tensor_sink: TensorSink,
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    listing: Listing,
    scalars: BTreeMap<String, Scalar>,
}

pub(super) fn file_name(rank: usize) -> String {
    format!("optimizer-{rank}.safetensors")
}

pub(super) fn is_file_name(name: &str) -> bool {
    let rank = name.strip_prefix("optimizer-").and_then(|rest| rest.strip_suffix(".safetensors"));
    rank.and_then(|rank| rank.parse().ok()).is_some_and(|rank| file_name(rank) == name)
}

fn receipt_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("{rank}.receipt"))
}

impl Shard {
    pub(super) fn write(&mut self) -> Result<()> {
        let (tensors, scalars) = std::mem::take(&mut self.tensor_sink).unpack();
        let listing = write_file(&self.folder.join(file_name(self.rank)), |out| encode(tensors, out))?;
        let receipt = codec::to_bytes(&Receipt { listing, scalars }).map_err(Error::Internal)?;
        WholeFile::replace(&receipt_path(&self.folder, self.rank), &receipt)
    }

    /// Moves every rank's file into `dir`, adds it to `files`, and returns the numbers in their state. It waits
    /// for as long as it takes, until `timeout` is set.
    pub(super) fn collect(
        &self,
        dir: &Path,
        files: &mut Vec<(String, Listing)>,
        timeout: &OnceLock<Duration>,
    ) -> Result<BTreeMap<String, Scalar>> {
        let (mut all_scalars, mut waited) = (BTreeMap::new(), Duration::ZERO);
        for rank in 0..self.ranks {
            let (name, path) = (file_name(rank), receipt_path(&self.folder, rank));
            while !path.exists() {
                // Pauses are counted and no clock is read, because the whole job may be suspended.
                waited += timeout.get().map_or(Duration::ZERO, |_| BETWEEN_LOOKS);
                if timeout.get().is_some_and(|timeout| waited > *timeout) {
                    let reason =
                        format!("rank {rank}'s shard never arrived, so this checkpoint was not saved");
                    return Err(Error::checkpoint(&self.folder, reason));
                }
                thread::sleep(BETWEEN_LOOKS);
            }
            let receipt = fs::read(&path).map_err(Error::io("read", &path))?;
            let Receipt { listing, scalars } =
                codec::from_bytes(&receipt).map_err(|cause| Error::checkpoint(&path, cause))?;
            let target = dir.join(&name);
            fs::rename(self.folder.join(&name), &target).map_err(Error::io("write", &target))?;
            files.push((name, listing));
            all_scalars.extend(scalars);
        }
        Ok(all_scalars)
    }
}
