//! A folder with a subfolder of images for each class.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fulmen_core::data::Source;
use fulmen_core::internal::suggest;
use image::RgbImage;
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;

use super::decode;
use crate::Error;
use crate::files::folder::{files_in, is_clutter, require_local};
use crate::files::{in_file, short_hash};

/// A folder with a subfolder for each class, which holds its JPEG, PNG, WebP and BMP files at any depth.
pub struct ImageFolder {
    classes: Vec<String>,
    images: Arc<[(PathBuf, usize)]>,
    fingerprint: String,
}

impl ImageFolder {
    /// Lists the images. The classes are numbered in the order of their names, as in torchvision.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::list(folder.as_ref(), None)
    }

    /// The same with the numbers of another folder's `classes`, as a validation folder needs if it lacks some.
    pub fn with_classes(folder: impl AsRef<Path>, classes: &[String]) -> Result<Self, Error> {
        Self::list(folder.as_ref(), Some(classes))
    }

    fn list(folder: &Path, given: Option<&[String]>) -> Result<Self, Error> {
        let found = subfolders(folder).map_err(in_file(folder.display()))?;
        let classes =
            given.map_or_else(|| found.iter().map(|(name, _)| name.clone()).collect(), <[_]>::to_vec);
        let (mut images, mut hasher) = (Vec::new(), Sha256::new());
        for (name, path) in &found {
            let mut add = || {
                let known = || suggest(name, classes.iter().map(String::as_str));
                let class = classes.iter().position(|class| class == name);
                let class = class.with_context(|| format!("there is no class `{name}`; {}", known()))?;
                for image in files_in(path, decode::ENDINGS)? {
                    let file = image.file_name().unwrap_or_default().to_string_lossy();
                    hasher.update(format!(
                        "{class} {} {}\n",
                        String::from_iter(file.nfc()),
                        image.metadata()?.len()
                    ));
                    images.push((image, class));
                }
                Ok(())
            };
            add().map_err(in_file(path.display()))?;
        }
        let fingerprint = format!("{} images with hash {}", images.len(), short_hash(hasher));
        Ok(Self { classes, images: images.into(), fingerprint })
    }

    /// What the labels stand for.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Each image with its class. An image is [decoded](super::decode_image) when it is loaded. The
    /// [fingerprint](Source::fingerprint) is of the files' names, sizes and classes.
    pub fn source(&self) -> Source<(RgbImage, usize)> {
        let images = self.images.clone();
        let load = move |index: usize| {
            let (path, class) = &images[index];
            Ok((decode::read(path).with_context(|| path.display().to_string())?, *class))
        };
        Source::from_fn(self.images.len(), load).fingerprint(&self.fingerprint)
    }
}

/// By name, in the form of Unicode that does not depend on the system that wrote it.
fn subfolders(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    require_local(folder)?;
    let (mut found, mut loose) = (Vec::new(), 0);
    for entry in folder.read_dir().context("cannot list it")? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if is_clutter(&name) {
            continue;
        }
        let name = String::from_iter(name.to_string_lossy().nfc());
        if path.metadata().with_context(|| format!("cannot open `{name}`"))?.is_dir() {
            found.push((name, path));
        } else {
            loose += usize::from(decode::ENDINGS.iter().any(|ending| name.to_lowercase().ends_with(ending)));
        }
    }
    ensure!(!found.is_empty(), "it has no subfolders; put each class's images into one");
    if loose > 0 {
        tracing::warn!(
            "leaving out {loose} image(s) in {} that are in no class's subfolder",
            folder.display()
        );
    }
    found.sort();
    if let Some(pair) = found.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        anyhow::bail!("two subfolders are called `{}`, in different encodings; join them", pair[0].0);
    }
    Ok(found)
}
