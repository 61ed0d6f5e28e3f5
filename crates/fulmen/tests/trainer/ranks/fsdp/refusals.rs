//! What `fsdp` cannot do ends in a named error, and never in a hang.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::optim::MuonConfig;
use burn::tensor::FloatDType;
use fulmen::accelerators::Cpu;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat};

use super::{data, fsdp};
use crate::ranks::each_in_a_job;
use crate::support::tower::Design;
use crate::support::*;

/// The CPU with so many bytes.
struct Small(u64);

impl Accelerator for Small {
    fn name(&self) -> &str {
        "small"
    }

    fn inventory(&self) -> Inventory {
        Cpu.inventory()
    }

    fn open(&self, _: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(Self(self.0)))
    }
}

impl Processor for Small {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.0)
    }
}

#[test]
fn what_cannot_be_sharded_is_refused_before_the_first_step() -> Result<()> {
    type Build = fn(&Device) -> Linear;
    let plain: Build = |device| LinearConfig::new(4, 4).init(device);
    let cases: [(Build, bool, &[&str]); _] = [
        (plain, true, &["Muon may need all of `weight`", "choose `sharded`"]),
        (
            |device| LinearConfig::new(4, 4).with_layout(LinearLayout::Col).init(device),
            false,
            &["`weight` is saved in another layout", "choose `sharded`"],
        ),
        (
            |device| Linear {
                weight: Param::from_tensor(Tensor::<2>::ones([2, 2], device).cast(FloatDType::F64)),
                bias: None,
            },
            false,
            &["`weight` is in f64", "choose `ddp`"],
        ),
        (
            |device| Linear {
                weight: Param::from_tensor(Tensor::full([2, 2], std::process::id(), device)),
                bias: None,
            },
            false,
            &["has built another `weight` than rank 0", "device's generator"],
        ),
    ];
    each_in_a_job(cases.len(), |index, _| {
        let (model, has_muon, words) = cases[index];
        let task = Script::new(model, |_, _, _| panic!("a step has run"));
        let task = if has_muon {
            task.optimized(|| Optimization::new(MuonConfig::new().build(), 0.1))
        } else {
            task
        };
        assert_fails(fsdp(quiet()).build()?.fit(task, data()), words);
        Ok(())
    })
}

#[test]
fn a_block_must_fit_with_its_gradient() -> Result<()> {
    // A block has 217 weights, and the model 945.
    let fit = |bytes| {
        fsdp(quiet())
            .custom_accelerator(Small(bytes))
            .max_steps(1)
            .build()?
            .fit(Design::default().task(), data())
    };
    fit(217 * 8)?;
    assert_fails(fit(217 * 8 - 1), &["the block with `blocks.0.", "needs 1736 bytes", "lower bucket_cap_mb"]);
    Ok(())
}

#[test]
fn a_step_that_goes_around_val_is_named() -> Result<()> {
    let task = script(|pair, _, _| Ok(pair.b.base().sum().into()));
    assert_fails(
        fsdp(quiet()).build()?.fit(task, data()),
        &["reads `b` through a visitor or `base`", "use `val`"],
    );
    Ok(())
}

#[test]
fn a_step_that_fails_ends_the_ranks_that_wait_for_weights() -> Result<()> {
    let design = Design::default();
    let task = Script::new(
        move |device| design.model(device),
        move |tower, batch, step| {
            anyhow::ensure!((step.rank(), step.progress().global_step()) != (1, 2), "bad luck");
            Ok(design.loss(tower, &batch, step.device()).into())
        },
    );
    assert_fails(fsdp(quiet()).build()?.fit(task, data()), &["training step 3", "bad luck"]);
    Ok(())
}
