//! Trains a tiny language model on sharded text until a budget of tokens is spent:
//! `cargo run --release -p fulmen --example token_stream -- --strategy ddp --devices 2 --resume auto`.

use std::io::{Read, Seek, SeekFrom};
use std::{fs::File, iter, path::PathBuf, process::ExitCode};

use anyhow::Context as _;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, loss::CrossEntropyLoss};
use burn::tensor::activation::softmax;
use fulmen::callbacks::{LearningRateMonitor, WeightAveraging};
use fulmen::data::{Cursor, Items, Stream};
use fulmen::rand::{SeedableRng, seq::IndexedRandom};
use fulmen::{HostRng, cli::Cli, loggers::TensorBoardLogger, prelude::*};

const CONTEXT: usize = 4;
const WIDTH: usize = 8;
/// An item is this many bytes, each of which after the first `CONTEXT` is a target.
const CHUNK: usize = CONTEXT + 8;

/// Learns to predict the next byte of a text.
#[derive(clap::Args, serde::Serialize, serde::Deserialize)]
struct Args {
    /// Text files of like length [default: four made-up shards]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    shards: Vec<PathBuf>,
    /// The interval between two samples of text
    #[arg(long, default_value = "2000 tokens")]
    sample_every: Span,
}

struct Shards(Vec<PathBuf>);

impl Stream for Shards {
    type Item = Vec<u8>;

    fn partitions(&self) -> usize {
        if self.0.is_empty() { 4 } else { self.0.len() }
    }

    fn open(&self, cursor: Cursor) -> Result<Items<Vec<u8>>> {
        let Some(path) = self.0.get(cursor.partition) else { return Ok(made_up(cursor)) };
        let mut file = File::open(path).with_context(|| path.display().to_string())?;
        // Items have one size, so a resume need not read what came before.
        file.seek(SeekFrom::Start(cursor.offset * CHUNK as u64))?;
        Ok(Box::new(iter::from_fn(move || {
            let mut chunk = Vec::new();
            let read = file.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
            read.map(|bytes| (bytes == CHUNK).then_some(chunk)).map_err(Into::into).transpose()
        })))
    }
}

fn made_up(cursor: Cursor) -> Items<Vec<u8>> {
    let mut rng = HostRng::seed_from_u64(cursor.seed);
    let words = ["the cat ", "a dog ", "sees ", "likes ", "and "];
    let mut text = iter::repeat_with(move || *words.choose(&mut rng).unwrap()).flat_map(str::bytes);
    let chunks = iter::repeat_with(move || Ok(text.by_ref().take(CHUNK).collect()));
    Box::new(chunks.take(100).skip(cursor.offset as usize))
}

fn logits((embedding, output): &(Embedding, Linear), contexts: Tensor<2, Int>) -> Tensor<2> {
    output.forward(embedding.forward(contexts).flatten(1, 2))
}

struct NextByte {
    sample_every: Span,
}

impl Task for NextByte {
    type Model = (Embedding, Linear);
    /// Rows of `CONTEXT` bytes and their successor.
    type Batch = Tensor<2, Int>;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((
            EmbeddingConfig::new(256, WIDTH).init(device),
            LinearConfig::new(CONTEXT * WIDTH, 256).init(device),
        ))
    }

    fn configure_optimizers(&self, _: &Self::Model, plan: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(0.03).cosine_over(plan.budget()?))
    }

    fn training_step(&self, model: &Self::Model, rows: Self::Batch, step: &mut Step) -> Result<Loss> {
        let ([tokens, _], targets) = (rows.dims(), rows.clone().narrow(1, CONTEXT, 1).squeeze_dim(1));
        let logits = logits(model, rows.narrow(1, 0, CONTEXT));
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits, targets);
        step.log("train_loss", &loss);
        step.count("tokens", tokens as u64);
        Ok(Loss::mean_over(loss, tokens))
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for NextByte {
    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        if report.ends_interval(ctx, &self.sample_every)? && ctx.is_global_zero() {
            let model = ctx.evaluation_model().context("the model is this task's")?;
            let text = ctx.seeded(|| sample(&model, ctx.device()));
            ctx.log_text("sample", text);
        }
        Ok(())
    }
}

fn sample(model: &(Embedding, Linear), device: &Device) -> String {
    let mut text = b"the ".to_vec();
    for _ in 0..32 {
        let context = Tensor::<1, Int>::from_data(&text[text.len() - CONTEXT..], device).unsqueeze();
        text.push(softmax(logits(model, context), 1).categorical(1).into_scalar());
    }
    String::from_utf8_lossy(&text).into()
}

fn collate(chunks: Vec<Vec<u8>>, device: &Device) -> Tensor<2, Int> {
    let bytes: Vec<_> =
        chunks.iter().flat_map(|chunk| chunk.windows(CONTEXT + 1)).flatten().copied().collect();
    Tensor::<1, Int>::from_data(&bytes[..], device).reshape([-1, CONTEXT as i32 + 1])
}

fn main() -> ExitCode {
    Cli::new(|args: &Args| {
        let train = Source::stream(Shards(args.shards.clone())).collate(collate);
        Ok((NextByte { sample_every: args.sample_every.clone() }, train.into()))
    })
    .defaults(|options| {
        options.stop_after = Some(Span::counted(10_000, "tokens"));
        // A fixed global batch makes the run the same on any number of devices.
        options.global_batch_size = Some(16);
        (options.log_every_n_steps, options.checkpoint_every_n_steps) = (5, Some(10));
    })
    .trainer(|_, trainer| {
        trainer
            .callback(WeightAveraging::ema(0.9).save_as("ema"))
            .callback(LearningRateMonitor::new())
            .logger(TensorBoardLogger::new())
    })
    .run()
}
