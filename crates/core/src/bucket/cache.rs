//! Keeps weights from a bucket on the local disk, where all ranks and later runs of a host share them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use sha2::{Digest, Sha256};

use super::{Address, Listed, ObjectReader, if_found};
use crate::error::{Error, Result};
use crate::fs::WholeFile;

/// What a model's folder needs. Its weights in other formats are as large again.
const EXTENSIONS: [&str; 5] = [".safetensors", ".json", ".txt", ".model", ".jinja"];

/// `path` itself if it is local, and otherwise a copy of that file or of that model's folder. An index of shards
/// comes with its folder.
pub fn local_copy(path: &Path) -> Result<PathBuf> {
    let Some(address) = Address::parse(path)? else { return Ok(path.to_owned()) };
    let (parent, name) = address.split_last();
    let found = if_found(address.bucket.head(&address.key)).map_err(address.failed("read"))?;
    // Some stores show a folder as an empty object.
    match found.filter(|&(size, _)| size > 0) {
        Some(_) if name.ends_with(".index.json") => Ok(fetch_model(&parent)?.join(name)),
        Some((size, version)) => {
            Ok(fetch(&parent, &[Listed { key: name.to_owned(), size, version }])?.join(name))
        }
        None => fetch_model(&address),
    }
}

fn fetch_model(folder: &Address) -> Result<PathBuf> {
    let mut files = folder.list()?;
    files.retain(|file| !file.key.contains('/') && EXTENSIONS.iter().any(|it| file.key.ends_with(it)));
    if files.is_empty() {
        return Err(Error::checkpoint(
            &folder.path(),
            "there is no such object, and no model directly below it",
        ));
    }
    fetch(folder, &files)
}

fn fetch(folder: &Address, files: &[Listed]) -> Result<PathBuf> {
    let mut identity = Sha256::new_with_prefix(folder.path().as_os_str().as_encoded_bytes());
    files.iter().for_each(|file| identity.update(format!("{:?}", (&file.key, file.size, &file.version))));
    let home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = home.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_else(env::temp_dir);
    let copy = home.join(format!("fulmen/objects/{:.32x}", identity.finalize()));

    fs::create_dir_all(&copy).map_err(Error::io("create", &copy))?;
    let lock = File::create(copy.with_extension("lock")).map_err(Error::io("write to", &copy))?;
    // Where there are no locks, two processes only download the same twice.
    _ = lock.lock();
    for Listed { key, size, .. } in files.iter().filter(|file| !copy.join(&file.key).exists()) {
        let mut file = WholeFile::create(&copy.join(key))?;
        file.write_with(|out| io::copy(&mut ObjectReader::new(folder.join(key), *size), out).map(drop))?;
        file.commit()?;
    }
    Ok(copy)
}
