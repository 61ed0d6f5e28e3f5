//! Models on the Hugging Face Hub, through the cache that Python's client also uses.

mod download;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use download::{Client, download};
use hf_hub::{HFClient, HFError};

use crate::pretrained::CONFIG_FILE;

/// One commit of a model, so that its files belong together even if the Hub's change meanwhile.
#[derive(Clone)]
pub(crate) struct Repository {
    client: Client,
    commit: String,
    snapshot: PathBuf,
    is_online: bool,
}

impl Repository {
    pub(crate) fn open(name: &str) -> Result<Self> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            id.splitn(2, '/').all(is_word) && revision.split('/').all(is_word),
            "there is no such folder, and a name on the Hub looks like `distilbert/distilgpt2`"
        );
        let builder = HFClient::builder().retry_max_attempts(3).retry_base_delay(Duration::from_millis(200));
        let hub = builder.build_sync().context("cannot set up a client for the Hub; check HF_ENDPOINT")?;
        let client = Client::new(&hub, id);

        // The configuration is fetched anew, because the client would hide that the Hub is out of reach.
        let fetched = (!is_offline()).then(|| download(&client, CONFIG_FILE, revision, true));
        let (config, is_online) = match (fetched, client.cached(CONFIG_FILE, revision)) {
            (Some(Ok(config)), _) => (config, true),
            (Some(Err(failure)), Some(config)) => {
                tracing::warn!("using the cached `{name}`: {:#}", with_remedy(failure));
                (config, false)
            }
            (Some(Err(failure)), None) => return Err(with_remedy(failure)),
            (None, cached) => (
                cached.context(
                    "it is not in the cache, and the Hub is offline; unset HF_HUB_OFFLINE for one run",
                )?,
                false,
            ),
        };
        let snapshot = config.parent().expect("a cached file is in a snapshot").to_owned();
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { client, commit, snapshot, is_online })
    }

    pub(crate) fn is_online(&self) -> bool {
        self.is_online
    }

    /// Its path in the cache, unless the model has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let cached = Some(self.snapshot.join(name)).filter(|path| Path::exists(path));
        if cached.is_some() || !self.is_online || self.client.is_known_missing(name) {
            return Ok(cached);
        }
        match download(&self.client, name, &self.commit, false) {
            Err(failure) if matches!(failure.downcast_ref(), Some(HFError::EntryNotFound { .. })) => {
                self.client.mark_missing(name);
                Ok(None)
            }
            outcome => {
                outcome.map(Some).map_err(with_remedy).with_context(|| format!("cannot download {name}"))
            }
        }
    }

    /// Whether the model has a file, which is not downloaded.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.snapshot.join(name).exists() || (self.is_online && self.client.has(name, &self.commit))
    }
}

fn is_offline() -> bool {
    let is_on = |value: String| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str());
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().any(|name| env::var(name).is_ok_and(is_on))
}

/// Replaces the client's error by one that names the fix.
fn with_remedy(failure: Error) -> Error {
    const UNKNOWN: &str = "there is no such folder, and the Hub has no such model";
    const TOKEN: &str = "set HF_TOKEN to a token that may read it";
    match failure.downcast_ref() {
        Some(HFError::AuthRequired { context } | HFError::Forbidden { context }) => match context
            .error_code
            .as_deref()
        {
            Some("GatedRepo") => anyhow!("it is gated; accept its terms on its page at the Hub, and {TOKEN}"),
            Some("RepoNotFound") => anyhow!("{UNKNOWN}; check the name, or if it is private {TOKEN}"),
            _ => anyhow!(
                "the Hub answers {}; check the name, or if it is gated or private {TOKEN}",
                context.status
            ),
        },
        Some(
            HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. },
        ) => {
            anyhow!("{UNKNOWN} with a {CONFIG_FILE}; check the name and any revision")
        }
        Some(HFError::Io(cause)) => anyhow!("cannot write to the cache ({cause}); make room, or set HF_HOME"),
        Some(_) => anyhow!(
            "the Hub is out of reach or broke off ({failure}: {}); check the network and HF_ENDPOINT and run again, \
             or give a folder",
            failure.root_cause()
        ),
        None => failure,
    }
}
