//! What hooks and the caller see of a sharded model.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fulmen::callbacks::LambdaCallback;
use fulmen::checkpoint::{Load, export_for_pytorch};
use fulmen::prelude::*;
use fulmen::{Tensors, TrainerBuilder};

use super::{data, fsdp};
use crate::support::noisy::{assert_close, values};
use crate::support::tower::{Design, Tower};
use crate::support::*;

fn flat(tensors: &Tensors) -> Vec<f32> {
    tensors.iter().flat_map(|(_, tensor)| tensor.clone().try_into_vec_as::<f32>().unwrap()).collect()
}

#[test]
fn one_rank_alone_can_read_run_and_export_the_model() -> Result<()> {
    let design = Design { is_tuned: true, has_lora: true, ..Design::default() };
    let seen = |strategy| -> Result<Vec<(Vec<f32>, Vec<u8>)>> {
        let look = each_step(move |ctx, _| {
            if ctx.rank() as u64 != ctx.progress().global_step() % 3 {
                return Ok(Default::default());
            }
            let (lean, file) = (ctx.sharded_model::<Tower>().unwrap(), tempfile::NamedTempFile::new()?);
            export_for_pytorch(&lean, file.path())?;
            let loss = design.loss(&lean, &vec![1, 2], ctx.device()).into_scalar();
            let [whole, copy] =
                [values(ctx.model::<Tower>().unwrap()), values(&ctx.evaluation_model::<Tower>().unwrap())];
            Ok(([vec![loss], whole, copy, flat(&ctx.weights())].concat(), fs::read(file.path())?))
        });
        let mut trainer = fsdp(quiet()).strategy(strategy).max_steps(3).callback(look).build()?;
        trainer.fit(design.task(), data())?;
        Ok(notes(&trainer))
    };
    let (sharded, whole) = (seen("fsdp")?, seen("ddp")?);
    assert!(whole.iter().any(|(values, file)| !values.is_empty() && !file.is_empty()));
    assert!(sharded == whole);
    Ok(())
}

#[test]
fn a_hook_sees_its_range_of_each_gradient_and_can_gather_them() -> Result<()> {
    let seen = |strategy: &'static str| -> Result<Vec<f32>> {
        let (sender, seen) = std::sync::mpsc::channel();
        let hook = LambdaCallback::new().on_before_optimizer_step(move |ctx, gradients| {
            let whole = ctx.gather(gradients)?;
            for (parameter, own) in gradients.iter() {
                let range = gradients.range(parameter);
                assert_eq!(range.len() < parameter.elements(), strategy == "fsdp");
                assert_eq!(
                    own.to_data(),
                    whole.get(parameter.path()).unwrap().clone().slice(range).to_data()
                );
            }
            assert_eq!(flat(&ctx.gather(&ctx.weight_shards())?), flat(&ctx.weights()));
            sender.send([flat(&whole), vec![ctx.norm(gradients)?.unwrap().into_scalar()]].concat())?;
            Ok(gradients.set("blocks.0.norm.gamma", Tensor::<1, Int>::arange(0..7, ctx.device()).float())?)
        });
        let fitted = fsdp(quiet())
            .strategy(strategy)
            .max_steps(1)
            .callback(hook)
            .build()?
            .fit(Design::default().task(), data())?;
        Ok([seen.try_recv()?, values(&fitted.model)].concat())
    };
    let whole = seen("ddp")?;
    assert_close(&seen("fsdp")?, &whole);
    assert_close(&seen("sharded")?, &whole);
    Ok(())
}

#[test]
fn a_hook_can_set_the_weights_or_replace_the_model() -> Result<()> {
    let run = |strategy| -> Result<_> {
        let change = each_step(|ctx, _| {
            let mut weights =
                if ctx.progress().global_step() == 1 { ctx.weights() } else { ctx.weight_shards() };
            weights.update(|_, tensor| tensor * 0.5);
            ctx.set_weights(&weights);
            let mut tower = ctx.model::<Tower>().unwrap().clone();
            tower.blocks.swap(0, 1);
            Ok(ctx.replace_model(tower)?)
        });
        let mut trainer = fsdp(quiet()).strategy(strategy).max_steps(3).callback(change).build()?;
        Ok(values(&trainer.fit(Design::default().task(), data())?.model))
    };
    assert_close(&run("fsdp")?, &run("ddp")?);
    Ok(())
}

#[test]
fn a_copy_that_gathers_fails_by_name_once_the_weights_have_changed() -> Result<()> {
    let mut kept = None;
    let keep = each_step(move |ctx, _| {
        let pair: &Pair = kept.get_or_insert_with(|| ctx.sharded_model().unwrap());
        Ok(pair.values())
    });
    assert_fails(
        fsdp(quiet()).max_steps(2).callback(keep).build()?.fit(steady(), numbers(14)),
        &["`a` has changed since"],
    );
    Ok(())
}

#[test]
fn a_model_that_stays_sharded_can_be_evaluated_and_not_read() -> Result<()> {
    let design = Design { has_batch_norm: true, has_lora: true, ..Design::default() };
    let task = design.task();
    let trainer = |builder: TrainerBuilder| builder.max_epochs(1).build();
    let mut sharded = trainer(fsdp(quiet()).gather_model(false))?;
    let fitted = sharded.fit(task.clone(), data())?;
    assert_eq!(
        sharded.validate(task.clone(), &fitted.model, data())?["val_loss"],
        fitted.metrics["val_loss"]
    );
    assert_eq!(sharded.predict(task.clone(), &fitted.model, numbers(8))?, Vec::from_iter(0..8));
    assert_eq!(fitted.model.num_params(), trainer(quiet())?.fit(task.clone(), data())?.model.num_params());

    assert_refused(
        trainer(quiet())?.validate(task, &fitted.model, data()),
        &["only this rank's shards", "gather_model = true"],
    );
    let file = tempfile::NamedTempFile::new()?;
    export_for_pytorch(&design.model(&Device::flex()), file.path())?;
    let loaded = Load::from_path(file.path()).pytorch().partial().into_model(fitted.model.clone());
    assert_refused(loaded, &["would ignore loaded ones", "load into a new model"]);
    let mut changed = fitted.model.clone();
    changed.blocks.swap(0, 1);
    assert_fails(sharded.validate(design.task(), &changed, data()), &["can take, unchanged"]);
    let panic = catch_unwind(AssertUnwindSafe(|| values(&fitted.model))).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("gather_model = true"));
    Ok(())
}
