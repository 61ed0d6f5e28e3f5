//! The `llm` example.

use std::fs;

use fulmen::checkpoint::Checkpoint;
use fulmen::models::{AutoCausalLm, CausalLm, Pretrained};
use fulmen::prelude::*;
use rustix::process::Signal;
use serde_json::json;

use crate::process::{Scratch, printed};
use crate::tiny::{self, WORDS, configure, gpt2, llama, logged, with_language_model};

const LLM: &str = "llm --model base --data a.txt --context 8 --lr 1e-2 --log-every-n-steps 1";
const VARIANTS: [&str; 3] = ["", "--lora 2", "--lora 2 --quantize"];

/// The mean loss of the model in `folder` on each text's words from the `first_target`th on.
fn loss_by_hand(scratch: &Scratch, folder: &str, texts: &[(&str, usize)]) -> f64 {
    let device = Device::flex();
    let model: AutoCausalLm = Pretrained::open(scratch.path(folder)).unwrap().load(&device).unwrap();
    let mut losses = Vec::new();
    for (text, first_target) in texts {
        let id = |word| WORDS.split(' ').position(|known| known == word).unwrap() as i32;
        let tokens: Vec<_> = text.split_whitespace().map(id).collect();
        let logits = model.forward(Tensor::<1, Int>::from_data(&tokens[..], &device).unsqueeze());
        let rows = burn::tensor::activation::log_softmax(logits, 2).try_into_vec_as::<f64>().unwrap();
        losses.extend(
            (*first_target..tokens.len()).map(|place| -rows[(place - 1) * 16 + tokens[place] as usize]),
        );
    }
    losses.iter().sum::<f64>() / losses.len() as f64
}

#[test]
fn each_kind_of_tuning_lowers_the_loss_and_exports_the_model_that_earned_it() {
    for (config, variant) in [(gpt2(), VARIANTS[1])].into_iter().chain(VARIANTS.map(|it| (llama(), it))) {
        let scratch = with_language_model(&config);
        // Two windows, and two tokens that are dropped.
        let windows = ["the cat sleeps all day a dog eats all", "all day my bird sings all day the cat"];
        scratch.write(
            "b.txt",
            "the cat sleeps all day\na dog eats all day\nmy bird sings all day\nthe cat runs all\n",
        );
        let windows = windows.map(|text| (text, 1));
        let output = scratch
            .output(&format!("{LLM} {variant} --val-data b.txt --max-epochs 4 --run-dir a --export out"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && stderr.contains("sample at step 40: \"the cat sleeps"),
            "{stderr}"
        );

        let (loss, before) = (scratch.metric("a", "val_loss"), loss_by_hand(&scratch, "base", &windows));
        assert!(loss < before - 0.02, "{variant}: from {before} to {loss}");
        assert!((loss_by_hand(&scratch, "out", &windows) - loss).abs() < 1e-5, "{variant}");
        assert_eq!(scratch.read("out/tokenizer.json"), scratch.read("base/tokenizer.json"));
        let best = logged(&scratch, "a", "val_loss").into_iter().fold(f64::INFINITY, f64::min);
        for (flags, expected) in [("", best), ("--resume last", loss)] {
            let validated = printed(&scratch.run(&format!("llm validate --run-dir a {flags}")), "val_loss");
            assert!((validated - expected).abs() < 1e-4, "{variant} {flags}: {validated}, not {expected}");
        }
    }
}

#[test]
fn json_lines_count_whole_texts_and_only_the_completions_of_prompts() {
    let scratch = with_language_model(&llama());
    let lines = [
        json!({ "prompt": "the cat", "completion": " sleeps all day", "id": 7 }),
        json!({ "text": "a dog eats" }),
        json!({ "prompt": "my bird sings all day a dog", "completion": " runs all day" }),
        json!({ "text": "the cat runs all day my bird eats all day" }),
    ];
    scratch.write("a.jsonl", format!("\u{feff}{}\r\n\r\n", lines.map(|line| line.to_string()).join("\r\n")));
    let output = scratch.output("llm --model base --data a.jsonl --val-data a.jsonl --context 8 --lr 0 --run-dir a --log-every-n-steps 1 --accumulate-grad-batches 2 --batch-size 3");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains("1 completions, the first on line 3, are cut"), "{stderr}");
    let sequences = [
        ("<start> the cat sleeps all day <end>", 3),
        ("<start> a dog eats <end>", 1),
        ("<start> my bird sings all day a dog runs", 8),
        ("<start> the cat runs all day my bird eats", 1),
        ("eats all day <end>", 1),
    ];
    let expected = loss_by_hand(&scratch, "base", &sequences);
    for name in ["train_loss", "val_loss"] {
        assert!((scratch.metric("a", name) - expected).abs() < 1e-5, "{name}: {}", scratch.summary("a"));
    }
}

#[test]
fn every_strategy_gives_the_losses_of_one_device() {
    let scratch = with_language_model(&llama());
    for (index, variant) in VARIANTS.iter().enumerate() {
        let run = |name: &str, flags: &str| {
            let run = format!("{name}-{index}");
            scratch.run(&format!("{LLM} {variant} {flags} --global-batch-size 5 --max-steps 5 --sample-tokens 2 --run-dir {run} --export out"));
            [
                logged(&scratch, &run, "train_loss"),
                vec![loss_by_hand(&scratch, "out", &[("the cat eats all", 1)])],
            ]
            .concat()
        };
        let alone = run("single", "");
        assert_eq!(alone.len(), 6);
        for (name, flags, bound) in [
            ("ddp", "--strategy ddp --devices 2", 1e-4),
            ("sharded", "--strategy sharded --devices 2", 1e-4),
            ("pipeline", "--strategy pipeline --devices 3 --pipeline-recompute always", 1e-4),
            ("fsdp", "--strategy fsdp --devices 3 --bucket-cap-mb 0.01", 1e-4),
            ("fsdp-checkpointing", "--strategy fsdp --devices 2 --activation-checkpointing", 1e-4),
            ("bf16-fsdp", "--precision bf16-mixed --strategy fsdp --devices 2 --gather-model false", 0.1),
            ("checkpointing", "--activation-checkpointing", 1e-4),
            ("bf16-alone", "--precision bf16-mixed", 0.1),
            ("bf16-sharded", "--precision bf16-mixed --strategy sharded --devices 2", 0.1),
            ("bf16", "--precision bf16-mixed --strategy pipeline --devices 2", 0.1),
        ] {
            if flags.contains("fsdp") && variant.contains("quantize") {
                scratch.refuses(&format!("{LLM} {variant} {flags}"), 2, &["is quantized", "choose `ddp`"]);
                continue;
            }
            let losses = run(name, flags);
            let is_close = losses.iter().zip(&alone).all(|(own, alone)| (own - alone).abs() < bound);
            assert!(is_close && losses.len() == 6, "{name} {variant}: {losses:?}, and alone {alone:?}");
        }
    }
}

#[test]
fn a_killed_run_resumes_bit_for_bit() {
    let in_bf16 = (gpt2(), "--precision bf16-mixed");
    let in_shards = (gpt2(), "--strategy fsdp --devices 2 --bucket-cap-mb 0.01 --activation-checkpointing");
    let adapted_shards = (llama(), "--strategy fsdp --devices 3 --lora 2");
    let plain = [(gpt2(), VARIANTS[0]), (llama(), VARIANTS[1]), (llama(), VARIANTS[2])];
    for (config, variant) in plain.into_iter().chain([in_bf16, in_shards, adapted_shards]) {
        let scratch = with_language_model(&config);
        let line = format!("{LLM} {variant} --max-steps 60 --checkpoint-every-n-steps 3 --resume auto");
        scratch.run(&format!("{line} --run-dir unbroken"));
        let line = format!("{line} --run-dir killed --export out");
        let mut running = scratch.start(&line);
        running.run_until(|| scratch.weights_file("killed").exists());
        running.stop_with(Signal::KILL);
        assert!(!scratch.path("out").exists(), "it finished before the kill");
        if variant.is_empty() {
            // The checkpoint has every weight.
            fs::remove_file(scratch.path("base/model.safetensors")).unwrap();
        }
        scratch.run(&line);
        assert!(scratch.have_equal_weights("killed", "unbroken"), "{variant}");
        assert_eq!(logged(&scratch, "killed", "train_loss"), logged(&scratch, "unbroken", "train_loss"));
    }
}

#[test]
fn adapters_are_saved_alone_and_only_resume_on_their_base() {
    let scratch = with_language_model(&llama());
    let names = |run: &str| {
        let weights = Checkpoint::open(scratch.path(run).join("checkpoints/last")).unwrap().into_weights();
        Vec::from_iter(weights.unwrap().into_iter().map(|tensor| tensor.name))
    };
    scratch.run(&format!("{LLM} --lora 2 --max-steps 2 --run-dir a"));
    assert!(
        names("a").len() == 8 && names("a").iter().all(|name| name.contains(".lora.")),
        "{:?}",
        names("a")
    );
    assert!(scratch.run("fulmen inspect a/checkpoints/last").contains("less 20 frozen tensors"));
    scratch.refuses("fulmen export a/checkpoints/last x", 1, &["frozen weights", "load_into"]);
    scratch.run(&format!("{LLM} --lora 2 --max-steps 2 --run-dir whole --checkpoint-frozen-weights true"));
    assert_eq!(names("whole").len(), 28);

    let quantized = format!("{LLM} --lora 2 --quantize --run-dir whole --resume auto");
    scratch.refuses(&quantized, 1, &["quantized in the model and not in the file"]);

    let mut other = llama();
    other["initializer_range"] = json!(0.2);
    tiny::write_in_shards::<AutoCausalLm>(&scratch, "base", &other, u64::MAX);
    scratch.refuses(
        &format!("{LLM} --lora 2 --run-dir a --resume auto"),
        1,
        &["other values for", "same base"],
    );
    scratch.refuses("llm validate --run-dir a --val-data a.txt", 1, &["same base"]);
}

#[test]
fn a_diverged_run_or_a_trial_leaves_an_earlier_export_alone() {
    let scratch = with_language_model(&llama());
    scratch.run(&format!("{LLM} --max-steps 2 --export out"));
    let earlier = fs::read(scratch.path("out/model.safetensors")).unwrap();
    scratch.refuses(&format!("{LLM} --max-steps 4 --export out --lr 1e30"), 1, &["is not finite"]);
    scratch.refuses(
        &format!("{LLM} --max-steps 1 --export out --lr 1e5 --export-dtype f16"),
        1,
        &["f16 cannot hold"],
    );
    scratch.run(&format!("{LLM} --fast-dev-run --export out"));
    assert!(fs::read(scratch.path("out/model.safetensors")).unwrap() == earlier);
}

#[test]
fn bad_data_and_options_are_refused_before_the_first_step() {
    let scratch = with_language_model(&llama());
    let refuses = |flags: &str, code, parts: &[&str]| {
        scratch.refuses(&format!("{LLM} --run-dir a --export out {flags}"), code, parts);
        assert!(!scratch.path("out").exists() && scratch.logged_steps("a").is_empty(), "{flags}");
    };
    refuses("--context 25", 2, &["context = 25", "1 to 24"]);
    refuses("--context 0", 2, &["context = 0"]);
    refuses("--lora 0", 2, &["rank 0"]);
    refuses("--lora 2 --lora-targets q_porj", 2, &["`q_porj`", "did you mean `q_proj`"]);
    refuses("--quantize", 2, &["--lora"]);
    refuses("--export base", 2, &["training starts from"]);
    refuses("--export settings", 2, &["\"config.json\"", "no export wrote"]);
    refuses("--export a", 2, &["no export wrote"]);
    refuses("--export a.txt", 1, &["a.txt", "it is a file"]);
    scratch.write("short.txt", "the cat");
    refuses("--val-data short.txt", 1, &["short.txt", "2 tokens", "--context"]);
    for (second, part) in [
        ("{\"text\": \"a dog", "at column 15"),
        ("the cat", "JSON object"),
        ("[\"a\", null, null]", "JSON object"),
        ("{\"prompt\": \"a\"}", "`prompt` and `completion`"),
        ("{\"text\": 3}", "expected a string"),
        ("{\"prompt\": \"a a a a a a a a\", \"completion\": \"dog\"}", "raise --context"),
    ] {
        scratch.write("bad.jsonl", format!("{{\"text\": \"a dog\"}}\n{second}\n"));
        refuses("--data bad.jsonl", 1, &["bad.jsonl", "line 2", part]);
    }
    configure(&scratch, &llama(), json!({ "vocab_size": 14 }));
    refuses("", 1, &["a.txt", "\"day\"", "vocabulary of 14"]);
    let hidden = fs::read_dir(scratch.path(""))
        .unwrap()
        .filter(|it| it.as_ref().unwrap().file_name().as_encoded_bytes()[0] == b'.');
    assert_eq!(hidden.count(), 0);
}
