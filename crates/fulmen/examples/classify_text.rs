//! Fine-tunes DistilBERT on labelled texts:
//! `cargo run --release -p fulmen --features models --example classify_text -- --data FILE.csv --export tuned`.

#[path = "common/table.rs"]
mod table;
#[path = "common/tuning.rs"]
mod tuning;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use burn::nn::loss::CrossEntropyLoss;
use fulmen::cli::Cli;
use fulmen::files::{Csv, Texts};
use fulmen::metrics::{Accuracy, Classes};
use fulmen::models::{Bert, Pretrained, Tokenizer};
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};
use table::TableArgs;
use tuning::{Tuning, TuningArgs};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// Teaches a pretrained BERT or DistilBERT to sort texts into your classes.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    /// A BERT or a DistilBERT: a name on the Hugging Face Hub, or a folder in its layout
    #[arg(long, value_name = "NAME|FOLDER", default_value = "distilbert/distilbert-base-uncased")]
    model: String,
    /// A CSV file with a column of texts and one of labels
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The same to validate and test on [default: every fifth row of each class in --data]
    #[arg(long, value_name = "FILE")]
    val_data: Option<PathBuf>,
    /// The column of the texts, by header or from 1 [default: `text`, `sentence`, `review`, or the only other column]
    #[arg(long, value_name = "NAME|N")]
    text_column: Option<String>,
    /// The header of the labels [default: `label`, `class`, `target` or `category`]
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableArgs,
    /// The most tokens of a text that the model sees [default: 128]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    tuning: TuningArgs,
}

struct Batch {
    tokens: Tensor<2, Int>,
    padding: Tensor<2, Bool>,
    labels: Tensor<1, Int>,
}

struct Classify(Tuning);

impl Task for Classify {
    type Model = Bert;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Bert> {
        self.0.model(device)
    }

    fn configure_architecture(&self, device: &Device) -> Result<Bert> {
        self.0.architecture(device)
    }

    fn configure_stages(&self, model: &Bert) -> Option<Stages<Bert, Batch>> {
        Some(model.stages(|batch: &Batch| (batch.tokens.clone(), batch.padding.clone())))
    }

    fn configure_optimizers(&self, _: &Bert, plan: &Plan) -> Result<Optimization> {
        self.0.optimization(plan)
    }

    fn training_step(&self, _: &Bert, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = CrossEntropyLoss::new(None, step.device()).forward(step.run_stages()?, batch.labels);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, _: &Bert, batch: Batch, step: &mut Step) -> Result<()> {
        let logits: Tensor<2> = step.run_stages()?;
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), batch.labels.clone());
        step.log("val_loss", loss);
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits, batch.labels));
        Ok(())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Classify {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        self.0.check_exports(ctx)
    }

    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        self.0.export::<Bert>(ctx)
    }
}

type Item = (Vec<u32>, usize);

/// Each row's tokens, and the index of its label in `classes`.
fn encode(
    path: &Path,
    texts: &Texts,
    classes: &[String],
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<Vec<Item>> {
    let mut cut = 0;
    let encode = |(text, class): (&str, usize)| {
        let label = &texts.classes()[class];
        let class = classes.iter().position(|known| known == label);
        let class = class
            .with_context(|| format!("no training row has the label {label:?}; add some, or drop it"))?;
        let (tokens, is_cut) = tokenizer.encode_with_special_tokens(text, context)?;
        ensure!(!tokens.is_empty(), "the text {text:?} has no tokens; drop its row");
        cut += usize::from(is_cut);
        Ok((tokens, class))
    };
    let items: Vec<_> =
        texts.rows().map(encode).collect::<Result<_>>().context(path.display().to_string())?;
    if cut > 0 {
        tracing::warn!(
            "{}: {cut} of {} texts are cut to fit --context {context}",
            path.display(),
            items.len()
        );
    }
    Ok(items)
}

fn loader(items: Vec<Item>) -> DataLoader<Batch> {
    let collate = |items: Vec<Item>, device: &Device| {
        let shape @ [_, length] =
            [items.len(), items.iter().map(|(tokens, _)| tokens.len()).max().unwrap_or(0)];
        let places = || items.iter().flat_map(|(tokens, _)| (0..length).map(|place| tokens.get(place)));
        let tokens = places().map(|token| token.map_or(0, |&token| token as i32)).collect();
        let padding = places().map(|token| token.is_none()).collect();
        let labels: Vec<_> = items.iter().map(|&(_, class)| class as i32).collect();
        Batch {
            tokens: Tensor::from_data(TensorData::new(tokens, shape), device),
            padding: Tensor::from_data(TensorData::new(padding, shape), device),
            labels: Tensor::from_data(&labels[..], device),
        }
    };
    Source::items(items).collate(collate).batch_size(16)
}

fn setup(args: &Args) -> Result<(Classify, Data<Batch>)> {
    let read = |path| {
        let file = args
            .label_column
            .iter()
            .fold(args.table.apply(Csv::read(path)?)?, |file, column| file.label(column));
        file.texts(args.text_column.as_deref())
    };
    let texts = read(&args.data)?;
    let classes = texts.classes();
    ensure!(classes.len() > 1, "{}: every row has the same label; check --label-column", args.data.display());
    let pretrained = Pretrained::open(&args.model)?.with_labels(classes)?;
    // An unsupported model is the first thing to hear of, and lazy weights cost nothing.
    pretrained.init::<Bert>(&Device::flex())?;
    let (tokenizer, context) = (pretrained.tokenizer()?, tuning::context(&pretrained, args.context)?);

    let mut train = encode(&args.data, &texts, classes, &tokenizer, context)?;
    let held_out = match &args.val_data {
        Some(path) => encode(path, &read(path)?, classes, &tokenizer, context)?,
        None => {
            let mut seen = vec![0; classes.len()];
            let is_fifth = |(_, class): &mut Item| {
                seen[*class] += 1;
                seen[*class] % 5 == 0
            };
            train.extract_if(.., is_fifth).collect()
        }
    };
    ensure!(!held_out.is_empty(), "no class has the 5 rows that it takes to hold one out; give --val-data");
    let held_out = loader(held_out);
    let data = Data::new().train(loader(train).shuffle()).val(held_out.clone()).test(held_out);
    Ok((Classify(Tuning::new(pretrained, &args.tuning)?), data))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| {
            (options.max_epochs, options.log_every_n_steps) = (Some(3.into()), 10);
            options.gradient_clip_val = Some(1.0);
        })
        .defaults_for(|args, options| args.tuning.set_defaults(options))
        .run()
}
