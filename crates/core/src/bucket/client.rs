//! A [`Bucket`] through the `object_store` crate.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path as Key;
use object_store::{
    ClientConfigKey, Error as StoreError, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    UpdateVersion,
};
use tokio::runtime::Runtime;
use tracing::subscriber::{NoSubscriber, with_default};

use super::secrets::scrub;
use super::{Bucket, Listed, Version, seconds_in};
use crate::error::{Error, Result};

const PATIENCE_VARIABLE: &str = "FULMEN_STORE_TIMEOUT";
const SMALLEST_PART: u64 = 8 << 20;
/// S3 allows 10,000.
const MOST_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 4;
/// How often one upload may start again after it had got under way.
const MOST_OUTAGES: usize = 5;

struct Client {
    name: String,
    store: AssertUnwindSafe<Box<dyn ObjectStore>>,
    runtime: AssertUnwindSafe<Runtime>,
    /// How long an outage is retried.
    patience: Duration,
}

/// A process keeps one client for each bucket, with its connections and its credentials.
pub(super) fn connect(scheme: &str, bucket: &str) -> Result<Arc<dyn Bucket>> {
    static CLIENTS: Mutex<BTreeMap<String, Arc<Client>>> = Mutex::new(BTreeMap::new());
    let (name, mut clients) =
        (format!("{scheme}://{bucket}"), CLIENTS.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(client) = clients.get(&name) {
        return Ok(client.clone());
    }
    let patience = seconds_in(PATIENCE_VARIABLE, 120)?;
    let refusal = |cause: io::Error| Error::Config(format!("cannot set up a client for {name}: {cause}"));
    let store = open_store(scheme, bucket, patience).map_err(|cause| refusal(convert(cause)))?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        runtime.worker_threads(1).thread_name("fulmen-store").enable_all().build().map_err(refusal)?;
    let (store, runtime) = (AssertUnwindSafe(store), AssertUnwindSafe(runtime));
    Ok(clients.entry(name.clone()).or_insert(Arc::new(Client { name, store, runtime, patience })).clone())
}

fn open_store(scheme: &str, bucket: &str, patience: Duration) -> object_store::Result<Box<dyn ObjectStore>> {
    // These retries are for one part among many. `Client::request` outlasts an outage.
    let retry = RetryConfig { max_retries: 2, retry_timeout: patience / 4, ..RetryConfig::default() };
    // Plain HTTP is used only for an endpoint that the user has written so.
    let settings =
        [(ClientConfigKey::AllowHttp, "true".to_owned()), (ClientConfigKey::Timeout, timeout(patience))];
    macro_rules! build {
        ($builder:ty, $key:ident) => {{
            let builder = <$builder>::from_env().with_url(format!("{scheme}://{bucket}")).with_retry(retry);
            let builder = settings
                .into_iter()
                .fold(builder, |it, (key, value)| it.with_config($key::Client(key), value));
            Box::new(builder.build()?)
        }};
    }
    Ok(match scheme {
        "s3" => build!(AmazonS3Builder, AmazonS3ConfigKey),
        "gs" => build!(GoogleCloudStorageBuilder, GoogleConfigKey),
        _ => build!(MicrosoftAzureBuilder, AzureConfigKey),
    })
}

fn timeout(patience: Duration) -> String {
    format!("{}ms", (patience / 2).max(Duration::from_secs(2)).as_millis())
}

/// What may pass by itself becomes `TimedOut`.
fn convert(error: StoreError) -> io::Error {
    let (kind, fix) = match error {
        StoreError::NotFound { .. } => (ErrorKind::NotFound, ""),
        StoreError::AlreadyExists { .. } | StoreError::Precondition { .. } => (ErrorKind::AlreadyExists, ""),
        StoreError::PermissionDenied { .. } | StoreError::Unauthenticated { .. } => {
            (ErrorKind::PermissionDenied, "; check the credentials in the environment")
        }
        StoreError::Generic { .. } => (ErrorKind::TimedOut, ""),
        _ => (ErrorKind::Other, ""),
    };
    let (mut message, root) =
        (error.to_string(), std::iter::successors(error.source(), |it| (*it).source()).last());
    if let Some(root) = root.map(ToString::to_string).filter(|root| !message.contains(root)) {
        message = format!("{message}: {root}");
    }
    io::Error::new(kind, scrub(&message) + fix)
}

fn version(meta: &ObjectMeta) -> Version {
    Version { e_tag: meta.e_tag.clone(), generation: meta.version.clone() }
}

fn parse(key: &str) -> io::Result<Key> {
    Key::parse(key).map_err(|cause| io::Error::new(ErrorKind::InvalidInput, cause))
}

impl Client {
    /// On a thread of its own, since the caller's may belong to another runtime. The crate's own diagnostics are
    /// dropped, since nothing scrubs them.
    fn once<T: Send>(&self, attempt: &(impl AsyncFn() -> T + Sync)) -> T {
        let run = || with_default(NoSubscriber::default(), || self.runtime.block_on(attempt()));
        thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn request<T: Send>(&self, attempt: impl AsyncFn() -> io::Result<T> + Sync) -> io::Result<T> {
        self.long_request(&AtomicBool::new(false), attempt)
    }

    /// An attempt that sets `has_advanced` shows that an earlier outage was over.
    fn long_request<T: Send>(
        &self,
        has_advanced: &AtomicBool,
        attempt: impl AsyncFn() -> io::Result<T> + Sync,
    ) -> io::Result<T> {
        let (mut first_failure, mut outages, patience) = (None::<Instant>, 0..MOST_OUTAGES, self.patience);
        loop {
            let cause = match self.once(&attempt) {
                Err(cause) if cause.kind() == ErrorKind::TimedOut => cause,
                outcome => return outcome,
            };
            first_failure.take_if(|_| has_advanced.swap(false, Relaxed) && outages.next().is_some());
            if first_failure.is_none() {
                tracing::warn!(
                    "{} has failed a request, which is retried for {patience:?}: {cause}",
                    self.name
                );
            }
            let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
            if waited >= patience {
                let cause =
                    format!("the store has failed for {patience:?}, which {PATIENCE_VARIABLE} sets: {cause}");
                return Err(io::Error::new(ErrorKind::TimedOut, cause));
            }
            thread::sleep((waited / 4).clamp(Duration::from_millis(100), Duration::from_secs(5)));
        }
    }

    async fn upload_in_parts(
        &self,
        key: &Key,
        file: &File,
        size: u64,
        has_advanced: &AtomicBool,
    ) -> io::Result<()> {
        let part_size = size.div_ceil(MOST_PARTS).max(SMALLEST_PART);
        let mut upload = self.store.put_multipart(key).await.map_err(convert)?;
        let parts = stream::iter(0..size.div_ceil(part_size)).map(|_| {
            let part = read_next(file, part_size).map(|part| upload.put_part(part.into()));
            async { part?.await.map(|()| has_advanced.store(true, Relaxed)).map_err(convert) }
        });
        let sent = parts.buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await;
        let done = async {
            sent?;
            upload.complete().await.map(drop).map_err(convert)
        }
        .await;
        if done.is_err() {
            _ = upload.abort().await;
        }
        // A server that has restarted no longer knows the upload.
        done.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => io::Error::new(ErrorKind::TimedOut, cause),
            _ => cause,
        })
    }
}

fn read_next(file: &File, bytes: u64) -> io::Result<Vec<u8>> {
    let mut part = Vec::with_capacity(bytes as usize);
    file.take(bytes).read_to_end(&mut part).map(|_| part)
}

impl Bucket for Client {
    fn read(&self, key: &str) -> io::Result<(Vec<u8>, Version)> {
        let key = parse(key)?;
        self.request(async || {
            let found = self.store.get(&key).await.map_err(convert)?;
            let version = version(&found.meta);
            Ok((found.bytes().await.map_err(convert)?.into(), version))
        })
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Vec<Vec<u8>>> {
        let key = parse(key)?;
        let parts = self.request(async || {
            try_join_all(ranges.iter().map(|range| self.store.get_range(&key, range.clone())))
                .await
                .map_err(convert)
        })?;
        Ok(parts.into_iter().map(Into::into).collect())
    }

    fn head(&self, key: &str) -> io::Result<(u64, Version)> {
        let key = parse(key)?;
        let found = self.request(async || self.store.head(&key).await.map_err(convert))?;
        Ok((found.size, version(&found)))
    }

    fn swap(&self, key: &str, content: &[u8], expected: Option<&Version>) -> io::Result<Version> {
        let update =
            |Version { e_tag, generation }| PutMode::Update(UpdateVersion { e_tag, version: generation });
        let (key, mode) = (parse(key)?, expected.cloned().map_or(PutMode::Create, update));
        let written = self.request(async || {
            self.store.put_opts(&key, content.to_vec().into(), mode.clone().into()).await.map_err(convert)
        })?;
        Ok(Version { e_tag: written.e_tag, generation: written.version })
    }

    fn upload(&self, key: &str, file: &File) -> io::Result<()> {
        let (key, size) = (parse(key)?, file.metadata()?.len());
        let has_advanced = AtomicBool::new(false);
        self.long_request(&has_advanced, async || {
            { file }.rewind()?;
            if size > SMALLEST_PART {
                return self.upload_in_parts(&key, file, size, &has_advanced).await;
            }
            self.store.put(&key, read_next(file, size)?.into()).await.map(drop).map_err(convert)
        })
    }

    fn list(&self, prefix: &str) -> io::Result<Vec<Listed>> {
        let folder = parse(prefix)?;
        let all: Vec<_> =
            self.request(async || self.store.list(Some(&folder)).try_collect().await.map_err(convert))?;
        let listed = |meta: ObjectMeta| {
            let key = meta.location.as_ref().strip_prefix(prefix)?.trim_start_matches('/').to_owned();
            (!key.is_empty()).then(|| Listed { key, size: meta.size, version: version(&meta) })
        };
        Ok(all.into_iter().filter_map(listed).collect())
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        let keys = keys.iter().map(|key| parse(key)).collect::<io::Result<Vec<_>>>()?;
        self.once(&async || {
            let outcomes = self.store.delete_stream(stream::iter(keys.clone()).map(Ok).boxed());
            outcomes.map(|outcome| super::if_found(outcome.map_err(convert)).map(drop)).try_collect().await
        })
    }
}
