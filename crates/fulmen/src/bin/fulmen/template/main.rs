//! Fits a small network to a wave. Replace the model, the steps and the data with your own.

use std::process::ExitCode;

use burn::nn::{Linear, LinearConfig};
use fulmen::cli::Cli;
use fulmen::prelude::*;

/// Fits a small network to a wave.
#[derive(Clone, clap::Args, serde::Serialize, serde::Deserialize)]
struct Regression {
    /// Units in the hidden layer
    #[arg(long, default_value = "32")]
    width: std::num::NonZero<usize>,
    /// The peak learning rate
    #[arg(long, default_value_t = 0.05)]
    lr: f64,
}

#[derive(Module, Debug)]
struct Net {
    hidden: Linear,
    output: Linear,
}

/// Inputs and targets, a row for each item.
type Batch = (Tensor<2>, Tensor<2>);

impl Net {
    fn loss(&self, (inputs, targets): Batch, step: &Step) -> Tensor<1> {
        let outputs = self.output.forward(self.hidden.forward(inputs.cast(step.dtype())).tanh());
        (outputs.cast(targets.dtype()) - targets).square().mean()
    }
}

impl Task for Regression {
    type Model = Net;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Net> {
        let layer = |from, to| LinearConfig::new(from, to).init(device);
        Ok(Net { hidden: layer(1, self.width.get()), output: layer(self.width.get(), 1) })
    }

    fn configure_optimizers(&self, _: &Net, plan: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(self.lr).cosine(plan.estimated_stepping_batches()?))
    }

    fn training_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = net.loss(batch, step);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<()> {
        step.log("val_loss", net.loss(batch, step));
        Ok(())
    }
}

/// Points of a sine, evenly spaced from -3 to 3.
fn wave(points: usize) -> DataLoader<Batch> {
    let collate = |xs: Vec<f32>, device: &Device| {
        let inputs: Tensor<2> = Tensor::<1>::from_floats(&xs[..], device).unsqueeze_dim(1);
        (inputs.clone(), inputs.sin())
    };
    Source::from_fn(points, move |index| Ok(6.0 * index as f32 / points as f32 - 3.0))
        .collate(collate)
        .batch_size(32)
}

fn main() -> ExitCode {
    Cli::new(|task: &Regression| Ok((task.clone(), Data::new().train(wave(1000).shuffle()).val(wave(101)))))
        .defaults(|options| options.max_epochs = Some(10.into()))
        .run()
}
