//! Gradients are summed beside the backward pass, to the same bits.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::module::{Param, Reparameterization, Reparameterizer};
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::strategies::Parallel;
use fulmen::{Strategy, TrainerBuilder, ops};

use crate::support::noisy::{assert_close, values};
use crate::support::tower::Design;
use crate::support::*;

fn assert_buckets_change_no_bit(on_ranks: fn(TrainerBuilder) -> TrainerBuilder) -> Result<()> {
    for bits in 0..16 {
        let [is_tuned, is_routed, is_mixed, accumulates] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let design =
            Design { is_tuned, is_routed, has_lora: bits % 3 == 0, has_batch_norm: true, dropout: 0.2 };
        let run = |cap: Option<f64>| -> Result<_> {
            let builder =
                cap.into_iter().fold(on_ranks(quiet()), TrainerBuilder::bucket_cap_mb).global_batch_size(14);
            let builder = builder.precision(if is_mixed { Precision::MixedBf16 } else { Precision::True32 });
            let builder = builder
                .accumulate_grad_batches(1 + usize::from(accumulates))
                .activation_checkpointing(bits % 5 == 0);
            Ok(values(&builder.max_epochs(2).build()?.fit(design.task(), numbers(29))?.model))
        };
        let afterwards = run(Some(0.0))?;
        assert!(run(Some(1e-6))? == afterwards && run(Some(1e-3))? == afterwards, "case {bits}");
        if !is_mixed {
            assert_close(&afterwards, &run(None)?);
        }
    }
    Ok(())
}

#[test]
fn buckets_change_no_bit_under_ddp() -> Result<()> {
    assert_buckets_change_no_bit(|builder| builder.strategy("ddp").devices(3))
}

#[test]
fn buckets_change_no_bit_under_ddp2() -> Result<()> {
    assert_buckets_change_no_bit(|builder| builder.strategy("ddp2").num_nodes(2).devices(2))
}

#[test]
fn buckets_change_no_bit_under_sharded() -> Result<()> {
    assert_buckets_change_no_bit(|builder| builder.strategy("sharded").devices(3))
}

#[test]
fn buckets_change_no_bit_under_fsdp() -> Result<()> {
    assert_buckets_change_no_bit(|builder| builder.strategy("fsdp").devices(3))
}

/// Says when it has made a sum.
struct Telling(Parallel, std::sync::mpsc::Sender<()>);

impl Strategy for Telling {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn inner(&self) -> Option<&dyn Strategy> {
        Some(&self.0)
    }

    fn takes_buckets(&self) -> bool {
        true
    }

    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.0.all_reduce(tensors)?;
        Ok(self.1.send(())?)
    }
}

#[test]
fn a_late_layers_sum_ends_while_an_early_layer_is_still_in_its_backward_pass() -> Result<()> {
    let (sender, sums) = channel();
    let (sums, runs) = (Arc::new(Mutex::new(sums)), Arc::new(Mutex::new(0)));
    let counted = runs.clone();
    let task = script(move |pair, _, step| {
        let (sums, runs) = (sums.clone(), counted.clone());
        // The second run of a recomputed block is a part of the backward pass.
        let early = ops::recompute(&pair.a, Tensor::<1>::ones([1], step.device()), move |a, x| {
            let mut runs = runs.lock().unwrap();
            *runs += 1;
            if *runs == 2 {
                sums.lock().unwrap().recv_timeout(Duration::from_secs(60)).expect("`b` is summed meanwhile");
            }
            a.val() * x
        });
        Ok((early + pair.b.val() * 2.0).into())
    });
    let builder =
        quiet().custom_strategy(Telling(Parallel::named("ddp")?, sender)).devices(2).bucket_cap_mb(1e-6);
    assert_eq!(builder.max_steps(1).build()?.fit(task.clone(), numbers(2))?.model.values(), [-1.0, -2.0]);
    assert_eq!(*runs.lock().unwrap(), 2);
    Ok(())
}

#[test]
fn a_step_may_make_a_backward_pass_of_its_own() -> Result<()> {
    for strategy in ["ddp", "fsdp"] {
        let task = script(move |pair, _, _| {
            let value = pair.a.val();
            let recomputed = ops::recompute(&pair.b, None::<Tensor<1>>, |b, _| b.val() * 5.0);
            let found = (value.clone() * 6.0 + recomputed).backward();
            let of_a = if strategy == "ddp" { value.grad(&found) } else { pair.a.grad(&found) };
            let [a, b] =
                [of_a, pair.b.grad(&found)].map(|it| it.ok_or(anyhow::anyhow!("there is no gradient")));
            Ok((pair.slope(a?.into_scalar()) + pair.b.val() * b?.into_scalar::<f32>()).into())
        });
        let builder = quiet().strategy(strategy).devices(2).bucket_cap_mb(1e-6).max_steps(1);
        assert_eq!(
            builder.build()?.fit(task.clone(), numbers(2))?.model.values(),
            [-6.0, -5.0],
            "{strategy}"
        );
    }
    Ok(())
}

/// Doubles a weight at each use.
#[derive(Module, Debug)]
struct Doubled {
    unused: Option<Param<Tensor<1>>>,
}

impl Reparameterization for Doubled {
    const NAME: &'static str = "doubled";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base * 2.0
    }
}

impl Reparameterizer for Doubled {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (param, Some(self.clone()))
    }
}

#[test]
fn a_step_that_applies_a_reparameterization_keeps_it() -> Result<()> {
    let task = script(|pair, batch, _| {
        // One rank's step does so, in its last round.
        let pair = if batch[0] % 4 == 3 {
            pair.clone().apply_reparameterization(Doubled { unused: None })
        } else {
            pair.clone()
        };
        Ok((pair.slope(4.0) + pair.b.val() * 8.0).into())
    });
    let builder =
        quiet().strategy("ddp").devices(2).bucket_cap_mb(1e-6).accumulate_grad_batches(2).max_steps(3);
    let fitted = builder.build()?.fit(task, numbers(12))?;
    assert_eq!(fitted.model.values(), [-15.0, -30.0]);
    assert_eq!(fitted.task.seen().len(), 6 + fitted.rank, "only the first such pass is repeated");
    Ok(())
}
