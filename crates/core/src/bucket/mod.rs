//! Objects in S3, Google Cloud Storage and Azure, at paths such as `s3://BUCKET/KEY`.

mod cache;
#[cfg(feature = "object-store")]
mod client;
mod reader;
#[cfg(feature = "object-store")]
mod secrets;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use cache::local_copy;
pub(crate) use reader::ObjectReader;

use crate::error::{Error, Result, refuse};
use crate::fs::{SCHEMES, split_address};

/// One bucket. Each call retries an outage, and then fails with [`io::ErrorKind::TimedOut`].
pub(crate) trait Bucket: Send + Sync + RefUnwindSafe {
    fn read(&self, key: &str) -> io::Result<(Vec<u8>, Version)>;
    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Vec<Vec<u8>>>;
    /// The object's size and version.
    fn head(&self, key: &str) -> io::Result<(u64, Version)>;
    /// Fails with [`io::ErrorKind::AlreadyExists`] unless the object is as `expected`, or absent for `None`. A
    /// write whose answer was lost may fail so against itself.
    fn swap(&self, key: &str, content: &[u8], expected: Option<&Version>) -> io::Result<Version>;
    /// The object appears whole or not at all.
    fn upload(&self, key: &str, file: &File) -> io::Result<()>;
    /// The objects at any depth below `prefix`, with their keys from there on.
    fn list(&self, prefix: &str) -> io::Result<Vec<Listed>>;
    /// It is not retried, since a refusal to delete looks like an outage.
    fn delete(&self, keys: &[String]) -> io::Result<()>;
}

/// Stores differ in which of the two they compare.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Version {
    e_tag: Option<String>,
    generation: Option<String>,
}

pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) size: u64,
    pub(crate) version: Version,
}

/// An object, or a prefix that stands for a folder.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) bucket: Arc<dyn Bucket>,
    /// The scheme and the bucket.
    root: String,
    pub(crate) key: String,
}

impl Address {
    /// There is none for a local path. No request is made.
    pub(crate) fn parse(path: &Path) -> Result<Option<Self>> {
        let Some((scheme, rest)) = split_address(path) else { return Ok(None) };
        // The message must not repeat what may be a credential.
        if rest.contains('?')
            || rest.trim_start_matches('/').split('/').next().is_some_and(|it| it.contains(['@', ':']))
        {
            refuse!(
                "an address is {scheme}://BUCKET/PATH, with no `@` or `?`; credentials go in the environment"
            );
        }
        let shown = path.display();
        if !SCHEMES.contains(&scheme.as_str()) {
            refuse!("{shown} is not a path, and Fulmen knows only the addresses s3://, gs:// and az://");
        }
        let mut parts = rest.split('/').filter(|part| !part.is_empty());
        let is_odd = |part: &str| matches!(part, "." | "..") || part.contains(char::is_control);
        let (Some(name), true, false) = (parts.next(), rest.starts_with('/'), rest.split('/').any(is_odd))
        else {
            refuse!("{shown} is not an address; write {scheme}://BUCKET/PATH, with no `.` or `..` in it");
        };
        let (root, key) = (format!("{scheme}://{name}"), Vec::from_iter(parts).join("/"));
        let bucket = cfg_select! {
            feature = "object-store" => { client::connect(&scheme, name) }
            _ => { Err(Error::Config(format!("{shown} is in an object store; turn on the cargo feature `object-store`"))) }
        };
        Ok(Some(Self { bucket: bucket?, root, key }))
    }

    pub(crate) fn join(&self, name: &str) -> Self {
        Self { key: self.key_of(name), ..self.clone() }
    }

    pub(crate) fn key_of(&self, name: &str) -> String {
        if self.key.is_empty() { name.to_owned() } else { format!("{}/{name}", self.key) }
    }

    /// The folder that it is in, and its name there.
    pub(crate) fn split_last(&self) -> (Self, &str) {
        let (folder, name) = self.key.rsplit_once('/').unwrap_or(("", &self.key));
        (Self { key: folder.to_owned(), ..self.clone() }, name)
    }

    pub(crate) fn path(&self) -> PathBuf {
        format!("{}/{}", self.root, self.key).into()
    }

    pub(crate) fn list(&self) -> Result<Vec<Listed>> {
        self.bucket.list(&self.key).map_err(self.failed("list"))
    }

    /// `keys` are from the bucket's root. What stays only takes space.
    pub(crate) fn delete_or_warn(&self, keys: &[String]) {
        if let Some(Err(cause)) = (!keys.is_empty()).then(|| self.bucket.delete(keys)) {
            tracing::warn!("cannot remove old files from {}: {cause}", self.path().display());
        }
    }

    pub(crate) fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, path: self.path(), cause }
    }
}

pub(crate) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result
        .map(Some)
        .or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(cause) })
}

/// The time that the variable `name` gives in seconds.
pub(crate) fn seconds_in(name: &str, default: u64) -> Result<Duration> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(Duration::from_secs(default));
    };
    match value.to_string_lossy().trim().parse() {
        Ok(seconds @ 0.1..=86400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => refuse!("{name}={value:?} is not valid; give a number of seconds from 0.1 to 86400"),
    }
}
