//! Text and images, which W&B keeps in files that the history refers to.

use std::fs;
use std::path::Path;

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use fulmen_core::logger::Image;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::encode::png;
use crate::files::cannot;

const HTML: &str = "media/html";
const IMAGES: &str = "media/images";

pub(super) struct Media {
    /// Relative to the segment's `files`.
    pub(super) path: String,
    /// What the history holds.
    pub(super) value: Value,
    content: Vec<u8>,
}

impl Media {
    /// W&B has no panel for plain text, so this is a page that shows the text as it is.
    pub(super) fn text(step: u64, text: &str) -> Self {
        let escaped = text.replace('&', "&amp;").replace('<', "&lt;");
        // A browser drops the line break that follows `<pre>`, which would otherwise be the text's own.
        let page = format!(
            "<!DOCTYPE html><meta charset=\"utf-8\"><pre style=\"white-space: pre-wrap\">\n{escaped}</pre>"
        );
        Self::new(HTML, step, "html", page.into(), json!({ "_type": "html-file" }))
    }

    pub(super) fn image(step: u64, image: &Image) -> Result<Self> {
        let value = json!({ "_type": "image-file", "format": "png", "width": image.width(), "height": image.height() });
        Ok(Self::new(IMAGES, step, "png", png(image)?, value))
    }

    /// The file's name has no part that a user chose, so any key is safe.
    fn new(folder: &str, step: u64, extension: &str, content: Vec<u8>, mut value: Value) -> Self {
        let hash = format!("{:x}", Sha256::digest(&content));
        let path = format!("{folder}/{step}_{}.{extension}", &hash[..20]);
        (value["path"], value["sha256"], value["size"]) = (json!(path), json!(hash), json!(content.len()));
        Self { path, value, content }
    }

    pub(super) fn save(&self, files: &Path) -> Result<()> {
        let path = files.join(&self.path);
        fs::create_dir_all(path.with_file_name("")).map_err(cannot("write", &path))?;
        Ok(WholeFile::replace(&path, &self.content)?)
    }
}

pub(super) fn remove_after(step: u64, files: &Path) -> Result<()> {
    let step_of = |path: &Path| path.file_name()?.to_str()?.split_once('_')?.0.parse::<u64>().ok();
    let entries = [HTML, IMAGES].into_iter().flat_map(|folder| fs::read_dir(files.join(folder))).flatten();
    let mut later = entries.flatten().map(|entry| entry.path()).filter(|path| step_of(path) > Some(step));
    later.try_for_each(|path| fs::remove_file(&path).map_err(cannot("remove", &path)))
}
