//! The `classify_text` and `finetune` examples.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use fulmen::checkpoint::{Load, export_for_pytorch};
use fulmen::models::{Architecture, Bert, ModelConfig, Pretrained, ResNet};
use fulmen::options::Precision;
use fulmen::prelude::*;
use serde_json::json;

use crate::process::{Scratch, sentences};
use crate::tiny::{distilbert, logged, seeded, write_in_shards};

#[test]
fn a_text_classifier_learns_its_labels_and_exports_them() -> Result<()> {
    let scratch = Scratch::new();
    write_in_shards::<Bert>(&scratch, "base", &distilbert(), u64::MAX);
    let text = sentences(90);
    let rows = text.lines().enumerate().map(|(row, text)| {
        format!("{row},\"{text}{}\",{}\n", ", all day".repeat(row % 4), text.split(' ').nth(1).unwrap())
    });
    scratch.write("a.csv", format!("id,text,label\n{}", String::from_iter(rows)));
    for (run, flags) in [("full", ""), ("lora", "--lora 4 --strategy pipeline --devices 2")] {
        scratch.run(&format!("classify_text --model base --data a.csv --lr 1e-2 --max-epochs 12 --run-dir {run} --export out {flags}"));
        assert_eq!(scratch.metric(run, "val_acc"), 1.0, "{run}");

        let (exported, device) = (Pretrained::open(scratch.path("out"))?, Device::flex());
        assert_eq!(
            exported.config().get("id2label", json!(null))?,
            json!({ "0": "bird", "1": "cat", "2": "dog" })
        );
        let (tokens, _) = exported.tokenizer()?.encode_with_special_tokens("a dog sleeps all day", 9)?;
        let tokens = Tensor::<1, Int>::from_data(&tokens[..], &device).unsqueeze::<2>();
        let logits = exported.load::<Bert>(&device)?.forward(tokens.clone(), tokens.lower_scalar(0));
        assert_eq!(logits.argmax(1).into_scalar::<i32>(), 2, "{run}");
    }
    scratch.write("b.csv", "text,label\nthe cat,fish\n");
    scratch.refuses("classify_text --model base --data a.csv --val-data b.csv", 1, &["b.csv", "\"fish\""]);
    scratch.refuses("classify_text --model base --data a.csv --context 1", 1, &["no room"]);
    Ok(())
}

#[test]
fn finetuning_changes_the_backbone_only_when_asked() -> Result<()> {
    let (scratch, device) = (Scratch::new(), Device::flex());
    let config =
        json!({ "model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 4 });
    write_in_shards::<ResNet>(&scratch, "base", &config, u64::MAX);
    scratch.write("a.csv", "0,0,0,0,dark\n9,9,9,9,light\n".repeat(5));
    let pretrained = Pretrained::open(scratch.path("base"))?.with_labels(&[])?;
    export_for_pytorch(&pretrained.load::<ResNet>(&device)?, scratch.path("before"))?;

    for (run, flags, is_kept) in [("head", "", true), ("all", "--train-all", false)] {
        scratch.run(&format!("finetune --model base --data a.csv --run-dir {run} --max-epochs 2 {flags}"));
        let losses = logged(&scratch, run, "val_loss");
        assert!(losses.len() == 2 && losses[0] != losses[1], "{losses:?}");
        let load = Load::from_path(scratch.weights_file(run)).skip("head").rename("backbone", "");
        export_for_pytorch(
            &load.into_model(pretrained.init::<ResNet>(&device)?)?.model,
            scratch.path("after"),
        )?;
        assert_eq!(fs::read(scratch.path("before"))? == fs::read(scratch.path("after"))?, is_kept);
    }
    Ok(())
}

/// A second pass would mean that the trainer had fallen back to running statistics in 16 bits.
#[test]
fn a_resnet_has_one_forward_pass_a_step_in_a_mixed_precision() -> Result<()> {
    #[derive(Default)]
    struct Passes(AtomicUsize);

    impl Task for Passes {
        type Model = ResNet;
        type Batch = Vec<u8>;

        fn configure_model(&self, device: &Device) -> Result<ResNet> {
            let config =
                json!({ "model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 4 });
            ResNet::from_config(&ModelConfig::parse(&config.to_string())?, device)
        }

        fn configure_optimizers(&self, _: &ResNet, _: &Plan) -> Result<Optimization> {
            Ok(Optimization::sgd(0.1))
        }

        fn training_step(&self, model: &ResNet, _: Vec<u8>, step: &mut Step) -> Result<Loss> {
            self.0.fetch_add(1, Ordering::Relaxed);
            Ok(model.forward(Tensor::<4>::ones([2, 3, 8, 8], step.device()).cast(step.dtype())).mean().into())
        }
    }

    let builder = Trainer::builder().precision(Precision::MixedBf16).max_epochs(1).enable_logging(false);
    let mut trainer =
        builder.enable_checkpointing(false).enable_progress_bar(false).enable_model_summary(false).build()?;
    let loader = Source::items(vec![0; 3]).collate(|items, _| items);
    assert_eq!(seeded(|_| trainer.fit(Passes::default(), loader))?.task.0.into_inner(), 3);
    Ok(())
}

#[test]
fn a_resnet_with_synchronized_batch_norm_trains_on_three_ranks_as_on_one_device() {
    let scratch = Scratch::new();
    let config =
        json!({ "model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 4 });
    write_in_shards::<ResNet>(&scratch, "base", &config, u64::MAX);
    let row = |row: usize| {
        (0..16).map(|pixel| format!("{},", (row * pixel + row) % 10)).collect::<String>()
            + ["a\n", "b\n"][row % 2]
    };
    scratch.write("a.csv", String::from_iter((0..30).map(row)));
    let losses = |run: &str, flags: &str| {
        let common = "--train-all --global-batch-size 8 --max-epochs 2 --log-every-n-steps 1";
        scratch.run(&format!("finetune --model base --data a.csv --run-dir {run} {common} {flags}"));
        [logged(&scratch, run, "train_loss"), logged(&scratch, run, "val_loss")].concat()
    };
    let alone = losses("alone", "");
    for (run, flags, is_equal) in [
        ("ddp", "--strategy ddp --sync-batchnorm", true),
        ("fsdp", "--strategy fsdp --sync-batchnorm --activation-checkpointing", true),
        ("apart", "--strategy ddp", false),
    ] {
        let together = losses(run, &format!("--devices 3 {flags}"));
        let is_close = together.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(
            is_close == is_equal && together.len() == alone.len(),
            "{run}: {together:?}, and alone {alone:?}"
        );
    }
}

#[test]
fn finetuning_takes_a_bare_file_of_resnet_18() -> Result<()> {
    let scratch = Scratch::new();
    let config = ModelConfig::parse(r#"{"architecture": "resnet18"}"#)?;
    let file = scratch.path("random.safetensors");
    seeded(|device| export_for_pytorch(&ResNet::from_config(&config, device).unwrap(), file))?;
    scratch.write("a.csv", "0,0,0,0,dark\n9,9,9,9,light\n".repeat(5));
    scratch.run("finetune --weights random.safetensors --data a.csv --run-dir a --max-epochs 1");
    assert!(scratch.metric("a", "val_loss").is_finite());
    scratch.refuses("finetune --weights a.csv", 1, &["a.csv"]);
    Ok(())
}

#[test]
#[ignore = "needs Hugging Face"]
fn finetuning_reads_digits_after_a_few_steps_with_resnet18() {
    let scratch = Scratch::new();
    scratch.run("finetune --run-dir a --max-epochs 1 --limit-train-batches 20 --limit-val-batches 4");
    assert!(scratch.metric("a", "val_acc") > 0.7, "{}", scratch.summary("a"));
}
