//! Reference architectures as plain burn modules, and Hugging Face's folders in and out.
//!
//! ```no_run
//! use burn::prelude::*;
//! use fulmen_models::{Llama, Lora, Pretrained};
//!
//! # fn run(device: &Device) -> anyhow::Result<()> {
//! let pretrained = Pretrained::open("HuggingFaceTB/SmolLM2-135M")?;
//! let model = Lora::new(8).apply(pretrained.load::<Llama>(device)?)?;
//! // Train it, and then:
//! pretrained.export("tuned").merged(&model)?;
//! # Ok(()) }
//! ```
//!
//! | Module | `model_type` |
//! |---|---|
//! | [`Gpt2`] | `gpt2` |
//! | [`Llama`] | `llama`, `mistral`, `qwen2` |
//! | [`AutoCausalLm`] | any of those |
//! | [`Bert`] | `bert`, `distilbert` |
//! | [`ResNet`] | `resnet`, and timm's `resnet18` to `resnet152` |
//!
//! A Hub name needs the feature `hub`, and a tokenizer the feature `tokenizers`.

mod architecture;
mod architectures;
mod auto;
mod causal;
mod config;
mod export;
#[cfg(feature = "hub")]
mod hub;
mod lora;
mod pretrained;
#[cfg(feature = "tokenizers")]
mod tokenizer;
mod weight_stats;

pub use architecture::{Architecture, Naming};
pub use architectures::{Bert, Gpt2, Llama, ResNet};
pub use auto::AutoCausalLm;
pub use causal::CausalLm;
pub use config::ModelConfig;
pub use export::Exporter;
pub use lora::Lora;
pub use pretrained::Pretrained;
#[cfg(feature = "tokenizers")]
pub use tokenizer::Tokenizer;
