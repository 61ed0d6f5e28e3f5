//! One file's download: by one process at a time, with progress, and whole or not at all.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Result, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

/// Smaller files come too quickly for progress to be of use.
const LEAST_SHOWN: u64 = 10 << 20;
const BETWEEN_LINES: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Client {
    repository: HFRepositorySync<RepoTypeModel>,
    /// The model's folder in the cache.
    cache: PathBuf,
    /// The files that the Hub has said it lacks. Not every mirror lets the cache record that.
    missing: Arc<Mutex<HashSet<String>>>,
}

impl Client {
    pub(super) fn new(hub: &HFClientSync, id: &str) -> Self {
        let (owner, name) = hf_hub::split_id(id);
        let cache = hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")));
        Self { repository: hub.model(owner, name), cache, missing: Arc::default() }
    }

    pub(super) fn cached(&self, name: &str, revision: &str) -> Option<PathBuf> {
        self.repository.download_file().filename(name).revision(revision).local_files_only(true).send().ok()
    }

    pub(super) fn has(&self, name: &str, revision: &str) -> bool {
        let (repository, name, revision) = (self.repository.clone(), name.to_owned(), revision.to_owned());
        let (answer, answered) = mpsc::channel();
        thread::spawn(move || {
            answer.send(repository.file_exists().filename(&name).revision(&revision).send())
        });
        matches!(answered.recv_timeout(stall_limit()), Ok(Ok(true)))
    }

    pub(super) fn is_known_missing(&self, name: &str) -> bool {
        self.missing.lock().unwrap_or_else(PoisonError::into_inner).contains(name)
    }

    pub(super) fn mark_missing(&self, name: &str) {
        self.missing.lock().unwrap_or_else(PoisonError::into_inner).insert(name.to_owned());
    }

    /// Takes a lock of Fulmen's own. `hf-hub` gives up on its lock after seconds, and downloads again after
    /// waiting for it.
    fn lock(&self) -> io::Result<File> {
        let folder = self.cache.with_file_name(".locks").join(self.cache.file_name().unwrap_or_default());
        fs::create_dir_all(&folder)?;
        let file = File::create(folder.join("fulmen.lock"))?;
        file.lock().map(|()| file)
    }

    fn remove_partial_files(&self, since: SystemTime) {
        for entry in fs::read_dir(self.cache.join("blobs")).into_iter().flatten().flatten() {
            let is_ours = entry.metadata().and_then(|it| it.modified()).is_ok_and(|time| time >= since);
            if is_ours && entry.path().extension().is_some_and(|extension| extension == "incomplete") {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// The file's path in the cache.
pub(super) fn download(client: &Client, name: &str, revision: &str, even_if_cached: bool) -> Result<PathBuf> {
    let _lock = client.lock().map_err(HFError::Io)?;
    if let Some(path) = client.cached(name, revision).filter(|_| !even_if_cached) {
        return Ok(path);
    }
    // File times can be coarser than the clock.
    let start = SystemTime::now() - Duration::from_secs(2);
    // The client has no timeouts, so it runs on a thread that can be left behind.
    let (events, received) = mpsc::channel();
    let (repository, file, revision) = (client.repository.clone(), name.to_owned(), revision.to_owned());
    thread::spawn(move || {
        let request =
            repository.download_file().filename(file).revision(revision).force_download(even_if_cached);
        _ = events.send(Event::Finished(request.progress(Reporter(events.clone())).send()));
    });
    let path = wait_with_progress(name, &received).inspect_err(|_| client.remove_partial_files(start))?;
    verify(&path)?;
    Ok(path)
}

enum Event {
    Progress { done: u64, total: u64 },
    Finished(Result<PathBuf, HFError>),
}

struct Reporter(Sender<Event>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        _ = self.0.send(Event::Progress { done, total });
    }
}

/// How long a download may make no progress.
fn stall_limit() -> Duration {
    let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(60).into())
}

/// Shows a bar on a terminal, and otherwise a line now and then.
fn wait_with_progress(name: &str, events: &Receiver<Event>) -> Result<PathBuf> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let (mut bar, mut last_line, mut last_change) = (None, None::<Instant>, (Instant::now(), 0));
    loop {
        let (done, total) = match events.recv_timeout(stall_limit().saturating_sub(last_change.0.elapsed())) {
            Ok(Event::Finished(outcome)) => return Ok(outcome?),
            Ok(Event::Progress { done, total }) => (done, total),
            Err(RecvTimeoutError::Disconnected) => bail!("the Hub's client has failed"),
            Err(RecvTimeoutError::Timeout) => bail!(
                "the Hub has sent nothing for {:?}; check the network, or raise HF_HUB_DOWNLOAD_TIMEOUT",
                stall_limit()
            ),
        };
        if done > last_change.1 {
            last_change = (Instant::now(), done);
        }
        if total >= LEAST_SHOWN && io::stderr().is_terminal() {
            let new = || ProgressBar::new(total).with_style(style.clone()).with_message(name.to_owned());
            bar.get_or_insert_with(new).set_position(done);
        } else if total >= LEAST_SHOWN && last_line.is_none_or(|time| time.elapsed() >= BETWEEN_LINES) {
            tracing::info!("downloading {name}: {} of {}", HumanBytes(done), HumanBytes(total));
            last_line = Some(Instant::now());
        }
    }
}

/// Checks a large file against its name in the cache, which is its SHA-256.
fn verify(path: &Path) -> Result<()> {
    let blob = path.canonicalize()?;
    let expected = blob.file_name().unwrap_or_default().to_string_lossy();
    if expected.len() != 64 || !expected.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(());
    }
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(&blob)?), &mut hash)?;
    if format!("{:x}", hash.finalize()) != expected {
        fs::remove_file(path).and_then(|()| fs::remove_file(&blob))?;
        bail!(
            "it arrived with another checksum than the Hub's; run again, or check your proxy or HF_ENDPOINT"
        );
    }
    Ok(())
}
