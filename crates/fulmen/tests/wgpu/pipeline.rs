//! A pipeline over devices that really differ. On the CPU all are one, and a tensor that was left on
//! the wrong one would go unnoticed.

use fulmen::accelerators::Cpu;
use fulmen::accelerators::Wgpu;
use fulmen::options::{Balance, Recompute};
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat};

use crate::replay::replay;
use crate::support::noisy::{self, assert_close, values};
use crate::support::{quiet, silent};

/// The CPU and a wgpu device, with the CPU at this index.
struct Mixed(usize);

impl Accelerator for Mixed {
    fn name(&self) -> &str {
        "mixed"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(2)
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        let opened = if seat.index == self.0 { Cpu.open(seat)? } else { Wgpu.open(seat)? };
        Ok(Box::new(Plain(opened.device())))
    }
}

/// Without the CPU's fast paths, which only fit its own tensors.
struct Plain(Device);

impl Processor for Plain {
    fn device(&self) -> Device {
        self.0.clone()
    }
}

#[test]
fn stages_on_different_devices_match_pytorch() -> Result<()> {
    replay(|builder, global| {
        let pipeline =
            builder.accelerator("mixed").custom_accelerator(Mixed(1)).strategy("pipeline").devices(2);
        pipeline.batch_size(global).pipeline_chunks(2).pipeline_recompute(Recompute::ExceptLast)
    })
}

#[test]
fn weights_and_their_state_follow_their_stages_through_a_rebalance_and_a_resume() -> Result<()> {
    // The two kinds of device draw different numbers, so there is no dropout, and the CPU draws the weights.
    let task = || noisy::staged_task().with_model(|device| noisy::Net::new(6, 0.0, device));
    let pipeline = |builder: fulmen::TrainerBuilder| {
        let averaging = fulmen::callbacks::WeightAveraging::ema(0.5);
        builder.strategy("pipeline").devices(2).pipeline_chunks(1).gradient_clip_val(0.5).callback(averaging)
    };
    let expected = pipeline(quiet().accelerator("cpu")).max_steps(8).build()?.fit(task(), noisy::data())?;

    let dir = tempfile::tempdir()?;
    let fit = |steps: u64, balance: Balance| -> Result<_> {
        let builder = pipeline(silent().custom_accelerator(Mixed(0))).run_dir(dir.path()).resume("auto");
        Ok(builder.pipeline_balance(balance).max_steps(steps).build()?.fit(task(), noisy::data())?.model)
    };
    pipeline(silent().accelerator("cpu"))
        .run_dir(dir.path())
        .max_steps(0)
        .build()?
        .fit(task(), noisy::data())?;
    assert_eq!(fit(2, [2, 1].into())?.devices().len(), 2);
    fit(4, [1, 2].into())?;
    assert_close(&values(&fit(8, Balance::Time)?), &values(&expected.model));
    Ok(())
}
