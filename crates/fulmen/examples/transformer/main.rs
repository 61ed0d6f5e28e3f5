//! Models a text: `cargo run --release -p fulmen --example transformer -- --data FILE`.

mod corpus;
mod model;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use corpus::{Batch, Vocabulary};
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::metrics::{Accuracy, Classes, Perplexity};
use fulmen::options::{ClipAlgorithm, Options};
use fulmen::prelude::*;
use fulmen::{Error, StepReport};
use model::LanguageModel;
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Architecture {
    /// Four layers over bytes
    Gpt,
    /// Twelve layers over bytes, sized for a GPU
    GptLarge,
    /// One small layer over words
    Fairscale,
}

struct NextToken {
    architecture: Architecture,
    vocabulary: Vocabulary,
    context: usize,
}

/// A row of logits for each of the batch's targets.
fn logits(model: &LanguageModel, batch: &Batch) -> Tensor<2> {
    // The model computes in the run's precision, and the loss always in f32.
    let logits = model.forward(batch.inputs.clone()).cast(FloatDType::F32);
    match &batch.unpadded {
        Some(places) => logits.select(0, places.clone()),
        None => logits,
    }
}

impl Task for NextToken {
    type Model = LanguageModel;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<LanguageModel> {
        Ok(match self.architecture {
            Architecture::Gpt => LanguageModel::gpt(self.vocabulary.len(), self.context, [4, 256], device),
            Architecture::GptLarge => {
                LanguageModel::gpt(self.vocabulary.len(), self.context, [12, 768], device)
            }
            Architecture::Fairscale => LanguageModel::fairscale(self.vocabulary.len(), self.context, device),
        })
    }

    fn configure_optimizers(&self, _: &LanguageModel, _: &Plan) -> Result<Optimization> {
        Ok(match self.architecture {
            Architecture::Gpt => Optimization::adamw(1e-3),
            Architecture::GptLarge => Optimization::adamw(1e-4),
            Architecture::Fairscale => Optimization::adam(0.01),
        })
    }

    fn training_step(&self, model: &LanguageModel, batch: Batch, step: &mut Step) -> Result<Loss> {
        let [tokens] = batch.targets.dims();
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits(model, &batch), batch.targets);
        step.log("train_loss", &loss);
        step.count("tokens", tokens as u64);
        // Every token counts the same, however the batch is cut over devices.
        Ok(Loss::mean_over(loss, tokens))
    }

    fn validation_step(&self, model: &LanguageModel, batch: Batch, step: &mut Step) -> Result<()> {
        let ([tokens], logits) = (batch.targets.dims(), logits(model, &batch));
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), batch.targets.clone());
        step.log("val_loss", &loss).weight(tokens as f64);
        step.track("val_perplexity", Perplexity::default(), (loss, tokens));
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits, batch.targets));
        Ok(())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for NextToken {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        if let Some(tokens) = ctx.progress().counter("tokens").filter(|_| ctx.is_log_step()) {
            ctx.log("tokens", tokens as f64);
        }
        Ok(())
    }
}

impl Predict for NextToken {
    /// The likeliest successor of each token in a window, as text.
    type Output = String;

    fn predict_step(&self, model: &LanguageModel, batch: Batch, _: &mut Step) -> Result<Vec<String>> {
        let mut guesses = logits(model, &batch).argmax(1).try_into_vec_as::<u32>()?.into_iter();
        Ok(batch
            .lengths
            .iter()
            .map(|&length| self.vocabulary.decode(guesses.by_ref().take(length)))
            .collect())
    }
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
        [train, held_out].map(|part| corpus::windows(part, context).batch_size(batch_size));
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
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .trainer(|args, trainer| match args.model {
            // `scripts/gpu/compare` reads its columns.
            Architecture::GptLarge => trainer.callback(fulmen::callbacks::Throughput::new()),
            _ => trainer,
        })
        .with_predict()
        .run()
}
