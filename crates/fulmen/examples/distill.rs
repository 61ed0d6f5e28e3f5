//! Distils a small student from a frozen teacher: `cargo run --release -p fulmen --example distill`.

use std::path::PathBuf;

use anyhow::Context as _;
use burn::nn::loss::{CrossEntropyLoss, KLDivLossConfig, Reduction};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::{log_softmax, relu, softmax};
use clap::Parser;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::{checkpoint::Checkpoint, prelude::*};

const CLASSES: usize = 3;
const TEACHER_WIDTH: usize = 64;
const STUDENT_WIDTH: usize = 12;
const TEMPERATURE: f32 = 2.0;

/// Trains a teacher to tell the arms of a spiral apart, and then a student to imitate it.
#[derive(Parser)]
struct Args {
    /// Such as `dp` or `ddp_spawn`
    #[arg(long, default_value = "auto")]
    strategy: String,
    /// How many devices to train on
    #[arg(long, default_value_t = 1)]
    devices: usize,
}

#[derive(Module, Debug)]
struct Net {
    hidden: Linear,
    output: Linear,
}

impl Net {
    fn new(width: usize, device: &Device) -> Self {
        let layer = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { hidden: layer(2, width), output: layer(width, CLASSES) }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(x)))
    }
}

struct Classifier {
    width: usize,
    /// A checkpoint to learn from, beside the labels.
    teacher: Option<PathBuf>,
}

impl Task for Classifier {
    type Model = Net;
    type Batch = (Tensor<2>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Net> {
        Ok(Net::new(self.width, device))
    }

    // As a field of the model, the teacher would be in each of the student's checkpoints.
    fn configure_companions(&self, device: &Device, companions: &mut Companions) -> Result<()> {
        if let Some(path) = &self.teacher {
            companions.insert("teacher", Checkpoint::open(path)?.load_into(Net::new(TEACHER_WIDTH, device))?);
        }
        Ok(())
    }

    fn configure_optimizers(&self, _: &Net, plan: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(0.05).cosine(plan.estimated_stepping_batches()?))
    }

    fn training_step(&self, net: &Net, (x, y): Self::Batch, step: &mut Step) -> Result<Loss> {
        let logits = net.forward(x.clone());
        let mut loss = CrossEntropyLoss::new(None, step.device()).forward(logits.clone(), y);
        if self.teacher.is_some() {
            let targets = softmax(step.companion::<Net>("teacher")?.forward(x) / TEMPERATURE, 1);
            let guesses = log_softmax(logits / TEMPERATURE, 1);
            let divergence = KLDivLossConfig::new().init().forward(guesses, targets, Reduction::BatchMean);
            // Softening shrinks the gradients by the temperature's square.
            loss = loss * 0.1 + divergence * (0.9 * TEMPERATURE.powi(2));
        }
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Net, (x, y): Self::Batch, step: &mut Step) -> Result<()> {
        step.track("val_acc", Accuracy::default(), Classes::from_logits(net.forward(x), y));
        Ok(())
    }
}

/// A function of the index alone, because each spawned rank makes its own copy.
fn spiral(points: usize) -> DataLoader<(Tensor<2>, Tensor<1, Int>)> {
    let point = move |index: usize| {
        let (class, radius) = (index % CLASSES, 0.2 + 2.0 * index as f32 / points as f32);
        let angle = 2.0 * radius + std::f32::consts::TAU * class as f32 / CLASSES as f32;
        Ok(([radius * angle.cos(), radius * angle.sin()], class as i32))
    };
    Source::from_fn(points, point).collate(|items, device| {
        let (x, y): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        (
            Tensor::from_data(TensorData::new(x.concat(), [y.len(), 2]), device),
            Tensor::from_data(&y[..], device),
        )
    })
}

fn main() -> Result<()> {
    let args = Args::parse();
    let data = Data::new().train(spiral(512).shuffle()).val(spiral(127));
    // A global batch makes the result the same on any number of devices.
    let trainer = Trainer::builder().max_epochs(30).global_batch_size(64);
    let mut trainer = trainer.strategy(&args.strategy).devices(args.devices).build()?;

    let teacher = trainer.fit(Classifier { width: TEACHER_WIDTH, teacher: None }, &data)?.uninterrupted()?;
    let checkpoint = teacher.last_checkpoint.context("the teacher was not saved")?;
    let student = trainer.fit(Classifier { width: STUDENT_WIDTH, teacher: Some(checkpoint) }, &data)?;

    // Loading is strict, so it would fail if the checkpoint held any of the teacher.
    let saved = student.last_checkpoint.context("the student was not saved")?;
    let reloaded = Checkpoint::open(&saved)?.load_into(student.model)?;
    println!(
        "teacher: {} parameters, accuracy {:.3}",
        teacher.model.num_params(),
        teacher.metrics["val_acc"]
    );
    println!("student: {} parameters, accuracy {:.3}", reloaded.num_params(), student.metrics["val_acc"]);
    println!("saved in {}", saved.display());
    Ok(())
}
