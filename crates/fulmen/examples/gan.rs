//! Draws digits with a conditional GAN: `cargo run --release -p fulmen --example gan`.
//!
//! Each batch runs in two phases, each with an optimizer of its own. TensorBoard shows the drawings.

#[path = "common/images.rs"]
mod images;

use std::process::ExitCode;

use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::tensor::Distribution;
use burn::tensor::FloatDType;
use burn::tensor::activation::{leaky_relu, log_sigmoid};
use fulmen::cli::Cli;
use fulmen::logger::Image;
use fulmen::loggers::TensorBoardLogger;
use fulmen::prelude::*;
use images::{Batch, DataArgs, Images};
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const NOISE: usize = 32;

/// Trains a generator to draw each class, against a discriminator that tells drawings from data.
#[derive(clap::Args, Serialize, Deserialize)]
struct Args {
    #[command(flatten)]
    #[serde(flatten)]
    data: DataArgs,
}

/// A perceptron that is also told a class.
#[derive(Module, Debug)]
struct Conditional {
    class: Embedding,
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Conditional {
    fn new(inputs: usize, classes: usize, outputs: usize, device: &Device) -> Self {
        const CODE: usize = 16;
        const WIDTH: usize = 128;
        Self {
            class: EmbeddingConfig::new(classes, CODE).init(device),
            input: LinearConfig::new(inputs + CODE, WIDTH).init(device),
            hidden: LinearConfig::new(WIDTH, WIDTH).init(device),
            output: LinearConfig::new(WIDTH, outputs).init(device),
        }
    }

    fn forward(&self, x: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<2> {
        let code = self.class.forward(classes.unsqueeze_dim(1)).flatten(1, 2);
        let x = Tensor::cat(vec![x.cast(code.dtype()), code], 1);
        let x = leaky_relu(self.input.forward(x), 0.2);
        self.output.forward(leaky_relu(self.hidden.forward(x), 0.2)).cast(FloatDType::F32)
    }
}

#[derive(Module, Debug)]
struct Players {
    generator: Conditional,
    discriminator: Conditional,
}

impl Players {
    fn draw(&self, classes: Tensor<1, Int>, device: &Device) -> Tensor<2> {
        let noise = Tensor::random([classes.dims()[0], NOISE], Distribution::Normal(0.0, 1.0), device);
        self.generator.forward(noise, classes).tanh()
    }
}

struct Gan {
    size: [usize; 2],
    classes: usize,
}

impl Task for Gan {
    type Model = Players;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Players> {
        let pixels = self.size[0] * self.size[1];
        Ok(Players {
            generator: Conditional::new(NOISE, self.classes, pixels, device),
            discriminator: Conditional::new(pixels, self.classes, 1, device),
        })
    }

    fn configure_optimizers(&self, _: &Players, _: &Plan) -> Result<Optimization> {
        let phase = |player| (player, Optimization::adam(1e-3).betas(0.5, 0.999).only(player));
        Ok(Optimization::phases([phase("discriminator"), phase("generator")]))
    }

    fn training_step(&self, players: &Players, batch: Batch, step: &mut Step) -> Result<Loss> {
        let realness = |pixels| players.discriminator.forward(pixels, batch.labels.clone());
        let drawn = realness(players.draw(batch.labels.clone(), step.device()));
        let loss = match step.phase() {
            "generator" => -log_sigmoid(drawn).mean(),
            _ => -(log_sigmoid(realness(batch.pixels.flatten(1, 3))) + log_sigmoid(-drawn)).mean(),
        };
        step.log(&format!("{}_loss", step.phase()), &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Gan {
    /// Logs a sheet of drawings, with a column for each of the first classes.
    fn on_train_epoch_end(&mut self, ctx: &mut Context) -> Result<()> {
        let (rows, columns, [height, width]) = (6, self.classes.min(16), self.size);
        let players: Players = ctx.evaluation_model().expect("the model is this task's");
        let classes = Tensor::arange(0..columns as i64, ctx.device()).repeat_dim(0, rows);
        let drawings = ctx.seeded(|| players.draw(classes, ctx.device()));
        let sheet = drawings.reshape([rows, columns, height, width]).swap_dims(1, 2);
        ctx.log_image(
            "drawings",
            Image::from_tensor((sheet.reshape([1, rows * height, columns * width]) + 1) / 2)?,
        );
        Ok(())
    }
}

fn setup(args: &Args) -> Result<(Gan, Data<Batch>)> {
    let images = Images::load(&args.data)?;
    Ok((Gan { size: images.size, classes: images.classes.len() }, images.batches(64)))
}

fn main() -> ExitCode {
    Cli::new(setup)
        // A GAN's losses say little about its drawings, so there is nothing to validate.
        .defaults(|options| {
            (options.max_epochs, options.limit_val_batches) = (Some(100.into()), Some(0.into()))
        })
        .trainer(|_, trainer| trainer.logger(TensorBoardLogger::new()))
        .run()
}
