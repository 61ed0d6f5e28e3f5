//! Trains a new head on a frozen ResNet-18: `cargo run --release -p fulmen --example finetune`.

mod download;
#[path = "../common/images.rs"]
mod images;
mod resnet;

use std::path::PathBuf;
use std::process::ExitCode;

use burn::nn::interpolate::{Interpolate2dConfig, InterpolateMode};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::FloatDType;
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::prelude::*;
use images::{Batch, DataArgs, Images};
use resnet::ResNet18;
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// The backbone shrinks an image 32 times, so smaller ones are enlarged to this side.
const LEAST_SIDE: usize = 64;

/// Teaches an ImageNet ResNet-18 new classes, with its backbone frozen.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    #[command(flatten)]
    #[serde(flatten)]
    data: DataArgs,
    /// A ResNet-18 as PyTorch safetensors [default: timm/resnet18.a1_in1k, from Hugging Face]
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
}

#[derive(Module, Debug)]
struct Net {
    backbone: ResNet18,
    head: Linear,
}

struct Finetune {
    weights: PathBuf,
    size: [usize; 2],
    classes: usize,
}

impl Finetune {
    /// Shows grey images to the network as it saw ImageNet's.
    fn logits(&self, net: &Net, pixels: Tensor<4>, step: &Step) -> Tensor<2> {
        let channels =
            |values: [f32; 3]| Tensor::<1>::from_floats(values, &pixels.device()).reshape([1, 3, 1, 1]);
        let (mean, deviation) = (channels([0.485, 0.456, 0.406]), channels([0.229, 0.224, 0.225]));
        let resize =
            Interpolate2dConfig::new().with_output_size(Some(self.size)).with_mode(InterpolateMode::Linear);
        let grey = (resize.init().forward(pixels) + 1) / 2;
        let features = net.backbone.forward(((grey - mean) / deviation).cast(step.dtype()));
        net.head.forward(features).cast(FloatDType::F32)
    }
}

impl Task for Finetune {
    type Model = Net;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Net> {
        // Freezing also holds batch norm at its ImageNet statistics.
        let backbone = ResNet18::pretrained(&self.weights, device)?.freeze();
        Ok(Net { backbone, head: LinearConfig::new(resnet::FEATURES, self.classes).init(device) })
    }

    fn configure_optimizers(&self, _: &Net, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(1e-2))
    }

    fn training_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = CrossEntropyLoss::new(None, step.device())
            .forward(self.logits(net, batch.pixels, step), batch.labels);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<()> {
        let logits = self.logits(net, batch.pixels, step);
        let loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), batch.labels.clone());
        step.log("val_loss", loss);
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits, batch.labels));
        Ok(())
    }
}

fn setup(args: &Args) -> Result<(Finetune, Data<Batch>)> {
    let images = Images::load(&args.data)?;
    let weights = args.weights.clone().map_or_else(download::resnet18, Ok)?;
    let size = images.size.map(|side| side.max(LEAST_SIDE));
    Ok((Finetune { weights, size, classes: images.classes.len() }, images.batches(32)))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| (options.max_epochs, options.log_every_n_steps) = (Some(3.into()), 10))
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .run()
}
