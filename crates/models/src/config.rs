//! A model's `config.json`.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// Far above any real model's, and low enough that products of sizes do not overflow.
const LARGEST_SIZE: usize = 1 << 24;
const MOST_LAYERS: usize = 1 << 10;

/// The settings in a `config.json`.
///
/// A getter takes a key's alternative names, separated by `|`, and the default that transformers uses if the
/// file has none of them.
#[doc(alias("AutoConfig", "PretrainedConfig"))]
#[derive(Clone, Debug)]
pub struct ModelConfig(pub(crate) Map<String, Value>);

impl ModelConfig {
    /// Reads the text of a `config.json`.
    pub fn parse(json: &str) -> Result<Self> {
        let settings = serde_json::from_str(json.trim_start_matches('\u{feff}'));
        Ok(Self(settings.context("it is not a JSON object")?))
    }

    /// transformers' `model_type`, or timm's `architecture`.
    pub fn model_type(&self) -> &str {
        self.find("model_type|architecture").and_then(|(_, name)| name.as_str()).unwrap_or_default()
    }

    /// The number of different tokens.
    pub fn vocab_size(&self) -> Result<usize> {
        self.size("vocab_size", None)
    }

    /// The most tokens in a sequence.
    pub fn max_positions(&self) -> Result<usize> {
        self.size("max_position_embeddings|n_positions", None)
    }

    /// The tokens that end a text, the usual one first.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let one = self.get("eos_token_id", None).map(Vec::from_iter::<Option<u32>>);
        let (mut tokens, vocabulary) =
            (one.or_else(|_| self.get("eos_token_id", Vec::new()))?, self.vocab_size()?);
        // A small model often keeps a larger one's default token, which is beyond its own vocabulary.
        tokens.retain(|&token| (token as usize) < vocabulary);
        Ok(tokens)
    }

    /// The outputs of a classifier.
    pub fn num_labels(&self) -> Result<usize> {
        let names: Option<Map<String, Value>> = self.get("id2label", None)?;
        self.within("num_labels|num_classes", Some(names.map_or(2, |names| names.len())), 0..=LARGEST_SIZE)
    }

    /// Changes a setting, such as a dropout rate.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    /// A setting of any type. `null` counts as absent.
    pub fn get<T: DeserializeOwned>(&self, keys: &str, default: T) -> Result<T> {
        let Some((key, value)) = self.find(keys) else { return Ok(default) };
        T::deserialize(value).with_context(|| format!("{key} = {value} has the wrong type"))
    }

    /// A dimension, which is at least 1. With no default it is required.
    pub fn size(&self, keys: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        self.within(keys, default.into(), 1..=LARGEST_SIZE)
    }

    /// Refuses a setting that changes the arithmetic in a way that the model does not implement.
    pub fn require(&self, keys: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let is_same = |value: &Value| {
            *value == supported || (value.is_number() && value.as_f64() == supported.as_f64())
        };
        match self.find(keys) {
            Some((key, value)) if !is_same(value) => {
                bail!("{key} = {value} is not supported; choose a model with {key} = {supported}")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn require_type(&self, module: &str, supported: &[&str]) -> Result<()> {
        let found = self.model_type();
        ensure!(
            supported.contains(&found),
            "its model_type is {found:?}, which `{module}` does not implement; choose a model of type `{}`",
            supported.join("`, `")
        );
        Ok(())
    }

    pub(crate) fn layers(&self, keys: &str, default: usize) -> Result<usize> {
        self.within(keys, Some(default), 1..=MOST_LAYERS)
    }

    /// The size of each of `heads` in `width`.
    pub(crate) fn head_size(width: usize, heads: usize) -> Result<usize> {
        ensure!(width.is_multiple_of(heads), "{heads} attention heads do not divide the width of {width}");
        Ok(width / heads)
    }

    /// Whether a saved output layer stands for these classes, in this order, or for as many unnamed ones.
    pub(crate) fn has_labels(&self, labels: &[String]) -> Result<bool> {
        let names: Map<String, Value> = self.get("id2label", Map::new())?;
        let fits = |(id, label): (usize, &String)| {
            names.get(&id.to_string()).is_none_or(|name| name == label || *name == format!("LABEL_{id}"))
        };
        Ok(self.num_labels()? == labels.len() && labels.iter().enumerate().all(fits))
    }

    /// Sets the classes of a classifier, in transformers' keys or timm's.
    pub(crate) fn set_labels(&mut self, labels: &[String]) {
        if self.0.contains_key("model_type") {
            let numbered = labels.iter().enumerate();
            self.set(
                "id2label",
                Map::from_iter(numbered.clone().map(|(id, name)| (id.to_string(), json!(name)))),
            );
            self.set("label2id", Map::from_iter(numbered.map(|(id, name)| (name.clone(), json!(id)))));
            self.0.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&key.as_str()));
        } else {
            self.set("num_classes", labels.len());
            self.set("label_names", labels);
            self.0.remove("label_descriptions");
        }
    }

    fn within(&self, keys: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Result<usize> {
        let key = self.find(keys).map_or(keys, |(key, _)| key);
        let size = self.get(keys, None)?.or(default).with_context(|| format!("it does not set {key}"))?;
        ensure!(range.contains(&size), "{key} = {size} is out of range; it must be in {range:?}");
        Ok(size)
    }

    fn find<'k>(&self, keys: &'k str) -> Option<(&'k str, &Value)> {
        keys.split('|').find_map(|key| Some((key, self.0.get(key).filter(|value| !value.is_null())?)))
    }
}
