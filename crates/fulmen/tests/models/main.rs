//! Pretrained models: against transformers, from a stand-in for the Hub, and through the examples.
//!
//! `cargo test` builds the examples, unless `--test` narrows it; then run `cargo build --examples` first.
#![cfg(unix)]

mod classifiers;
mod folders;
mod hub;
mod llm;
mod parity;
#[path = "../examples/process.rs"]
#[allow(dead_code, reason = "the other examples' tests use the rest")]
mod process;
mod tiny;
