//! Logits, updates and exports, against transformers and PEFT.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs};

use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use burn::tensor::activation::log_softmax;
use burn::tensor::quantization::{QuantScheme, QuantValue};
use fulmen::checkpoint::Load;
use fulmen::models::{Architecture, AutoCausalLm, Bert, CausalLm, Lora, Pretrained, ResNet};
use fulmen::prelude::*;
use serde::Deserialize;

const BOUND: f32 = 1e-4;

/// What `reference.py` has recorded.
#[derive(Deserialize)]
struct Case {
    model: String,
    family: String,
    settings: BTreeMap<String, f64>,
    lr: f64,
    shape: Vec<usize>,
    inputs: Vec<f32>,
    padding: Vec<bool>,
    targets: Vec<i32>,
    logits: Vec<f32>,
    /// Before each of five updates, and in evaluation after them.
    losses: Vec<f32>,
}

struct Batch {
    case: Arc<Case>,
    device: Device,
}

impl Batch {
    fn inputs<const D: usize>(&self) -> Tensor<D> {
        Tensor::from_data(TensorData::new(self.case.inputs.clone(), self.case.shape.clone()), &self.device)
    }

    fn text(&self) -> (Tensor<2, Int>, Tensor<2, Bool>) {
        let padding = TensorData::new(self.case.padding.clone(), self.case.shape.clone());
        (self.inputs().int(), Tensor::from_data(padding, &self.device))
    }

    fn targets(&self) -> Tensor<1, Int> {
        Tensor::from_data(&self.case.targets[..], &self.device)
    }
}

trait Subject: Architecture {
    fn logits(&self, batch: &Batch) -> Tensor<2>;

    fn staged(&self) -> Stages<Self, Batch>;

    fn staged_loss(&self, batch: &Batch, step: &mut Step) -> Result<Tensor<1>> {
        Ok(CrossEntropyLoss::new(None, step.device()).forward(step.run_stages()?, batch.targets()))
    }
}

impl Subject for AutoCausalLm {
    fn logits(&self, batch: &Batch) -> Tensor<2> {
        self.forward(batch.text().0).flatten(0, 1)
    }

    fn staged(&self) -> Stages<Self, Batch> {
        self.stages(|batch: &Batch| batch.text().0)
    }

    fn staged_loss(&self, batch: &Batch, step: &mut Step) -> Result<Tensor<1>> {
        Ok(self
            .loss(step.run_stages()?, batch.targets().reshape([batch.case.shape[0], batch.case.shape[1]]))
            .mean)
    }
}

impl Subject for Bert {
    fn logits(&self, batch: &Batch) -> Tensor<2> {
        let (tokens, padding) = batch.text();
        self.forward(tokens, padding)
    }

    fn staged(&self) -> Stages<Self, Batch> {
        self.stages(Batch::text)
    }
}

impl Subject for ResNet {
    fn logits(&self, batch: &Batch) -> Tensor<2> {
        self.forward(batch.inputs())
    }

    fn staged(&self) -> Stages<Self, Batch> {
        self.stages(Batch::inputs)
    }
}

struct FiveUpdates<M> {
    model: M,
    case: Arc<Case>,
    losses: Mutex<Vec<f32>>,
}

impl<M: Subject> Task for FiveUpdates<M> {
    type Model = M;
    type Batch = Batch;

    fn configure_model(&self, _: &Device) -> Result<M> {
        Ok(self.model.valid().train())
    }

    fn configure_stages(&self, model: &M) -> Option<Stages<M, Batch>> {
        Some(model.staged())
    }

    fn configure_optimizers(&self, _: &M, _: &Plan) -> Result<Optimization> {
        Ok(if self.case.family == "image" {
            Optimization::sgd(self.case.lr)
        } else {
            Optimization::adamw(self.case.lr)
        })
    }

    fn training_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = model.staged_loss(&batch, step)?;
        self.losses.lock().unwrap().push(loss.clone().into_scalar());
        Ok(loss.into())
    }

    fn validation_step(&self, model: &M, batch: Batch, step: &mut Step) -> Result<()> {
        self.training_step(model, batch, step).map(drop)
    }
}

/// The trained model, and its losses as [`Case::losses`] has them. The whole case is one item.
fn train<M: Subject>(model: M, case: &Arc<Case>, strategy: &str) -> Result<(M, Vec<f32>)> {
    let loader = Source::items(vec![case.clone()])
        .collate(|mut cases, device| Batch { case: cases.remove(0), device: device.clone() });
    let builder = Trainer::builder().strategy(strategy).devices(if strategy == "single" { 1 } else { 2 });
    let builder = builder.max_epochs(5).check_val_every_n_epoch(5).num_sanity_val_steps(0);
    let builder = builder.enable_logging(false).enable_checkpointing(false);
    let task = FiveUpdates { model, case: case.clone(), losses: Mutex::default() };
    let mut trainer = builder.enable_progress_bar(false).enable_model_summary(false).build()?;
    let fitted = trainer.fit(task, Data::new().train(loader.clone()).val(loader))?;
    Ok((fitted.model, fitted.task.losses.into_inner()?))
}

fn loss_of(model: &impl Subject, case: &Arc<Case>) -> f32 {
    let logs = log_softmax(model.logits(&Batch { case: case.clone(), device: Device::flex() }), 1);
    let ([_, classes], logs) = (logs.dims(), logs.try_into_vec_as::<f32>().unwrap());
    let rows = logs.chunks(classes).zip(&case.targets);
    let losses: Vec<_> =
        rows.filter_map(|(row, &target)| Some(-row[usize::try_from(target).ok()?])).collect();
    losses.iter().sum::<f32>() / losses.len() as f32
}

/// The bound is relative for values above 1: GPT-2's logits are near 100, where f32 has steps of 1e-5.
#[track_caller]
fn assert_close(what: &str, ours: &[f32], theirs: &[f32]) {
    assert_eq!(ours.len(), theirs.len(), "{what}");
    let differences =
        ours.iter().zip(theirs).map(|(ours, theirs)| ((ours - theirs).abs(), theirs.abs().max(1.0)));
    println!(
        "{what}: within {:.1e}",
        differences.clone().map(|(difference, _)| difference).fold(0.0, f32::max)
    );
    let wrong =
        differences.clone().position(|(difference, size)| difference.is_nan() || difference > BOUND * size);
    assert_eq!(wrong.map(|index| (index, ours[index], theirs[index])), None, "{what}");
}

/// Returns each export's name, with the losses that Python should find for it.
fn check_and_export<M: Subject>(folder: &Path, case: &Arc<Case>) -> Result<Vec<(&'static str, Vec<f32>)>> {
    let (device, name) = (Device::flex(), &case.model);
    let mut pretrained = Pretrained::open(name)?;
    case.settings.iter().for_each(|(key, value)| pretrained.config_mut().set(key, *value));
    let mut model = pretrained.load::<M>(&device)?;
    if case.family == "text" {
        let head =
            Load::from_path(folder.join("head.safetensors")).pytorch().rename("pre_classifier", "pooler");
        model = head.partial().into_model(model)?.model;
    }
    let logits = model.logits(&Batch { case: case.clone(), device }).try_into_vec_as::<f32>()?;
    assert_close(&format!("{name}, logits"), &logits, &case.logits);

    let (_, in_pipeline) = train(model.clone(), case, "pipeline")?;
    assert_close(&format!("{name}, losses in a pipeline"), &in_pipeline, &case.losses);
    let (trained, losses) = train(model.clone(), case, "single")?;
    assert_close(&format!("{name}, losses"), &losses, &case.losses);
    let export = |name: &str| pretrained.export(folder.join(name));
    export("export-full").merged(&trained)?;
    // A third of the weights, at two bytes each.
    let shard = trained.num_params() as u64 * 2 / 3;
    export("export-half").dtype(FloatDType::F16).max_shard_bytes(shard).merged(&trained)?;
    assert!(folder.join("export-half/model.safetensors.index.json").exists());
    // Rounding moves the loss, so that of the rounded weights is the one to find. Python checks the rounding.
    let rounded: M = Pretrained::open(folder.join("export-half"))?.load(&Device::flex())?;
    let mut exports =
        vec![("export-full", losses[5..].to_vec()), ("export-half", vec![loss_of(&rounded, case)])];
    if model.lora_targets().is_empty() {
        return Ok(exports);
    }

    let lora = Lora::new(3).alpha(8.0).targets(model.linear_layers().iter().copied());
    let adapted = lora.apply(model.clone())?;
    export("export-untrained").adapters(&adapted)?;
    let (trained, losses) = train(adapted, case, "single")?;
    assert!(losses[0] - losses[5] > 10.0 * BOUND, "an export that lost the adapters would pass: {losses:?}");
    export("export-merged").merged(&trained)?;
    export("export-peft").adapters(&trained)?;
    exports.extend(["export-merged", "export-peft"].map(|name| (name, losses[5..].to_vec())));
    exports.push(("export-untrained", losses));

    let (trained, losses) = train(
        lora.quantized(QuantScheme::default().with_value(QuantValue::Q8S)).apply(model)?,
        case,
        "single",
    )?;
    export("export-quantized").merged(&trained)?;
    exports.push(("export-quantized", losses[5..].to_vec()));
    Ok(exports)
}

fn python(arguments: &[&str], root: &Path) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models/reference.py");
    let output =
        Command::new("python3").arg(script).args(arguments).arg(root).output().expect("python3 runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn compare(which: &str, cases: usize) -> Result<()> {
    let root = tempfile::tempdir()?;
    python(&["record", which], root.path());
    let mut expected = Vec::new();
    for folder in fs::read_dir(&root)? {
        let folder = folder?.path();
        let case: Arc<Case> = Arc::new(serde_json::from_slice(&fs::read(folder.join("case.json"))?)?);
        let exports = match case.family.as_str() {
            "causal" => check_and_export::<AutoCausalLm>(&folder, &case)?,
            "text" => check_and_export::<Bert>(&folder, &case)?,
            _ => check_and_export::<ResNet>(&folder, &case)?,
        };
        expected.push((folder, case, exports));
    }
    assert_eq!(expected.len(), cases);
    python(&["score"], root.path());
    for (folder, case, exports) in expected {
        let scores: BTreeMap<String, Vec<f32>> =
            serde_json::from_slice(&fs::read(folder.join("scores.json"))?)?;
        for (name, ours) in exports {
            assert_close(&format!("{}, {name}", case.model), &ours, &scores[name]);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs python3 with transformers and peft"]
fn language_models_agree_with_transformers() -> Result<()> {
    compare("causal", 7)
}

#[test]
#[ignore = "needs python3 with transformers and peft"]
fn text_classifiers_agree_with_transformers() -> Result<()> {
    compare("text", 4)
}

#[test]
#[ignore = "needs python3 with transformers"]
fn resnets_agree_with_transformers() -> Result<()> {
    compare("image", 3)
}

#[test]
#[ignore = "downloads the model that FULMEN_MODEL names; needs python3 with transformers, peft and timm"]
fn a_real_model_agrees() -> Result<()> {
    compare(&env::var("FULMEN_MODEL").expect("FULMEN_MODEL names a model on the Hub"), 1)
}
