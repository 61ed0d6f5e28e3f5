//! Writes a folder that transformers or PEFT loads. It appears whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::FloatDType;
use fulmen_core::checkpoint::Export;
use fulmen_core::internal::{guard, refuse};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::architecture::is_in_head;
use crate::pretrained::CONFIG_FILE;
use crate::weight_stats::{WeightStats, weight_stats};
use crate::{Architecture, Pretrained};

/// Lists the files of an export, so that a later one replaces those and nobody else's.
const LISTING_FILE: &str = ".fulmen-export";

/// Writes a trained model into a folder, which must be new, empty or an earlier export. Use it on one rank.
#[doc(alias = "save_pretrained")]
#[derive(Clone)]
#[must_use]
pub struct Exporter {
    base: Pretrained,
    folder: PathBuf,
    dtype: FloatDType,
    max_shard_bytes: u64,
}

impl Exporter {
    pub(crate) fn new(base: Pretrained, folder: PathBuf) -> Self {
        Self { base, folder, dtype: FloatDType::F32, max_shard_bytes: 5_000_000_000 }
    }

    /// The type of the weights. The default is f32.
    pub fn dtype(self, dtype: FloatDType) -> Self {
        Self { dtype, ..self }
    }

    /// Weights above this size are written in shards. The default is 5 GB.
    pub fn max_shard_bytes(self, max_shard_bytes: u64) -> Self {
        Self { max_shard_bytes, ..self }
    }

    /// Checks that the folder can be written. Call it before training, to fail early.
    pub fn check(&self) -> Result<()> {
        self.stage().map(drop)
    }

    /// Writes the whole model for `from_pretrained`, with any adapters merged into its weights.
    #[doc(alias = "merge_and_unload")]
    pub fn merged<M: Architecture>(&self, model: &M) -> Result<()> {
        let (naming, mut config) = (M::naming(&self.base.config), self.base.config.clone());
        if let Some(class) = naming.class {
            config.set("architectures", json!([class]));
            // transformers 4 reads `torch_dtype`, and 5 reads `dtype`.
            for key in ["torch_dtype", "dtype"] {
                config.set(key, torch_name(self.dtype));
            }
        }
        self.write(model, |folder| {
            naming
                .exporting(Export::from_model(model))
                .dtype(self.dtype)
                .to_shards(folder, self.max_shard_bytes)?;
            write_json(&folder.join(CONFIG_FILE), &config.0.into())
        })
    }

    /// Writes only the LoRA adapters and a task's head, for PEFT's `PeftModel.from_pretrained`.
    pub fn adapters<M: Architecture>(&self, model: &M) -> Result<()> {
        let is_lost = |path: &str| !path.contains(".lora.") && !is_in_head::<M>(path);
        if let Some(weight) = readable_stats(model)?.iter().find(|it| it.is_trained && is_lost(&it.path)) {
            refuse!("`{}` trains, and PEFT's format would lose it; export the model merged", weight.path);
        }
        let naming = M::naming(&self.base.config);
        self.write(model, |folder| {
            let export = naming.exporting(Export::from_model(model)).dtype(self.dtype);
            let modules = export.to_adapter_file(folder.join("adapter_model.safetensors"), M::HEAD)?.modules;
            let &(rank, alpha) = modules.values().next().expect("there is an adapter");
            let unusual = || modules.iter().filter(|(_, own)| **own != (rank, alpha));
            let config = json!({
                "peft_type": "LORA",
                "task_type": naming.task,
                "base_model_name_or_path": self.base.name,
                "r": rank,
                "lora_alpha": alpha,
                "rank_pattern": BTreeMap::from_iter(unusual().map(|(name, (rank, _))| (name, rank))),
                "alpha_pattern": BTreeMap::from_iter(unusual().map(|(name, (_, alpha))| (name, alpha))),
                "target_modules": Vec::from_iter(modules.keys()),
                "modules_to_save": (!M::HEAD.is_empty()).then(|| Vec::from_iter(M::HEAD.iter().map(|it| naming.in_file(it)))),
                "fan_in_fan_out": naming.untransposed.is_some(),
                "inference_mode": true,
            });
            // PEFT's files have no place for the classes' names.
            if let Some(labels) = self.base.config.0.get("id2label").filter(|_| !M::HEAD.is_empty()) {
                write_json(&folder.join("id2label.json"), labels)?;
            }
            write_json(&folder.join("adapter_config.json"), &config)
        })
    }

    fn write(&self, model: &impl Architecture, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        // A run that has diverged must not replace a good export.
        for weight in readable_stats(model)? {
            let (path, largest) = (weight.path, weight.largest);
            ensure!(
                largest.is_finite(),
                "`{path}` is not finite, so nothing is exported; train with a lower rate"
            );
            let fits = self.dtype != FloatDType::F16 || largest <= burn::tensor::f16::MAX.to_f64();
            ensure!(fits, "`{path}` reaches {largest}, which f16 cannot hold; export in bf16 or f32");
        }
        let (scratch, target) = self.stage()?;
        let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
        let write = || {
            fs::create_dir(&new)?;
            for file in self.base.auxiliary_files()? {
                // Not `fs::copy`, which would keep a cache's read-only mode.
                fs::write(new.join(file.file_name().expect("it has a name")), fs::read(&file)?)?;
            }
            fill(&new)?;
            write_json(&new.join(LISTING_FILE), &json!(file_names(&new)?))?;
            if target.exists() {
                fs::rename(&target, &old)?;
            }
            anyhow::Ok(fs::rename(&new, &target).inspect_err(|_| _ = fs::rename(&old, &target))?)
        };
        write().with_context(|| format!("cannot export to {}", self.folder.display()))
    }

    /// A hidden folder beside the target, and the target's real path.
    fn stage(&self) -> Result<(TempDir, PathBuf)> {
        fulmen_core::internal::require_local(&self.folder)?;
        let shown = self.folder.display();
        if self.base.is_in(&self.folder) {
            refuse!("{shown} holds the model that training starts from; export to another folder");
        }
        let stage = || {
            let target = self.folder.canonicalize().or_else(|_| std::path::absolute(&self.folder))?;
            let parent = target.parent().context("it has no parent")?;
            let others = if target.exists() { foreign_files(&target)? } else { BTreeSet::new() };
            fs::create_dir_all(parent)?;
            anyhow::Ok((TempDir::with_prefix_in(".export-", parent)?, target, others))
        };
        let (scratch, target, others) = stage().with_context(|| format!("cannot export to {shown}"))?;
        if let Some(other) = others.first() {
            refuse!("{shown} holds {other:?}, which no export wrote; export to a new or empty folder");
        }
        Ok((scratch, target))
    }
}

fn foreign_files(folder: &Path) -> Result<BTreeSet<String>> {
    ensure!(folder.is_dir(), "it is a file; give a folder");
    let listing = fs::read(folder.join(LISTING_FILE)).unwrap_or_default();
    let ours: BTreeSet<String> = serde_json::from_slice(&listing).unwrap_or_default();
    Ok(file_names(folder)?.into_iter().filter(|name| name != LISTING_FILE && !ours.contains(name)).collect())
}

fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Reading a weight fails if `fit` has returned only a rank's shards.
fn readable_stats(model: &impl Architecture) -> Result<Vec<WeightStats>> {
    guard(|| Ok(weight_stats(model)))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    Ok(fs::write(path, format!("{value:#}\n"))?)
}

fn torch_name(dtype: FloatDType) -> &'static str {
    match dtype {
        FloatDType::F64 => "float64",
        FloatDType::F32 | FloatDType::Flex32 => "float32",
        FloatDType::F16 => "float16",
        FloatDType::BF16 => "bfloat16",
    }
}
