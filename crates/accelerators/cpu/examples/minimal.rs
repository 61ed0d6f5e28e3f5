//! Fits a line with `fulmen-core` and `fulmen-cpu` alone: no names, default callbacks or loggers.

use anyhow::{Result, ensure};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use fulmen_core::data::Source;
use fulmen_core::{Loss, Optimization, Plan, Step, Task, Trainer};

struct Line;

impl Task for Line {
    type Model = Linear;
    type Batch = Tensor<2>;

    fn configure_model(&self, device: &Device) -> Result<Linear> {
        Ok(LinearConfig::new(1, 1).init(device))
    }

    fn configure_optimizers(&self, _: &Linear, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(0.3))
    }

    fn training_step(&self, line: &Linear, x: Tensor<2>, _: &mut Step) -> Result<Loss> {
        Ok((line.forward(x.clone()) - (x * 3 + 1)).square().mean().into())
    }
}

fn main() -> Result<()> {
    let points = Source::from_fn(64, |index| Ok(index as f32 / 32.0 - 1.0))
        .collate(|xs, device| Tensor::<1>::from_floats(&xs[..], device).unsqueeze_dim(1));
    let mut trainer = Trainer::on(fulmen_cpu::Cpu).max_epochs(20).enable_checkpointing(false).build()?;
    let fitted = trainer.fit(Line, points.batch_size(16).shuffle())?;
    let slope: f32 = fitted.model.weight.val().into_scalar();
    println!("slope: {slope}");
    ensure!((slope - 3.0).abs() < 0.01, "it should have found a slope of 3");
    Ok(())
}
