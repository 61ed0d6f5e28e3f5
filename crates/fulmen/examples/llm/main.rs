//! Fine-tunes a language model from Hugging Face:
//! `cargo run --release -p fulmen --features models --example llm -- --data FILE --lora 8 --export tuned`.

mod corpus;
mod task;
#[path = "../common/tuning.rs"]
mod tuning;

use std::path::PathBuf;
use std::process::ExitCode;

use corpus::{Batch, Corpus};
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::models::{AutoCausalLm, Pretrained};
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};
use task::{NextToken, Sample};
use tuning::{Tuning, TuningArgs};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// Fine-tunes a pretrained language model on your text.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    /// A GPT-2 or a Llama: a name on the Hugging Face Hub, or a folder in its layout
    #[arg(long, value_name = "NAME|FOLDER", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    /// A text file, or JSON Lines (.jsonl) with `text`, or with `prompt` and `completion`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The same to validate and test on
    #[arg(long, value_name = "FILE")]
    val_data: Option<PathBuf>,
    /// Tokens in a sequence [default: 128]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// What the logged sample continues [default: the start of --data]
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Tokens in that sample; 0 turns it off
    #[arg(long, value_name = "N", default_value_t = 20)]
    sample_tokens: usize,
    #[command(flatten)]
    #[serde(flatten)]
    tuning: TuningArgs,
}

fn setup(args: &Args) -> Result<(NextToken, Data<Batch>)> {
    let pretrained = Pretrained::open(&args.model)?;
    // An unsupported model is the first thing to hear of, and lazy weights cost nothing.
    pretrained.init::<AutoCausalLm>(&Device::flex())?;
    let (tokenizer, end_tokens) = (pretrained.tokenizer()?, pretrained.config().end_tokens()?);
    let context = tuning::context(&pretrained, args.context)?;
    let read = |path| Corpus::read(path, &tokenizer, context, end_tokens.first().copied());
    let (train, held_out) = (read(&args.data)?, args.val_data.as_deref().map(read).transpose()?);

    let prompt = match &args.prompt {
        Some(text) => tokenizer.encode(text)?,
        None => train.opening().to_vec(),
    };
    anyhow::ensure!(
        !prompt.is_empty(),
        fulmen::Error::Config("prompt is empty; give a few words".to_owned())
    );
    let mut data = Data::new().train(train.loader().batch_size(4).shuffle());
    if let Some(loader) = held_out.map(|corpus| corpus.loader().batch_size(4)) {
        data = data.val(loader.clone()).test(loader);
    }
    let sample = Sample { tokenizer, prompt, length: args.sample_tokens, end_tokens };
    Ok((NextToken::new(Tuning::new(pretrained, &args.tuning)?, sample), data))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| {
            (options.max_epochs, options.log_every_n_steps) = (Some(1.into()), 10);
            options.gradient_clip_val = Some(1.0);
        })
        .defaults_for(|args, options| args.tuning.set_defaults(options))
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .run()
}
