//! Fetches the pretrained weights once, with curl, which knows the system's proxies and certificates.

use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, bail};

const REPOSITORY: &str = "timm/resnet18.a1_in1k";

/// The path of the weights in the user's cache.
pub(crate) fn resnet18() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache
        .context("there is no home folder to download to; give --weights")?
        .join("fulmen")
        .join(REPOSITORY);
    let file = folder.join("model.safetensors");
    if file.exists() {
        return Ok(file);
    }
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    let url = format!("{hub}/{REPOSITORY}/resolve/main/model.safetensors");
    tracing::info!("downloading {url} to {}", folder.display());
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;

    // Ranks may download side by side, and a broken download must not pass for the file.
    let partial = file.with_extension(format!("{}.partial", process::id()));
    let mut curl = Command::new("curl");
    curl.args([
        "--fail",
        "--location",
        "--silent",
        "--show-error",
        "--connect-timeout",
        "30",
        "--speed-time",
        "300",
    ]);
    let output = curl.args(["--url", &url, "--output"]).arg(&partial).output();
    let output = output.with_context(|| format!("cannot run curl; save {url} and give it as --weights"))?;
    if !output.status.success() {
        let _ = fs::remove_file(&partial);
        bail!("cannot download {url} ({}); give --weights", String::from_utf8_lossy(&output.stderr).trim());
    }
    fs::rename(&partial, &file).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(file)
}
