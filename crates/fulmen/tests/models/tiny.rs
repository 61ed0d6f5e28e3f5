//! Tiny models with random weights, in the Hub's layout.

use std::fs;
use std::sync::{Mutex, PoisonError};

use fulmen::models::{Architecture, AutoCausalLm, Pretrained};
use fulmen::prelude::*;
use serde_json::{Map, Value, json};

use crate::process::Scratch;

pub(crate) const WORDS: &str = "<unk> <end> <start> the cat a dog my bird sleeps eats sings runs all day";

pub(crate) fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 16, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 1,
        "max_position_embeddings": 24, "tie_word_embeddings": true, "initializer_range": 0.1,
    })
}

pub(crate) fn gpt2() -> Value {
    json!({ "model_type": "gpt2", "vocab_size": 16, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 24 })
}

pub(crate) fn distilbert() -> Value {
    json!({
        "model_type": "distilbert", "vocab_size": 16, "dim": 32, "hidden_dim": 32, "n_layers": 2, "n_heads": 2,
        "max_position_embeddings": 24, "initializer_range": 0.1,
    })
}

/// It has a token for each of [`WORDS`], begins a text with `<start>`, and asks for a truncation that must not happen.
fn tokenizer() -> Value {
    let vocab = Map::from_iter(WORDS.split(' ').zip(0..).map(|(word, id)| (word.to_owned(), json!(id))));
    let start = json!({ "SpecialToken": { "id": "<start>", "type_id": 0 } });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    json!({
        "version": "1.0",
        "truncation": { "direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0 },
        "pre_tokenizer": { "type": "Whitespace" },
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [start, text],
            "special_tokens": { "<start>": { "id": "<start>", "ids": [2], "tokens": ["<start>"] } },
        },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "<unk>" },
    })
}

/// Weights are drawn at their first use, so `draw` must also use them.
pub(crate) fn seeded<T>(draw: impl FnOnce(&Device) -> T) -> T {
    // The tests of one process share one generator.
    static GENERATOR: Mutex<()> = Mutex::new(());
    let _guard = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
    let device = Device::flex();
    device.seed(0);
    draw(&device)
}

/// Writes the model into the folder `name`, in shards of at most `shard_bytes`.
pub(crate) fn write_in_shards<M: Architecture>(
    scratch: &Scratch,
    name: &str,
    config: &Value,
    shard_bytes: u64,
) {
    scratch.write("settings/config.json", config.to_string());
    scratch.write("settings/tokenizer.json", tokenizer().to_string());
    let settings = Pretrained::open(scratch.path("settings")).unwrap();
    let export = settings.export(scratch.path(name)).max_shard_bytes(shard_bytes);
    seeded(|device| export.merged(&settings.init::<M>(device).unwrap()).unwrap());
}

/// A scratch folder with a language model in `base`, and a text in `a.txt`.
pub(crate) fn with_language_model(config: &Value) -> Scratch {
    let scratch = Scratch::new();
    write_in_shards::<AutoCausalLm>(&scratch, "base", config, u64::MAX);
    scratch.write("a.txt", crate::process::sentences(60));
    scratch
}

/// Changes some settings of the model in `base`.
pub(crate) fn configure(scratch: &Scratch, base: &Value, changes: Value) {
    let mut config = base.clone();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(scratch.path("base/config.json"), config.to_string()).unwrap();
}

/// The logged values of one metric.
pub(crate) fn logged(scratch: &Scratch, run: &str, metric: &str) -> Vec<f64> {
    let rows = scratch.read(&format!("{run}/metrics.csv"));
    let column = rows.lines().next().unwrap().split(',').position(|name| name == metric).unwrap();
    rows.lines().skip(1).filter_map(|row| row.split(',').nth(column)?.parse().ok()).collect()
}
