//! Rank 0's part of one save: its own files, the other ranks' shards, and the manifests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use burn::store::burn_pack::Scalar;

use super::manifest::{FileInfo, Manifest, write_file};
use super::names::{RECORD_FILE, TENSORS_FILE};
use super::shard::Shard;
use super::{Snapshot, Storage};
use crate::error::Result;
use crate::state::TensorSink;
use crate::weights::safetensors::encode;

pub(super) struct Save {
    /// One for each set of names that have the same content.
    pub(super) snapshots: Vec<Snapshot>,
    /// The state that the resumable ones share.
    pub(super) tensor_sink: TensorSink,
    /// In a sharded run, what this rank writes as the others do, which is then in neither of those.
    pub(super) shard: Option<Shard>,
    /// The checkpoints to remove afterwards.
    pub(super) removals: Vec<String>,
}

/// The state's files, in the first checkpoint of a save that has them.
struct WrittenState {
    dir: PathBuf,
    files: Vec<(String, FileInfo)>,
    scalars: BTreeMap<String, Scalar>,
}

impl Save {
    /// Once `timeout` is set, it limits the wait for other ranks' shards.
    pub(super) fn write(self, storage: &dyn Storage, timeout: &OnceLock<Duration>) -> Result<()> {
        let Self { mut snapshots, mut tensor_sink, mut shard, .. } = self;
        let (dirs, mut manifests, mut state) = (storage.stage(snapshots.len())?, Vec::new(), None);
        for (dir, snapshot) in dirs.iter().zip(&mut snapshots) {
            let manifest = manifests.push_mut(Manifest::new(snapshot.version()));
            let write = |file, tensors| write_file(storage, &dir.join(file), |out| encode(tensors, out));
            for (file, weights) in snapshot.files() {
                manifest.list(file, write(file, std::mem::take(&mut weights.whole))?);
            }
            if snapshot.record.run.is_none() {
                manifest.list(TENSORS_FILE, write(TENSORS_FILE, Vec::new())?);
            } else if state.is_none() {
                let (tensors, scalars) = std::mem::take(&mut tensor_sink).unpack();
                let files = vec![(TENSORS_FILE.to_owned(), write(TENSORS_FILE, tensors)?)];
                state = Some(WrittenState { dir: dir.clone(), files, scalars });
            }
        }

        if let Some(shard) = &mut shard {
            shard.write(storage)?;
            let receipt = shard.wait_for_all(storage, timeout)?;
            for (index, (dir, manifest)) in dirs.iter().zip(&mut manifests).enumerate() {
                let files = shard.collect(storage, &receipt, Some(index), dir)?;
                files.into_iter().for_each(|(name, info)| manifest.list(&name, info));
            }
            if let Some(state) = &mut state {
                state.files.extend(shard.collect(storage, &receipt, None, &state.dir)?);
                state.scalars.extend(receipt.scalars);
            }
        }

        for ((dir, Snapshot { mut record, .. }), mut manifest) in dirs.iter().zip(snapshots).zip(manifests) {
            record.version = Some(manifest.version()).filter(|&version| version > 1);
            if let Some(state) = state.as_ref().filter(|_| record.run.is_some()) {
                state.share_with(storage, dir, &mut manifest)?;
                record.scalars.clone_from(&state.scalars);
            }
            let fill = |out: &mut dyn std::io::Write| Ok(serde_json::to_writer_pretty(out, &record)?);
            manifest.list(RECORD_FILE, write_file(storage, &dir.join(RECORD_FILE), fill)?);
            manifest.write(storage, dir)?;
        }
        Ok(())
    }
}

impl WrittenState {
    /// Puts the files into `dir` and its manifest.
    fn share_with(&self, storage: &dyn Storage, dir: &Path, manifest: &mut Manifest) -> Result<()> {
        for (name, info) in &self.files {
            if dir != self.dir {
                storage.copy(&self.dir.join(name), &dir.join(name))?;
            }
            manifest.list(name, info.clone());
        }
        Ok(())
    }
}
