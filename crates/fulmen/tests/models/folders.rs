//! Folders that cannot be loaded as they are, and exports that must not go wrong.

use std::fs;

use fulmen::checkpoint::Export;
use fulmen::models::{Architecture, AutoCausalLm, Bert, CausalLm, Gpt2, Llama, Lora, Pretrained, ResNet};
use fulmen::prelude::*;
use serde_json::json;

use crate::process::Scratch;
use crate::tiny::{configure, distilbert, gpt2, llama, seeded, with_language_model, write_in_shards};

fn load<M: Architecture>(scratch: &Scratch) -> Result<M> {
    Pretrained::open(scratch.path("base"))?.load(&Device::flex())
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, parts: &[&str]) {
    let message = format!("{:#}", outcome.err().expect("it fails"));
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_refused_by_name() {
    let scratch = with_language_model(&llama());
    let (resnet, timm) = (json!({ "model_type": "resnet" }), json!({ "architecture": "resnet18" }));
    for (base, key, value) in [
        (llama(), "rope_scaling", json!({ "rope_type": "llama3", "factor": 8.0 })),
        (llama(), "rope_parameters", json!({ "rope_type": "linear", "rope_theta": 1e4, "factor": 2 })),
        (llama(), "partial_rotary_factor", json!(0.5)),
        (llama(), "sliding_window", json!(8)),
        (llama(), "layer_types", json!(["sliding_attention"])),
        (llama(), "is_causal", json!(false)),
        (gpt2(), "is_causal", json!(false)),
        (llama(), "hidden_act", json!("gelu")),
        (llama(), "quantization_config", json!({ "quant_method": "gptq" })),
        (llama(), "model_type", json!("mamba")),
        (llama(), "num_key_value_heads", json!(3)),
        (llama(), "num_attention_heads", json!(0)),
        (llama(), "num_hidden_layers", json!(1_u64 << 40)),
        (llama(), "hidden_size", json!("wide")),
        (gpt2(), "scale_attn_by_inverse_layer_idx", json!(true)),
        (gpt2(), "activation_function", json!("mish")),
        (gpt2(), "resid_pdrop", json!(1.5)),
        (distilbert(), "position_embedding_type", json!("relative_key")),
        (distilbert(), "is_decoder", json!(true)),
        (resnet.clone(), "downsample_in_bottleneck", json!(true)),
        (resnet, "depths", json!([1, 1])),
        (timm, "model_args", json!({ "stem_type": "deep" })),
    ] {
        configure(&scratch, &base, json!({ key: value }));
        let outcome = match base["model_type"].as_str() {
            Some("llama" | "gpt2") => load::<AutoCausalLm>(&scratch).map(drop),
            Some("distilbert") => load::<Bert>(&scratch).map(drop),
            _ => load::<ResNet>(&scratch).map(drop),
        };
        assert_fails(outcome, &["config.json", key]);
    }
    configure(&scratch, &llama(), json!({ "model_type": "mistral" }));
    assert_fails(load::<Llama>(&scratch), &["default sliding_window"]);
}

#[test]
fn weights_that_are_absent_broken_or_for_another_configuration_are_refused() -> Result<()> {
    let scratch = with_language_model(&llama());
    for (changes, part) in [
        (json!({ "num_hidden_layers": 3 }), "lacks `layers.2."),
        (json!({ "num_hidden_layers": 1 }), "layers.1.down_proj.weight` that the model does not"),
        (json!({ "tie_word_embeddings": false }), "lacks `lm_head.weight`"),
        (json!({ "intermediate_size": 48 }), "mlp.gate_proj.weight` has shape [64, 32] in the file"),
    ] {
        configure(&scratch, &llama(), changes);
        assert_fails(load::<Llama>(&scratch), &[part]);
    }

    write_in_shards::<Llama>(&scratch, "base", &llama(), 50_000);
    let (index, shard) = ("model.safetensors.index.json", "model-00002-of-00002.safetensors");
    load::<Llama>(&scratch)?;
    let (path, whole) = (scratch.path("base").join(shard), fs::read(scratch.path("base").join(shard))?);
    for (content, part) in [
        (&whole[..whole.len() - 1], "not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        fs::write(&path, content)?;
        assert_fails(load::<Llama>(&scratch), &[shard, part]);
    }
    fs::remove_file(&path)?;
    assert_fails(load::<Llama>(&scratch), &[index, shard, "fetch that again"]);
    scratch.write(&format!("base/{index}"), json!({ "weight_map": { "a": "../a.txt" } }).to_string());
    assert_fails(load::<Llama>(&scratch), &["\"../a.txt\"", "not in its folder"]);
    fs::remove_file(scratch.path("base").join(index))?;
    assert_fails(load::<Llama>(&scratch), &["neither model.safetensors"]);
    scratch.write("base/pytorch_model.bin", "PK");
    assert_fails(load::<Llama>(&scratch), &["only pickled weights", "save_pretrained"]);
    scratch.write("base/config.json", "{");
    assert_fails(load::<Llama>(&scratch), &["config.json", "not a JSON object"]);
    Ok(())
}

#[test]
fn a_file_may_lack_the_prefix_and_hold_a_tied_weight_under_its_other_name() -> Result<()> {
    let scratch = with_language_model(&gpt2());
    let logits = |model: &Gpt2| model.forward(Tensor::from_data([[3, 4, 5]], &Device::flex())).into_data();
    let model = load::<Gpt2>(&scratch)?;
    let export = Gpt2::naming(Pretrained::open(scratch.path("base"))?.config()).renames.iter().fold(
        Export::from_model(&model).transposed("h", false).rename("wte", "lm_head"),
        |export, (ours, theirs)| export.rename(ours, theirs),
    );
    export.to_file(scratch.path("base/model.safetensors"))?;
    assert_eq!(logits(&load(&scratch)?), logits(&model));
    Ok(())
}

#[test]
fn a_saved_output_layer_is_kept_only_for_its_own_labels() -> Result<()> {
    let (scratch, device) = (Scratch::new(), Device::flex());
    write_in_shards::<Bert>(&scratch, "base", &distilbert(), u64::MAX);
    let logits = |model: Bert| {
        let tokens = Tensor::<2, Int>::from_data([[3, 4]], &device);
        model.forward(tokens.clone(), tokens.lower_scalar(0)).into_data()
    };
    let saved = logits(load(&scratch)?);
    // DistilBERT has no `hidden_act`, so that changes nothing.
    configure(
        &scratch,
        &distilbert(),
        json!({ "id2label": { "0": "yes", "1": "no" }, "hidden_act": "relu" }),
    );
    for (labels, is_kept) in [(["yes", "no"], true), (["no", "yes"], false)] {
        let pretrained = Pretrained::open(scratch.path("base"))?.with_labels(&labels.map(String::from))?;
        assert_eq!(logits(pretrained.load(&device)?) == saved, is_kept);
    }
    Ok(())
}

#[test]
fn an_export_replaces_an_earlier_one_whole_and_a_failed_one_changes_nothing() -> Result<()> {
    let scratch = with_language_model(&llama());
    let (pretrained, model) = (Pretrained::open(scratch.path("base"))?, load::<Llama>(&scratch)?);
    let names = |folder| {
        let names = fs::read_dir(scratch.path(folder)).unwrap().map(|entry| entry.unwrap().file_name());
        std::collections::BTreeSet::from_iter(names)
    };
    let export = pretrained.export(scratch.path("exports/out"));
    export.clone().max_shard_bytes(50_000).merged(&model)?;
    export.merged(&model)?;
    assert_eq!(names("exports/out"), names("base"));

    assert_fails(export.adapters(&model.clone().freeze()), &["no LoRA adapters"]);
    assert_fails(export.adapters(&Lora::new(2).apply(model.clone())?.unfreeze()), &["trains", "merged"]);
    assert_eq!((names("exports/out"), names("exports").len()), (names("base"), 1));
    scratch.write("exports/out/README.md", "mine");
    assert_fails(export.merged(&model), &["README.md", "no export wrote"]);
    Ok(())
}

#[test]
fn exporting_the_shards_that_fit_has_returned_is_an_error() -> anyhow::Result<()> {
    struct Idle(Pretrained);

    impl Task for Idle {
        type Model = Llama;
        type Batch = ();

        fn configure_model(&self, device: &Device) -> Result<Llama> {
            self.0.init(device)
        }

        fn configure_optimizers(&self, _: &Llama, _: &Plan) -> Result<Optimization> {
            Ok(Optimization::sgd(0.1))
        }

        fn training_step(&self, _: &Llama, (): (), _: &mut Step) -> Result<Loss> {
            Ok(Loss::skip())
        }
    }

    let scratch = Scratch::new();
    let pretrained = || {
        Ok::<_, anyhow::Error>(Pretrained::from_file(
            "none",
            fulmen::models::ModelConfig::parse(&llama().to_string())?,
        ))
    };
    let builder = Trainer::builder().strategy("fsdp").devices(2).gather_model(false).max_steps(0);
    let mut trainer = builder.enable_logging(false).enable_checkpointing(false).build()?;
    let data = Source::items(vec![(); 2]).collate(|_, _| ());
    let fitted = seeded(|_| anyhow::Ok(trainer.fit(Idle(pretrained()?), data)?))?;
    let error = pretrained()?.export(scratch.path("out")).merged(&fitted.model).unwrap_err();
    assert!(error.to_string().contains("export in `on_fit_end`"), "{error}");
    Ok(())
}
