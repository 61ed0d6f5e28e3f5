//! A model's files, in a folder or on the Hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::Device;
use fulmen_core::checkpoint::{Load, Loaded};
use fulmen_core::internal::local_copy;

use crate::architecture::is_in_head;
#[cfg(feature = "hub")]
use crate::hub::Repository;
use crate::{Architecture, Exporter, ModelConfig};

pub(crate) const CONFIG_FILE: &str = "config.json";
const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const PICKLED_FILES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
const LARGEST_CONFIG: u64 = 64 << 20;
/// What transformers needs beside the weights. They go into an export as they are.
const AUXILIARY_FILES: [&str; 11] = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

/// A pretrained model's configuration, tokenizer and weights.
#[doc(alias = "from_pretrained")]
#[derive(Clone)]
pub struct Pretrained {
    pub(crate) name: String,
    pub(crate) config: ModelConfig,
    source: Source,
    /// Whether the output layer in the files is for other classes.
    has_new_labels: bool,
}

#[derive(Clone)]
enum Source {
    Folder(PathBuf),
    File(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Repository),
}

impl Pretrained {
    /// Opens a folder in the Hub's layout, or else the Hub's model `OWNER/NAME` or `OWNER/NAME@REVISION`.
    /// That downloads its small files now, and its weights when they are first [loaded](Self::load).
    /// With the feature `object-store` the folder may be in a bucket.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (&local_copy(name.as_ref())?, name.as_ref().display().to_string());
        let open = || {
            ensure!(!path.is_file(), "it is a file; give the folder that holds {CONFIG_FILE}");
            let source = if path.is_dir() { Source::Folder(path.to_owned()) } else { Source::hub(&name)? };
            let Some(file) = source.file(CONFIG_FILE)?.filter(|file| file.is_file()) else {
                bail!(
                    "it has no {CONFIG_FILE}; give a whole model, as `save_pretrained` writes it, and not an adapter"
                )
            };
            ensure!(
                file.metadata()?.len() <= LARGEST_CONFIG,
                "its {CONFIG_FILE} is above the limit of 64 MiB"
            );
            let config =
                fs::read_to_string(file).map_err(Into::into).and_then(|json| ModelConfig::parse(&json));
            let config = config.context(CONFIG_FILE)?;
            // These are downloaded now, so that an export after hours of training needs no network.
            source.auxiliary_files()?;
            Ok((source, config))
        };
        let (source, config) = open().with_context(|| format!("the model `{name}`"))?;
        Ok(Self { name, config, source, has_new_labels: false })
    }

    /// A safetensors file that has no configuration beside it.
    pub fn from_file(weights: impl Into<PathBuf>, config: ModelConfig) -> Self {
        let weights = weights.into();
        Self {
            name: weights.display().to_string(),
            config,
            source: Source::File(weights),
            has_new_labels: false,
        }
    }

    /// Its `config.json`.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Its `config.json`, to change before loading. An export has the changes too.
    pub fn config_mut(&mut self) -> &mut ModelConfig {
        &mut self.config
    }

    /// Makes it a classifier of these classes. The saved output layer is kept only if its classes are the
    /// same.
    pub fn with_labels(mut self, labels: &[String]) -> Result<Self> {
        self.has_new_labels |= !self.config.has_labels(labels)?;
        self.config.set_labels(labels);
        Ok(self)
    }

    /// Its `tokenizer.json`.
    #[cfg(feature = "tokenizers")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer> {
        let open = || {
            let missing =
                "it has no tokenizer.json; transformers writes one with `tokenizer.save_pretrained`";
            crate::Tokenizer::open(
                &self.source.file("tokenizer.json")?.context(missing)?,
                self.config.vocab_size()?,
            )
        };
        open().with_context(|| format!("the model `{}`", self.name))
    }

    /// The model with random weights, as `Task::configure_architecture` wants it.
    pub fn init<M: Architecture>(&self, device: &Device) -> Result<M> {
        let build = || {
            self.config.require("quantization_config", serde_json::Value::Null)?;
            M::from_config(&self.config, device)
        };
        build().with_context(|| format!("the {CONFIG_FILE} of `{}`", self.name))
    }

    /// The model with its weights in f32, each of which is read at its first use. Only a task's head may be
    /// missing from the files, and it then starts at random.
    pub fn load<M: Architecture>(&self, device: &Device) -> Result<M> {
        let (model, naming) = (self.init::<M>(device)?, M::naming(&self.config));
        let weights = self.source.weights().with_context(|| format!("the model `{}`", self.name))?;
        let mut load = naming.importing(Load::from_path(&weights)).lazy().partial();
        if let Some(output) = M::HEAD.last().filter(|_| self.has_new_labels) {
            load = load.skip(naming.in_file(output));
        }
        let Loaded { model, missing, unused, .. } = load.into_model(model)?;
        let (new, lacking): (Vec<_>, Vec<_>) = missing.iter().partition(|path| is_in_head::<M>(path));
        let fault = lacking.first().map(|path| format!("lacks `{path}`"));
        if let Some(fault) =
            fault.or(unused.first().map(|name| format!("has a `{name}` that the model does not")))
        {
            bail!("{} {fault}; check that it belongs with its {CONFIG_FILE}", weights.display());
        }
        if !new.is_empty() {
            tracing::info!("`{}` has no weights for {new:?}, which start at random", self.name);
        }
        Ok(model)
    }

    /// Prepares to write a trained model into `folder`, with this one's configuration and tokenizer.
    pub fn export(&self, folder: impl Into<PathBuf>) -> Exporter {
        Exporter::new(self.clone(), folder.into())
    }

    pub(crate) fn auxiliary_files(&self) -> Result<Vec<PathBuf>> {
        self.source.auxiliary_files()
    }

    pub(crate) fn is_in(&self, folder: &Path) -> bool {
        matches!((&self.source, folder.canonicalize()), (Source::Folder(own), Ok(other)) if own.canonicalize().is_ok_and(|own| own == other))
    }
}

impl Source {
    #[cfg(feature = "hub")]
    fn hub(name: &str) -> Result<Self> {
        Repository::open(name).map(Self::Hub)
    }

    #[cfg(not(feature = "hub"))]
    fn hub(_: &str) -> Result<Self> {
        bail!("there is no such folder; for a name on the Hub, turn on fulmen-models' feature `hub`")
    }

    /// Its path on this machine, if the model has such a file.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Self::File(_) => Ok(None),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.file(name),
        }
    }

    fn auxiliary_files(&self) -> Result<Vec<PathBuf>> {
        AUXILIARY_FILES.iter().filter_map(|name| self.file(name).transpose()).collect()
    }

    /// The file of weights, or the index once its shards are here.
    fn weights(&self) -> Result<PathBuf> {
        if let Self::File(file) = self {
            return Ok(file.clone());
        }
        if let Some(file) = self.file(WEIGHTS_FILE)? {
            return Ok(file);
        }
        if let Some(index) = self.file(INDEX_FILE)? {
            // Errors are ignored here, because `Load` reports a bad index or a missing shard.
            let listing: serde_json::Value = serde_json::from_slice(&fs::read(&index)?).unwrap_or_default();
            let shards = listing["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            let mut shards: Vec<_> = shards.filter_map(|shard| shard.as_str()).collect();
            shards.sort_unstable();
            shards.dedup();
            shards.retain(|shard| Path::new(shard).file_name().is_some_and(|name| name == *shard));
            shards.into_iter().try_for_each(|shard| self.file(shard).map(drop))?;
            return Ok(index);
        }
        let exists = |name: &str| match self {
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.has(name),
            _ => self.file(name).is_ok_and(|file| file.is_some()),
        };
        if let Some(pickled) = PICKLED_FILES.into_iter().find(|name| exists(name)) {
            bail!(
                "it has only pickled weights ({pickled}), which can run code when they are read; convert them to \
                 safetensors with transformers' `from_pretrained` and `save_pretrained`"
            );
        }
        #[cfg(feature = "hub")]
        if let Self::Hub(repository) = self {
            ensure!(
                repository.is_online(),
                "its weights are not in the cache; run once with the Hub in reach"
            );
        }
        bail!("it has neither {WEIGHTS_FILE} nor {INDEX_FILE}; choose a model that has safetensors weights")
    }
}
