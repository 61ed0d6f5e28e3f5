//! Weights that more than one stage uses.

use burn::module::Param;
use burn::nn::BatchNormConfig;
use fulmen::options::Recompute;
use fulmen::prelude::*;

use super::{add_a, add_b, first_item, staged_pair, two_devices};
use crate::support::*;

fn times_a(pair: &Pair, x: Tensor<1>) -> Result<Tensor<1>> {
    Ok(x * pair.a.val())
}

fn starting_at(a: f32, is_frozen: bool) -> impl Fn(&Device) -> Pair {
    move |device| Pair {
        a: Param::from_data([a], device).set_require_grad(!is_frozen),
        b: Param::from_data([0.0], device),
    }
}

#[test]
fn a_weight_that_is_tied_across_stages_gets_the_sum_of_its_gradients() -> Result<()> {
    let tied = staged_pair(add_a, add_b).with_model(|device| {
        let a = Param::from_data([0.0], device);
        Pair { b: a.clone(), a }
    });
    assert_eq!(two_devices().batch_size(2).build()?.fit(tied, numbers(4))?.model.values(), [-4.0, -4.0]);
    Ok(())
}

#[test]
fn a_shared_weight_trains_the_same_under_any_balance() -> Result<()> {
    // The loss is (item + a)·a·a + b, so at a = 1 the mean gradient over the items 0 to 3 is 6.
    let task = staged_pair(add_a, add_b).with_model(starting_at(1.0, false)).staged(|| {
        let stages = Stages::with_input(|batch, _| first_item(batch)).stage("a", add_a);
        stages.stage("b", |pair, x| add_b(pair, times_a(pair, times_a(pair, x)?)?)).sharing("a").build()
    });
    for builder in
        [two_devices(), two_devices().devices(1), two_devices().pipeline_recompute(Recompute::Always)]
    {
        let fitted = builder.batch_size(4).pipeline_chunks(4).build()?.fit(task.clone(), numbers(4))?;
        assert_eq!(fitted.model.values(), [-5.0, -1.0]);
    }
    Ok(())
}

#[test]
fn a_loss_may_read_the_frozen_weight_of_an_earlier_stage() -> Result<()> {
    let task = script(|pair, _, step| Ok(times_a(pair, step.run_stages()?)?.into()))
        .with_model(starting_at(3.0, true))
        .staged(|| {
            Stages::with_input(|batch, _| first_item(batch)).stage("a", add_a).stage("b", add_b).build()
        });
    assert_eq!(two_devices().build()?.fit(task, numbers(2))?.model.values(), [3.0, -6.0]);
    Ok(())
}

#[test]
fn running_statistics_cannot_be_shared() -> Result<()> {
    let model = |device: &Device| vec![BatchNormConfig::new(1).init(device); 2];
    let task = Script::new(model, |_, _, step| Ok(step.run_stages::<Tensor<1>>()?.into())).staged(|| {
        let stages = Stages::with_input(|batch, _| first_item(batch));
        stages.stage("0", |_, x| Ok(x)).stage("1", |_, x| Ok(x)).build()
    });
    assert_refused(
        two_devices().build()?.fit(task, numbers(2)),
        &["share the running statistic `0.running_mean`"],
    );
    Ok(())
}
