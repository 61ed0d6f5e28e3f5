//! Collectives inside a step give the update of one device that has the whole batch.

use burn::nn::loss::CrossEntropyLoss;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{Gathered, TrainerBuilder};

use crate::support::noisy::{self, assert_close, values};
use crate::support::tower::{Design, Tower};
use crate::support::*;

/// Each item must find its partner among those of all items.
fn contrastive() -> Script<Tower> {
    let design = Design::default();
    let loss = move |tower: &Tower, batch: Batch, step: &mut Step| -> Result<Tensor<1>> {
        let (partners, device) = (batch.iter().map(|item| item + 5).collect(), step.device());
        let Gathered { tensor: keys, offset, .. } = step.gather(design.encode(tower, &partners, device))?;
        let targets = Tensor::arange(offset as i64..(offset + batch.len()) as i64, device);
        let logits = design.encode(tower, &batch, device).matmul(keys.transpose()) * 0.1;
        Ok(CrossEntropyLoss::new(None, device).forward(logits, targets))
    };
    let task = Script::new(
        move |device| design.model(device),
        move |tower, batch, step| Ok(loss(tower, batch, step)?.into()),
    );
    task.optimized(|| Optimization::sgd(0.05)).validated(move |tower, batch, step| {
        let loss = loss(tower, batch, step)?;
        step.log("val_loss", loss);
        Ok(())
    })
}

/// The batches have 8, 8 and 2 items, so the shares are uneven, and at last some device has none.
fn result_of(task: &Script<Tower>, builder: TrainerBuilder) -> Result<Vec<f32>> {
    let fitted =
        builder.global_batch_size(8).max_epochs(2).build()?.fit(task.clone(), (numbers(18), numbers(9)))?;
    Ok([values(&fitted.model), vec![fitted.metrics["val_loss"] as f32]].concat())
}

fn assert_equals_one_device(on_devices: fn(TrainerBuilder) -> TrainerBuilder) -> Result<()> {
    let normalized = Design { is_tuned: true, has_batch_norm: true, ..Design::default() }.task();
    for (task, synchronizes) in [(contrastive(), false), (normalized, true)] {
        let alone = result_of(&task, quiet())?;
        for recomputes in [false, true] {
            let builder =
                on_devices(quiet()).sync_batchnorm(synchronizes).activation_checkpointing(recomputes);
            assert_close(&result_of(&task, builder)?, &alone);
        }
    }
    Ok(())
}

#[test]
fn negatives_and_statistics_span_three_threads() -> Result<()> {
    assert_equals_one_device(|builder| builder.strategy("dp").devices(3))
}

#[test]
fn negatives_and_statistics_span_three_ranks() -> Result<()> {
    assert_equals_one_device(|builder| builder.strategy("ddp").devices(3))?;
    assert_equals_one_device(|builder| builder.strategy("ddp").devices(3).bucket_cap_mb(1e-6))?;
    assert_equals_one_device(|builder| builder.strategy("sharded").devices(3).bucket_cap_mb(1e-6))?;
    assert_equals_one_device(|builder| builder.strategy("fsdp").devices(3).bucket_cap_mb(1e-6))
}

#[test]
fn negatives_and_statistics_span_the_threads_of_two_ranks() -> Result<()> {
    assert_equals_one_device(|builder| builder.strategy("ddp2").num_nodes(2).devices(2).bucket_cap_mb(1e-6))
}

#[test]
fn synchronized_statistics_are_kept_in_f32_under_a_mixed_precision() -> Result<()> {
    let task = Design { is_tuned: true, has_batch_norm: true, ..Design::default() }.task();
    let mixed = || quiet().precision(Precision::MixedBf16);
    let alone = result_of(&task, mixed())?;
    let distance = |synchronizes| -> Result<f32> {
        let together = result_of(&task, mixed().strategy("ddp").devices(3).sync_batchnorm(synchronizes))?;
        Ok(together.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max))
    };
    let (synchronized, apart) = (distance(true)?, distance(false)?);
    assert!(synchronized < 0.1 * apart, "{synchronized} and {apart}");
    Ok(())
}

#[test]
fn a_device_that_skips_still_gives_its_rows_a_gradient_and_one_that_does_not_gather_adds_none() -> Result<()>
{
    let task = script(|pair, batch, step| {
        Ok(match batch[0] {
            0 => step.gather(pair.slope(1.0))?.tensor.sum().into(),
            1 => step.gather(pair.b.val() * 4.0).map(|_| Loss::skip())?,
            _ => pair.slope(5.0).into(),
        })
    });
    for strategy in ["dp", "ddp", "fsdp"] {
        let builder = quiet().strategy(strategy).devices(3).global_batch_size(3).max_steps(1);
        assert_eq!(
            builder.build()?.fit(task.clone(), numbers(3))?.model.values(),
            [-3.0, -2.0],
            "{strategy}"
        );
    }
    Ok(())
}

#[test]
fn ranks_that_gather_unlike_tensors_are_named() -> Result<()> {
    let task = script(|pair, batch, step| {
        Ok(step.gather(pair.a.val().expand([2, batch[0] + 1]))?.tensor.sum().into())
    });
    let outcome = quiet().strategy("ddp").devices(2).build()?.fit(task, numbers(2));
    assert_fails(outcome, &["[2, 1]", "[2, 2]", "may differ only in their first axis"]);
    Ok(())
}

#[test]
fn what_cannot_be_synchronized_is_refused() -> Result<()> {
    let (on, pipeline) =
        (|| quiet().sync_batchnorm(true).devices(2), || quiet().strategy("pipeline").devices(2));
    assert_refused(
        on().strategy("dp").build()?.fit(noisy::task(), noisy::data()),
        &["`BatchNorm::forward`", "`tuned`"],
    );
    assert_refused(on().strategy("pipeline").build(), &["sync_batchnorm is set", "choose `ddp`"]);
    assert_refused(on().auto_micro_batches(true).build(), &["would change the statistics"]);

    let gathering = Script::new(
        |device| burn::nn::LinearConfig::new(2, 2).init(device),
        |_, _, step| {
            let output: Tensor<2> = step.run_stages()?;
            Ok(step.gather(output)?.tensor.mean().into())
        },
    );
    let gathering = gathering.staged(|| {
        Stages::with_input(|batch: &Batch, _| noisy::features(batch, &Device::flex()).0)
            .stage("weight", |layer: &burn::nn::Linear, x| Ok(x.matmul(layer.weight.val())))
            .stage("bias", |layer, x| Ok(x + layer.bias.as_ref().unwrap().val().unsqueeze()))
            .build()
    });
    assert_refused(
        pipeline().build()?.fit(gathering, numbers(2)),
        &["gathers across devices", "choose `ddp`"],
    );
    Ok(())
}
