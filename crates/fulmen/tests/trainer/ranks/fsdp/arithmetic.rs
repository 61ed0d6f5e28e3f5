//! The weights are those of `ddp`, whatever the model and the options.

use burn::optim::RmsPropConfig;
use fulmen::TrainerBuilder;
use fulmen::callbacks::{StagedUnfreezing, WeightAveraging};
use fulmen::optim::Group;
use fulmen::options::Precision;
use fulmen::prelude::*;

use super::{data, fsdp};
use crate::support::noisy::{assert_close, values};
use crate::support::tower::{Design, Tower};
use crate::support::*;

type Configure = fn(TrainerBuilder) -> TrainerBuilder;

fn assert_equals_ddp(task: &Script<Tower>, configure: Configure, case: &str) -> Result<()> {
    let run = |strategy| -> Result<_> {
        let fitted =
            configure(fsdp(quiet()).strategy(strategy).max_epochs(2)).build()?.fit(task.clone(), data())?;
        Ok([values(&fitted.model), vec![fitted.metrics["val_loss"] as f32]].concat())
    };
    let (ddp, once, again) = (run("ddp")?, run("fsdp")?, run("fsdp")?);
    assert!(once.iter().zip(&ddp).all(|(a, b)| (a - b).abs() <= 1e-5), "{case}: {once:?}, {ddp:?}");
    assert_eq!(once, again, "{case}");
    Ok(())
}

#[test]
fn the_first_weights_are_those_of_one_device() -> Result<()> {
    let first = |builder: TrainerBuilder| -> Result<_> {
        let task = Design { has_batch_norm: true, has_lora: true, ..Design::default() }.task();
        Ok(values(&builder.max_steps(0).build()?.fit(task, data())?.model))
    };
    assert_eq!(first(fsdp(quiet()))?, first(quiet())?);
    Ok(())
}

#[test]
fn every_kind_of_model_trains_as_under_ddp() -> Result<()> {
    for bits in 0..16 {
        let [is_tuned, is_noisy, has_lora, is_routed] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let dropout = if is_noisy { 0.2 } else { 0.0 };
        let task = Design { is_tuned, has_batch_norm: is_noisy, dropout, has_lora, is_routed }.task();
        assert_equals_ddp(&task, |builder| builder, &format!("design {bits}"))?;
        assert_equals_ddp(
            &task,
            |builder| builder.activation_checkpointing(true),
            &format!("recomputed {bits}"),
        )?;
    }
    Ok(())
}

#[test]
fn every_option_trains_as_under_ddp() -> Result<()> {
    let options: [Configure; _] = [
        // In a micro-batch of one item a variance can be 0, and batch norm then magnifies the last bit.
        |builder| {
            builder.global_batch_size(22).max_epochs(8).accumulate_grad_batches(2).gradient_clip_val(0.05)
        },
        |builder| builder.bucket_cap_mb(0.0),
        |builder| builder.bucket_cap_mb(25.0),
        |builder| builder.precision(Precision::MixedBf16),
        |builder| builder.precision(Precision::Mixed16),
        |builder| builder.precision(Precision::TrueBf16).stochastic_rounding(true),
        |builder| builder.callback(WeightAveraging::ema(0.5)).detect_anomaly(true),
        |builder| builder.callback(StagedUnfreezing::new([(1, "blocks.1")])),
    ];
    let task = Design { is_tuned: true, has_batch_norm: true, dropout: 0.2, ..Design::default() }.task();
    options
        .into_iter()
        .enumerate()
        .try_for_each(|(index, it)| assert_equals_ddp(&task, it, &format!("option {index}")))
}

#[test]
fn groups_and_phases_train_as_under_ddp() -> Result<()> {
    let groups = || {
        let up = Group::matching("*.up").optimizer(RmsPropConfig::new().build()).lr(1e-3);
        Optimization::adamw(0.01).group(up).group(Group::matching("*.norm").weight_decay(0.0))
    };
    let phases = || {
        Optimization::phases(["embedding", "blocks"].map(|part| (part, Optimization::adam(0.01).only(part))))
    };
    assert_equals_ddp(&Design::default().task().optimized(groups), |builder| builder, "groups")?;
    assert_equals_ddp(&Design::default().task().optimized(phases), |builder| builder, "phases")
}

#[test]
fn ranks_that_skip_or_use_other_weights_give_one_devices_result() -> Result<()> {
    let task = script(|pair, batch, _| {
        Ok(match batch[0] % 4 {
            0 => pair.slope(1.0).into(),
            1 => (pair.b.val() * 4.0).into(),
            2 => {
                drop(pair.b.val() * pair.a.val());
                Loss::skip()
            }
            _ => Loss::skip(),
        })
    });
    let run = |builder: TrainerBuilder| -> Result<_> {
        Ok(builder
            .global_batch_size(5)
            .batch_size(1)
            .max_epochs(1)
            .build()?
            .fit(task.clone(), numbers(11))?
            .model
            .values())
    };
    assert_close(&run(fsdp(quiet()))?, &run(quiet())?);
    Ok(())
}
