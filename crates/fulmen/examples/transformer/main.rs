//! Models a text: `cargo run --release -p fulmen --example transformer -- --data FILE`.

mod corpus;
mod model;
mod report;
mod task;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use corpus::{Batch, Vocabulary};
use fulmen::Error;
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::options::{ClipAlgorithm, Options};
use fulmen::prelude::*;
use report::Report;
use serde::{Deserialize, Serialize};
use task::{Architecture, NextToken};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// Trains a transformer to predict the next token of a text.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    /// The text file to learn
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The text file to validate and test on [default: the last tenth of --data]
    #[arg(long, value_name = "FILE")]
    val_data: Option<PathBuf>,
    /// The network
    #[arg(long, default_value = "gpt")]
    model: Architecture,
}

fn setup(args: &Args) -> Result<(NextToken, Data<Batch>)> {
    let missing = || Error::Config("there is no text to learn; give one with --data FILE".to_owned());
    let path = args.data.as_ref().ok_or_else(missing)?;
    let text = corpus::read(path)?;
    let (vocabulary, context, batch_size) = match args.model {
        Architecture::Gpt => (Vocabulary::Bytes, 128, 16),
        Architecture::GptLarge => (Vocabulary::Bytes, 512, 16),
        Architecture::Fairscale => (Vocabulary::words_of(&text), 35, 20),
    };
    let mut train = vocabulary.encode(&text);
    let held_out = match &args.val_data {
        Some(path) => vocabulary.encode(&corpus::read(path)?),
        None => {
            let tokens = train.len();
            ensure!(
                tokens >= 20,
                "{}: {tokens} tokens are too few to split; give 20 or more",
                path.display()
            );
            train.split_off(tokens - tokens / 10)
        }
    };
    let [train, held_out] =
        [train, held_out].map(|part| corpus::windows(part, context, &vocabulary).batch_size(batch_size));
    let data =
        Data::new().train(train.shuffle()).val(held_out.clone()).test(held_out.clone()).predict(held_out);
    Ok((NextToken { architecture: args.model, vocabulary, context }, data))
}

fn clip_as_fairscale_does(args: &Args, options: &mut Options) {
    if args.model == Architecture::Fairscale {
        options.gradient_clip_val = Some(0.05);
        options.gradient_clip_algorithm = ClipAlgorithm::Value;
    }
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| (options.max_epochs, options.log_every_n_steps) = (Some(3.into()), 10))
        .defaults_for(clip_as_fairscale_does)
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()).callback(Report::default()))
        .trainer(|args, trainer| match args.model {
            Architecture::GptLarge => trainer.callback(fulmen::callbacks::Throughput::new()),
            _ => trainer,
        })
        .with_predict()
        .run()
}
