//! Each architecture of `fulmen-models`, tiny: loaded, trained and exported on the device and on the CPU.

use std::fs;
use std::path::Path;

use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use fulmen::TrainerBuilder;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen_models::{Architecture, AutoCausalLm, Bert, CausalLm, Lora, Pretrained, ResNet};
use serde_json::{Value, json};

use super::probe::tolerance;
use crate::support::noisy::values;
use crate::support::{Script, each_step, notes, numbers, quiet, steady};

const STEPS: u64 = 4;

pub(crate) trait Subject: Architecture {
    fn batch_loss(&self, device: &Device) -> Tensor<1>;
}

/// Four sequences of 16 tokens.
fn tokens(stride: i64, device: &Device) -> Tensor<2, Int> {
    (Tensor::arange(0..64, device) * stride).remainder_scalar(31).reshape([4, 16])
}

fn two_class_loss(logits: Tensor<2>) -> Tensor<1> {
    let device = logits.device();
    CrossEntropyLoss::new(None, &device)
        .forward(logits.cast(FloatDType::F32), Tensor::from_data([0, 1, 1, 0], &device))
}

impl Subject for AutoCausalLm {
    fn batch_loss(&self, device: &Device) -> Tensor<1> {
        self.loss(self.hidden_states(tokens(7, device)), tokens(3, device)).mean
    }
}

impl Subject for Bert {
    fn batch_loss(&self, device: &Device) -> Tensor<1> {
        two_class_loss(self.forward(tokens(7, device), tokens(1, device).greater_scalar(27)))
    }
}

impl Subject for ResNet {
    fn batch_loss(&self, device: &Device) -> Tensor<1> {
        let pixels =
            Tensor::arange(0..4 * 3 * 32 * 32, device).square().remainder_scalar(251).float() / 251.0;
        two_class_loss(self.forward(pixels.reshape([4, 3, 32, 32])))
    }
}

/// What `draw` gives on the CPU from a fixed seed, whatever the process's other tests draw meanwhile.
fn seeded<M: Subject>(draw: impl Fn() -> Result<M> + Send + 'static) -> Result<M> {
    // Reading the weights draws them.
    let hook = each_step(move |ctx, _| ctx.seeded(|| draw().inspect(|model| drop(values(model)))));
    let mut trainer = quiet().accelerator("cpu").seed(0).max_steps(1).callback(hook).build()?;
    trainer.fit(steady(), numbers(1))?;
    Ok(notes(&trainer).remove(0))
}

/// Each step's loss, and the trained weights as their export has them.
fn train<M: Subject>(base: &Path, adapted: Option<M>, builder: TrainerBuilder) -> Result<[Vec<f32>; 2]> {
    let pretrained = Pretrained::open(base)?;
    let base = base.to_owned();
    let task = Script::new(
        move |device| match &adapted {
            Some(model) => model.clone().fork(device).train(),
            None => Pretrained::open(&base).and_then(|base| base.load::<M>(device)).unwrap(),
        },
        |model: &M, _, step| {
            let loss = model.batch_loss(step.device());
            step.log("loss", &loss);
            Ok(loss.into())
        },
    );
    let losses = each_step(|ctx, _| {
        super::assert_no_fallback(ctx);
        Ok(ctx.metrics()["loss"] as f32)
    });
    let mut trainer = builder.log_every_n_steps(1).max_steps(STEPS).callback(losses).build()?;
    let trained = trainer.fit(task.optimized(|| Optimization::sgd(0.1)), numbers(8))?.model;
    let folder = tempfile::tempdir()?;
    pretrained.export(folder.path().join("trained")).merged(&trained)?;
    let exported: M = Pretrained::open(folder.path().join("trained"))?.load(&Device::flex())?;
    Ok([notes(&trainer), values(&exported)])
}

pub(crate) fn assert_trains_as_on_the_cpu<M: Subject>(
    config: Value,
    lora: Option<Lora>,
    precision: Precision,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    let (settings, base) = (Pretrained::open(folder.path())?, folder.path().join("base"));
    let from = folder.path().to_owned();
    settings.export(&base).merged(&seeded(move || Pretrained::open(&from)?.init::<M>(&Device::flex()))?)?;
    // The CPU draws the adapters, since each backend has its own generator.
    let adapt = |lora: Lora| {
        let base = base.clone();
        seeded(move || lora.apply(Pretrained::open(&base)?.load::<M>(&Device::flex())?))
    };
    let adapted = lora.map(adapt).transpose()?;

    let expected = train(&base, adapted.clone(), quiet().accelerator("cpu"))?;
    let found = train(&base, adapted, crate::trainer().precision(precision))?;
    let tolerance =
        tolerance(if precision == Precision::True32 { FloatDType::F32 } else { FloatDType::BF16 });
    let losses = &expected[0];
    println!("{:?} and {losses:?}", found[0]);
    assert!(losses[0] - losses[losses.len() - 1] > 2.0 * tolerance, "not training would pass: {losses:?}");
    for (what, (found, expected)) in ["losses", "weights"].into_iter().zip(found.iter().zip(&expected)) {
        let differences = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
        let largest = differences.max_by(f32::total_cmp).unwrap();
        println!("{what}: within {largest:.1e}");
        assert!(found.len() == expected.len() && largest <= tolerance, "the {what} are off by {largest:.1e}");
    }
    Ok(())
}

pub(crate) fn gpt2() -> Value {
    json!({
        "model_type": "gpt2", "vocab_size": 32, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16,
        "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "initializer_range": 0.1,
    })
}

pub(crate) fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true, "initializer_range": 0.1,
        "max_position_embeddings": 16,
    })
}

pub(crate) fn distilbert() -> Value {
    json!({
        "model_type": "distilbert", "vocab_size": 32, "dim": 32, "hidden_dim": 32, "n_layers": 2, "n_heads": 2,
        "attention_dropout": 0.0, "dropout": 0.0, "seq_classif_dropout": 0.0, "initializer_range": 0.1,
        "max_position_embeddings": 16,
    })
}

pub(crate) fn resnet() -> Value {
    json!({ "model_type": "resnet", "layer_type": "basic", "embedding_size": 16, "depths": [1], "hidden_sizes": [32] })
}
