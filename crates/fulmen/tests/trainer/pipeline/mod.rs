//! Models in stages.

mod arithmetic;
mod refusals;
mod schedule;
mod sharing;

use fulmen::accelerators::Cpu;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat, TrainerBuilder};

use crate::support::*;

fn two_devices() -> TrainerBuilder {
    quiet().strategy("pipeline").devices(2).max_epochs(1)
}

/// The first stage's input: the micro-batch's first item.
fn first_item(batch: &Batch) -> Tensor<1> {
    Tensor::from_floats([batch[0] as f32], &Device::flex())
}

/// A [`Pair`] whose stages are `a` and `b`, and whose loss is their result.
fn staged_pair(
    a: impl Fn(&Pair, Tensor<1>) -> Result<Tensor<1>> + Clone + Send + Sync + 'static,
    b: impl Fn(&Pair, Tensor<1>) -> Result<Tensor<1>> + Clone + Send + Sync + 'static,
) -> Script {
    script(|_, _, step| Ok(step.run_stages::<Tensor<1>>()?.into())).staged(move || {
        Stages::with_input(|batch, _| first_item(batch)).stage("a", a.clone()).stage("b", b.clone()).build()
    })
}

fn add_a(pair: &Pair, x: Tensor<1>) -> Result<Tensor<1>> {
    Ok(x + pair.a.val())
}

fn add_b(pair: &Pair, x: Tensor<1>) -> Result<Tensor<1>> {
    Ok(x + pair.b.val())
}

/// Devices with room for one weight.
struct Tiny;

impl Accelerator for Tiny {
    fn name(&self) -> &str {
        "tiny"
    }

    fn inventory(&self) -> Inventory {
        Cpu.inventory()
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(Self))
    }
}

impl Processor for Tiny {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn capacity(&self) -> Option<u64> {
        Some(4)
    }
}
