//! Gives the other ranks the checkpoint that rank 0 has opened.

use std::path::PathBuf;

use burn::store::burn_pack;

use super::manifest::{Files, OpenFile, open_listed};
use super::names::{MODEL_FILE, OPTIMIZER_FILE, RECORD_FILE, TENSORS_FILE, TRAINING_FILE, shard_file};
use super::{Checkpoint, Snapshot, storage_around, take_joined};
use crate::comm::Mesh;
use crate::error::{Error, Result};
use crate::state::TensorSink;
use crate::weights::Pieces;
use crate::weights::safetensors::{decode, encode};

impl Checkpoint {
    /// Ranks that hold the whole model are sent it, and need not see rank 0's file system. Ranks that `take_shards`
    /// open the files themselves, and read only their part. A collective.
    pub(crate) fn share(mut own: Option<Self>, mesh: &Mesh, take_shards: bool) -> Result<Option<Self>> {
        if mesh.is_alone() || mesh.is_joining() {
            return Ok(own);
        }
        let listing = own.as_ref().map(|own| (own.path.clone(), own.weights_file == TRAINING_FILE));
        let Some((path, is_for_training)) = mesh.broadcast(listing)? else { return Ok(None) };
        let mut record = own.as_mut().map(|own| own.read_file(RECORD_FILE)).transpose()?.unwrap_or_default();
        mesh.broadcast_bytes(&mut record)?;
        let mut checkpoint = match own {
            Some(own) => own,
            None if take_shards => Self::reopen(path, &record, mesh.rank())?,
            None => Self::from_files(
                &path,
                Files::from([(RECORD_FILE.to_owned(), OpenFile::received(path.clone(), record))]),
            )?,
        };
        if is_for_training {
            checkpoint.weights_file = TRAINING_FILE;
        }
        if !take_shards {
            checkpoint.broadcast(checkpoint.weights_file, mesh)?;
            checkpoint.broadcast(TENSORS_FILE, mesh)?;
        }
        Ok(Some(checkpoint))
    }

    /// Sends rank 0's `state` to the ranks that are joining, and returns it to them. No file is read or written.
    pub(crate) fn hand_over(state: Option<(Snapshot, TensorSink)>, mesh: &Mesh) -> Result<Option<Self>> {
        let (path, mut files) = (PathBuf::from("the state of rank 0"), Files::new());
        let mut contents = <[Vec<u8>; 3]>::default();
        if let Some((Snapshot { mut record, weights, .. }, sink)) = state {
            let ([record_bytes, model, state], (tensors, scalars)) = (contents.each_mut(), sink.unpack());
            record.scalars = scalars;
            let encoded = encode(weights.whole, model).and_then(|()| encode(tensors, state));
            encoded
                .and_then(|()| Ok(serde_json::to_writer(record_bytes, &record)?))
                .map_err(Error::io("read", &path))?;
        }
        for (name, mut bytes) in [RECORD_FILE, MODEL_FILE, TENSORS_FILE].into_iter().zip(contents) {
            mesh.hand_over_bytes(&mut bytes)?;
            files.extend(
                mesh.is_joining().then(|| (name.to_owned(), OpenFile::received(path.clone(), bytes))),
            );
        }
        mesh.is_joining().then(|| Self::from_files(&path, files)).transpose()
    }

    /// Rank 0 has verified the files, so it is enough to see that these are of the same save.
    fn reopen(path: PathBuf, record: &[u8], rank: usize) -> Result<Self> {
        let open = || Self::from_files(&path, open_listed(storage_around(&path)?.0.as_ref(), &path)?.1);
        let fault = match open().and_then(|mut own| Ok((own.read_file(RECORD_FILE)?, own))) {
            Ok((found, own)) if found == record => return Ok(own),
            Ok(_) => "sees another save here than rank 0".to_owned(),
            Err(error) => format!("cannot open it ({error})"),
        };
        let fix =
            "under `fsdp` each rank reads its own part, so put it on a file system that all nodes share";
        Err(Error::checkpoint(&path, format!("rank {rank} {fault}; {fix}")))
    }

    /// Sends `file`, with its shards joined.
    fn broadcast(&mut self, file: &str, mesh: &Mesh) -> Result<()> {
        let mut bytes = Vec::new();
        if mesh.is_first() && self.record.ranks.is_some() {
            let joined = take_joined(&mut self.files, &self.path, file)?;
            encode(joined.values().map(Pieces::whole).collect(), &mut bytes)
                .map_err(Error::io("read", &self.path))?;
        } else if mesh.is_first() {
            bytes = self.read_file(file)?;
        }
        mesh.broadcast_bytes(&mut bytes)?;
        self.files.insert(file.to_owned(), OpenFile::received(self.path.join(file), bytes));
        Ok(())
    }

    /// The optimizer state that `rank` of a `sharded` run saved, which rank 0 reads for all. A collective.
    pub(crate) fn shard(&mut self, rank: usize, mesh: &Mesh) -> Result<Vec<burn_pack::Tensor>> {
        let name = shard_file(OPTIMIZER_FILE, rank);
        let mut bytes = if mesh.is_first() { self.read_file(&name)? } else { Vec::new() };
        mesh.broadcast_bytes(&mut bytes)?;
        decode(bytes).map_err(|cause| Error::checkpoint(&self.path.join(name), cause))
    }

    fn read_file(&mut self, name: &str) -> Result<Vec<u8>> {
        let unlisted = self.unlisted(name);
        self.files.get_mut(name).ok_or(unlisted)?.read()
    }
}
