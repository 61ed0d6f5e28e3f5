//! Teaches a pretrained ResNet new classes: `cargo run --release -p fulmen --features models --example finetune`.

#[path = "common/images.rs"]
mod images;

use std::path::PathBuf;
use std::process::ExitCode;

use burn::nn::interpolate::{Interpolate2dConfig, InterpolateMode};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::FloatDType;
use fulmen::cli::Cli;
use fulmen::loggers::TensorBoardLogger;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::models::{ModelConfig, Pretrained, ResNet};
use fulmen::optim::Group;
use fulmen::prelude::*;
use images::{Batch, DataArgs, Images};
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

/// The backbone shrinks an image 32 times, so smaller ones are enlarged to this side.
const LEAST_SIDE: usize = 64;

/// Teaches an ImageNet ResNet new classes.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    #[command(flatten)]
    #[serde(flatten)]
    data: DataArgs,
    /// A ResNet of timm's or transformers': a name on the Hugging Face Hub, or a folder in its layout
    #[arg(long, value_name = "NAME|FOLDER", default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// Train all layers, and not only the new head
    #[arg(long)]
    #[serde(default)]
    train_all: bool,
    /// In place of --model, a ResNet-18 as one PyTorch safetensors file
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
}

#[derive(Module, Debug)]
struct Net {
    backbone: ResNet,
    head: Linear,
}

struct Finetune {
    pretrained: Pretrained,
    train_all: bool,
    size: [usize; 2],
    classes: usize,
}

impl Finetune {
    fn with_head(&self, backbone: ResNet, device: &Device) -> Net {
        let head = LinearConfig::new(backbone.width(), self.classes).init(device);
        // Freezing also holds batch norm at its ImageNet statistics.
        Net { backbone: if self.train_all { backbone } else { backbone.freeze() }, head }
    }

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
        Ok(self.with_head(self.pretrained.load(device)?, device))
    }

    fn configure_architecture(&self, device: &Device) -> Result<Net> {
        Ok(self.with_head(self.pretrained.init(device)?, device))
    }

    fn configure_optimizers(&self, _: &Net, _: &Plan) -> Result<Optimization> {
        // Pretrained layers need far smaller steps than a new one.
        let adamw = Optimization::adamw(1e-2);
        Ok(if self.train_all { adamw.group(Group::matching("backbone").lr(3e-4)) } else { adamw })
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
    let pretrained = match &args.weights {
        Some(file) => Pretrained::from_file(file, ModelConfig::parse(r#"{"architecture": "resnet18"}"#)?),
        None => Pretrained::open(&args.model)?,
    };
    // With no labels it has no head of its own, and gives its features.
    let pretrained = pretrained.with_labels(&[])?;
    let size = images.size.map(|side| side.max(LEAST_SIDE));
    Ok((
        Finetune { pretrained, train_all: args.train_all, size, classes: images.classes.len() },
        images.batches(32),
    ))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults(|options| (options.max_epochs, options.log_every_n_steps) = (Some(3.into()), 10))
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .run()
}
