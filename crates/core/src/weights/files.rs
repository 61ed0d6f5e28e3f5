//! Weights in Hugging Face's layout: one safetensors file, or shards with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use burn::store::burn_pack;
use serde::Deserialize;
use serde_json::json;

use super::safetensors;
use crate::error::{Error, Result};
use crate::fs::{WholeFile, file_size};

pub(crate) const MODEL_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The weights file in `folder`, or the index of its shards.
pub(crate) fn in_folder(folder: &Path) -> Option<PathBuf> {
    [MODEL_FILE, INDEX_FILE].map(|name| folder.join(name)).into_iter().find(|file| file.exists())
}

/// The tensors of a safetensors file or an index. Only the headers are read.
pub(crate) fn open(path: &Path) -> Result<Vec<burn_pack::Tensor>> {
    if path.extension().is_none_or(|extension| extension != "json") {
        return safetensors::open(path).map_err(|cause| Error::checkpoint(path, format!("{cause:#}")));
    }
    file_size(path).map_err(|reason| Error::checkpoint(path, reason))?;
    let Index { weight_map } = serde_json::from_slice(&fs::read(path).map_err(Error::io("read", path))?)
        .map_err(|cause| Error::checkpoint(path, format!("it is not an index of shards ({cause})")))?;
    let mut tensors = Vec::new();
    for name in weight_map.values().collect::<BTreeSet<_>>() {
        let shard = path.with_file_name(name);
        if shard.file_name().is_none_or(|own| own != name.as_str()) || !shard.exists() {
            let reason = format!("it lists the shard {name:?}, which is not in its folder; fetch that again");
            return Err(Error::checkpoint(path, reason));
        }
        let found =
            safetensors::open(&shard).map_err(|cause| Error::checkpoint(&shard, format!("{cause:#}")))?;
        tensors.extend(found.into_iter().filter(|tensor| weight_map.get(&tensor.name) == Some(name)));
    }
    let names: BTreeSet<_> = tensors.iter().map(|tensor| &tensor.name).collect();
    match weight_map.iter().find(|(name, _)| !names.contains(name)) {
        Some((name, shard)) => Err(Error::checkpoint(
            path,
            format!("it puts `{name}` in {shard}, which lacks it; fetch both again"),
        )),
        None => Ok(tensors),
    }
}

pub(super) fn write(tensors: Vec<burn_pack::Tensor>, path: &Path) -> Result<()> {
    let mut file = WholeFile::create(path)?;
    file.write_with(|out| safetensors::encode_for_pytorch(tensors, out))?;
    file.commit()
}

/// One file if `limit` allows it. A tensor above the limit has a shard to itself.
pub(super) fn write_shards(tensors: Vec<burn_pack::Tensor>, folder: &Path, limit: u64) -> Result<()> {
    let (mut shards, mut total, mut room) = (Vec::<Vec<_>>::new(), 0, 0);
    for tensor in tensors {
        let bytes = tensor.byte_len() as u64;
        if shards.is_empty() || bytes > room {
            shards.push(Vec::new());
            room = limit;
        }
        (total, room) = (total + bytes, room.saturating_sub(bytes));
        shards.last_mut().expect("one was added").push(tensor);
    }
    let count = shards.len();
    if count <= 1 {
        write(shards.concat(), &folder.join(MODEL_FILE))?;
        return remove_outdated(&folder.join(INDEX_FILE));
    }
    let mut weight_map = BTreeMap::new();
    for (number, shard) in (1..).zip(shards) {
        let name = format!("model-{number:05}-of-{count:05}.safetensors");
        weight_map.extend(shard.iter().map(|tensor| (tensor.name.clone(), name.clone())));
        write(shard, &folder.join(name))?;
    }
    let mut index = WholeFile::create(&folder.join(INDEX_FILE))?;
    index.write(
        format!("{:#}\n", json!({ "metadata": { "total_size": total }, "weight_map": weight_map }))
            .as_bytes(),
    )?;
    index.commit()?;
    remove_outdated(&folder.join(MODEL_FILE))
}

/// A reader might prefer what an earlier export in the other layout has left.
fn remove_outdated(path: &Path) -> Result<()> {
    if path.exists() { fs::remove_file(path).map_err(Error::io("remove", path)) } else { Ok(()) }
}
