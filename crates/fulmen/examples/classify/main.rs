//! Classifies images or table rows: `cargo run --release -p fulmen --example classify -- --help`.

#[path = "../common/images.rs"]
mod images;
mod model;

use std::process::ExitCode;

use anyhow::ensure;
use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use burn::tensor::activation::softmax;
use fulmen::Error;
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::optim::Moment;
use fulmen::prelude::*;
use images::{Batch, DataArgs, Images};
use model::Net;
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// Trains a classifier. With no arguments it learns to read handwritten digits.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    #[command(flatten)]
    #[serde(flatten)]
    data: DataArgs,
    /// The network
    #[arg(long, default_value = "mlp")]
    model: Architecture,
    /// The share of hidden units to drop in training
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    dropout: f64,
    /// The learning rate at the first step
    #[arg(long, value_name = "X", default_value_t = 2e-3, allow_negative_numbers = true)]
    lr: f64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Architecture {
    Mlp,
    Cnn,
}

struct Classifier {
    architecture: Architecture,
    size: [usize; 2],
    classes: Vec<String>,
    dropout: f64,
    lr: f64,
}

/// The network computes in the run's precision, and the loss always in f32.
fn logits(net: &Net, pixels: Tensor<4>, step: &Step) -> Tensor<2> {
    net.forward(pixels.cast(step.dtype())).cast(FloatDType::F32)
}

impl Task for Classifier {
    type Model = Net;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Net> {
        let build = match self.architecture {
            Architecture::Mlp => Net::mlp,
            Architecture::Cnn => Net::cnn,
        };
        Ok(build(self.size, self.classes.len(), self.dropout, device))
    }

    fn configure_optimizers(&self, _: &Net, _: &Plan) -> Result<Optimization> {
        // This decay has no end to aim for, so a finished run can be resumed with a larger limit.
        Ok(Optimization::adamw(self.lr).schedule(|now: &Moment| 1.0 / (1.0 + now.updates as f64 / 500.0)))
    }

    fn training_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<Loss> {
        let logits = logits(net, batch.pixels, step);
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits, batch.labels);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<()> {
        let logits = logits(net, batch.pixels, step);
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), batch.labels.clone());
        step.log("val_loss", loss);
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits, batch.labels));
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Prediction {
    class: String,
    probability: f32,
}

impl Predict for Classifier {
    type Output = Prediction;

    fn predict_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<Vec<Prediction>> {
        let (probabilities, classes) = softmax(logits(net, batch.pixels, step), 1).max_dim_with_indices(1);
        let rows = classes.try_into_vec_as::<u32>()?.into_iter().zip(probabilities.try_into_vec_as()?);
        let name = |class: u32| self.classes[class as usize].clone();
        Ok(rows.map(|(class, probability)| Prediction { class: name(class), probability }).collect())
    }
}

fn setup(&Args { ref data, model, dropout, lr }: &Args) -> Result<(Classifier, Data<Batch>)> {
    ensure!(
        (0.0..1.0).contains(&dropout),
        Error::Config(format!("dropout = {dropout:?} is out of range; give 0 or more, below 1"))
    );
    let images = Images::load(data)?;
    let [height, width] = images.size;
    ensure!(
        model != Architecture::Cnn || height.min(width) >= 4,
        Error::Config(format!("model = `cnn` needs images of 4×4 or more, not {height}×{width}; use `mlp`"))
    );
    let data = images.batches(if model == Architecture::Cnn { 64 } else { 128 });
    Ok((Classifier { architecture: model, size: images.size, classes: images.classes, dropout, lr }, data))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| options.max_epochs = Some(20.into()))
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .with_predict()
        .run()
}
