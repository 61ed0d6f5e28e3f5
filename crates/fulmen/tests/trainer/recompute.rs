//! A recomputed block draws the same masks and updates the same statistics as one that is not.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::Param;
use burn::nn::{Dropout, DropoutConfig};
use fulmen::options::{Precision, Recompute};
use fulmen::prelude::*;
use fulmen::{TrainerBuilder, ops};

use crate::support::noisy::{assert_close, values};
use crate::support::tower::{Block, Design};
use crate::support::*;

#[test]
fn the_option_changes_no_mask_statistic_or_weight() -> Result<()> {
    for bits in 0..16 {
        let [is_tuned, has_lora, is_mixed, has_threads] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let design = Design { is_tuned, has_lora, has_batch_norm: true, dropout: 0.3, is_routed: false };
        let run = |recomputes| -> Result<_> {
            let builder =
                quiet().strategy("dp").devices(1 + usize::from(has_threads)).batch_size(6).max_epochs(2);
            let builder = builder.precision(if is_mixed { Precision::MixedBf16 } else { Precision::True32 });
            Ok(values(
                &builder.activation_checkpointing(recomputes).build()?.fit(design.task(), numbers(15))?.model,
            ))
        };
        // A tensor's gradients may be added in another order.
        assert_close(&run(true)?, &run(false)?);
    }
    Ok(())
}

#[test]
fn a_pipelines_stages_may_recompute_their_blocks() -> Result<()> {
    let design = Design { dropout: 0.3, has_batch_norm: true, ..Design::default() };
    let stages = || {
        let block = |index: usize| {
            move |blocks: &Vec<Block>, x| {
                Ok(ops::recomputable(&blocks[index], x, |block, x| block.forward(x, true)))
            }
        };
        let input = |batch: &Batch, _| {
            Tensor::<2>::full([4, 7], batch[0] as f32, &Device::flex()).cumsum(0).cumsum(1).sin()
        };
        Stages::with_input(input).stage("0", block(0)).stage("1", block(1)).build()
    };
    let task = Script::new(
        move |device| design.model(device).blocks[..2].to_vec(),
        |_, _, step| Ok(step.run_stages::<Tensor<2>>()?.square().mean().into()),
    );
    let run = |builder: TrainerBuilder| -> Result<_> {
        let builder = builder.strategy("pipeline").devices(2).pipeline_chunks(2).batch_size(2).max_epochs(1);
        Ok(values(
            &builder
                .build()?
                .fit(task.clone().optimized(|| Optimization::sgd(0.1)).staged(stages), numbers(6))?
                .model,
        ))
    };
    let plain = run(quiet())?;
    for chunks in [Recompute::Never, Recompute::Always] {
        assert_close(&run(quiet().activation_checkpointing(true).pipeline_recompute(chunks))?, &plain);
    }
    Ok(())
}

#[test]
fn a_block_runs_twice_only_under_the_option_and_only_in_training() -> Result<()> {
    for (recomputes, expected) in [(false, 3 + 1), (true, 2 * 3 + 1)] {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let forward = move |pair: &Pair, step: &mut Step| {
            let counter = counter.clone();
            ops::recomputable(pair, Tensor::<1>::ones([1], step.device()), move |pair, x| {
                counter.fetch_add(1, Ordering::Relaxed);
                pair.slope(2.0) * x
            })
        };
        let validate = forward.clone();
        let task =
            script(move |pair, _, step| Ok(forward(pair, step).into())).validated(move |pair, _, step| {
                drop(validate(pair, step));
                Ok(())
            });
        let builder = quiet().activation_checkpointing(recomputes).max_epochs(1);
        let fitted = builder.build()?.fit(task, (numbers(3), numbers(1)))?;
        assert_eq!((fitted.model.values(), runs.load(Ordering::Relaxed)), ([-6.0, 0.0], expected));
    }
    Ok(())
}

#[test]
fn without_a_trainer_both_runs_draw_one_mask() {
    let device = Device::flex().autodiff();
    let (weight, dropout) =
        (Param::from_tensor(Tensor::<1>::ones([64], &device)), DropoutConfig::new(0.5).init());
    let x = Tensor::<1>::ones([64], &device).require_grad();
    // A trainer in another test may reseed the generator, so this runs as its step.
    let task = script(move |_, _, _| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (output, _) =
                    ops::recompute(&(weight.clone(), dropout.clone()), x.clone(), |(weight, dropout), x| {
                        let inner = |dropout: &Dropout, x| dropout.forward(x);
                        (dropout.forward(ops::recompute(dropout, weight.val() * x.clone(), inner)), x.exp())
                    });
                let (mask, gradients) = (output.to_data(), output.sum().backward());
                assert_eq!(
                    [weight.grad(&gradients), x.grad(&gradients)].map(|it| it.unwrap().into_data()),
                    [mask.clone(), mask]
                );
            });
        });
        Ok(Loss::skip())
    });
    quiet().max_steps(1).build().unwrap().fit(task, numbers(1)).unwrap();
}

#[test]
fn a_captured_weight_is_named() -> Result<()> {
    let task = script(|pair, _, _| {
        let captured = pair.b.val();
        Ok(ops::recompute(&pair.a, None::<Tensor<1>>, move |a, _| a.val() * captured.clone()).into())
    });
    assert_fails(quiet().build()?.fit(task, numbers(1)), &["captures a tensor", "pass it as an input"]);
    Ok(())
}
