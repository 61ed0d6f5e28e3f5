//! Each rank keeps its share of the optimizer, and the result is that of `ddp`.

use std::fs;

use burn::nn::{Linear, LinearConfig};
use burn::optim::MuonConfig;
use fulmen::TrainerBuilder;
use fulmen::callbacks::{LambdaCallback, ModelCheckpoint, StagedUnfreezing};
use fulmen::checkpoint::Checkpoint;
use fulmen::optim::Group;
use fulmen::options::Precision;
use fulmen::prelude::*;

use super::arithmetic::fit;
use super::{in_shared_folder, two_ranks};
use crate::resume::{assert_resumes_exactly, continuing};
use crate::support::noisy::{self, last_weights, values};
use crate::support::process::{part, run_part, signal_self};
use crate::support::*;

fn sharded(builder: TrainerBuilder) -> TrainerBuilder {
    builder.strategy("sharded").devices(2).global_batch_size(6)
}

#[test]
fn a_hundred_steps_equal_those_of_ddp_whatever_the_optimizer_does() -> Result<()> {
    let groups = || {
        let muon = Group::matching("*.weight").optimizer(MuonConfig::new().build()).lr(0.01);
        Optimization::adamw(0.01).group(muon).group(Group::matching("norm").weight_decay(0.0))
    };
    let phases = || {
        let [body, head] = ["input", "output"].map(|part| Optimization::adam(0.01).only(part));
        Optimization::phases([("body", body), ("head", head)])
    };
    type Configure = fn(TrainerBuilder) -> TrainerBuilder;
    let cases: [(_, Configure); _] = [
        (noisy::task(), |builder| builder),
        (noisy::task(), |builder| builder.gradient_clip_val(0.1).accumulate_grad_batches(2)),
        (noisy::task(), |builder| builder.precision(Precision::Mixed16)),
        (noisy::task(), |builder| builder.precision(Precision::TrueBf16).stochastic_rounding(true)),
        (noisy::task(), |builder| builder.callback(StagedUnfreezing::new([(3, "input"), (9, "norm")]))),
        (noisy::task().optimized(groups), |builder| builder),
        (noisy::task().optimized(phases), |builder| builder),
    ];
    for (index, (task, configure)) in cases.into_iter().enumerate() {
        let run = |strategy| -> Result<_> {
            let builder = configure(sharded(quiet()).strategy(strategy)).max_steps(100);
            Ok(values(&builder.build()?.fit(task.clone(), noisy::data())?.model))
        };
        let (ddp, once, again) = (run("ddp")?, run("sharded")?, run("sharded")?);
        assert!(once.iter().zip(&ddp).all(|(a, b)| (a - b).abs() <= 1e-5), "case {index}: {once:?}, {ddp:?}");
        assert_eq!(once, again, "case {index}");
    }
    Ok(())
}

#[test]
fn a_hook_sees_its_ranks_share_and_the_norm_of_all() {
    let hook = LambdaCallback::new().on_before_optimizer_step(|ctx, gradients| {
        assert_eq!(
            gradients.iter().map(|(parameter, _)| parameter.path()).collect::<Vec<_>>(),
            [["a", "b"][ctx.rank()]]
        );
        assert!(ctx.is_log_step(), "rank 1 has asked for it");
        assert_eq!(ctx.norm(gradients)?.unwrap().into_scalar::<f32>(), 5.0);
        Ok(gradients.set("b", Tensor::from_floats([7.0], ctx.device()))?)
    });
    let hook = hook.on_train_batch_start(|ctx| {
        if ctx.rank() == 1 {
            ctx.request_log_step();
        }
        Ok(())
    });
    let builder = two_ranks().strategy("sharded").callback(hook);
    assert_eq!(fit(builder, crate::optimization::three_and_four(), numbers(2)).model.values(), [-3.0, -7.0]);
}

#[test]
fn an_overflow_in_one_ranks_share_skips_the_update_on_all() {
    let task =
        script(|pair, batch, _| Ok((pair.a.val() * 0.5 + pair.b.val() * [0.25, 1e6][batch[0] / 2]).into()));
    let builder = two_ranks().strategy("sharded").precision(Precision::Mixed16);
    assert_eq!(fit(builder, task, numbers(4)).model.values(), [-0.5, -0.25]);
}

#[test]
fn a_cut_at_any_step_resumes_to_the_same_bits() -> Result<()> {
    in_shared_folder(|dir| {
        assert_resumes_exactly(&dir.join("plain"), sharded, noisy::data())?;
        // The shares are dealt by what is frozen, so a resumed run has others.
        let dealt_anew =
            |builder| sharded(builder).gradient_clip_val(0.1).callback(StagedUnfreezing::new([(1, "input")]));
        assert_resumes_exactly(&dir.join("unfreezing"), dealt_anew, noisy::data())
    })
}

#[test]
fn each_rank_writes_an_even_share_and_a_damaged_one_is_named() -> Result<()> {
    in_shared_folder(|dir| {
        let widths = [1, 90, 30, 60, 40, 50, 45, 40, 35, 20];
        let model = move |device: &Device| -> Vec<Linear> {
            widths.windows(2).map(|pair| LinearConfig::new(pair[0], pair[1]).init(device)).collect()
        };
        let task = Script::new(model, |layers, _, step| {
            Ok(layers
                .iter()
                .fold(Tensor::<2>::ones([1, 1], step.device()), |x, layer| layer.forward(x))
                .mean()
                .into())
        });
        let builder = sharded(continuing(dir)).devices(3).max_steps(2);
        let fitted = builder.build()?.fit(task.optimized(|| Optimization::adam(0.1)), numbers(12))?;

        let last = fitted.last_checkpoint.unwrap();
        let sizes = [0, 1, 2]
            .map(|rank| fs::metadata(last.join(format!("optimizer-{rank}.safetensors"))).unwrap().len());
        let whole: u64 = sizes.iter().sum();
        assert!(whole > 8 * fitted.model.num_params() as u64, "Adam has two moments");
        assert!(sizes.iter().all(|&size| size as f64 <= 1.1 * whole as f64 / 3.0), "{sizes:?}");

        let copy = tempfile::tempdir()?;
        for file in fs::read_dir(&last)?.flatten() {
            fs::copy(file.path(), copy.path().join(file.file_name()))?;
        }
        let shard = copy.path().join("optimizer-1.safetensors");
        fs::write(&shard, vec![0; sizes[1] as usize])?;
        assert_fails(Checkpoint::open(copy.path()), &["optimizer-1.safetensors", "checksum"]);
        fs::remove_file(shard)?;
        assert_fails(Checkpoint::open(copy.path()), &["optimizer-1.safetensors", "No such file"]);
        Ok(())
    })
}

pub(super) fn assert_failures_lose_no_checkpoint(
    on_ranks: fn(TrainerBuilder) -> TrainerBuilder,
) -> Result<()> {
    if let Some((fate, dir)) = part() {
        let fail = each_step(move |ctx, _| match (fate.as_str(), ctx.rank(), ctx.progress().global_step()) {
            ("error", 1, 6) => anyhow::bail!("bad luck"),
            ("kill", 1, 9) => {
                signal_self(libc::SIGKILL);
                unreachable!("SIGKILL does not return")
            }
            _ => Ok(()),
        });
        let builder = on_ranks(continuing(&dir)).max_steps(12).checkpoint_every_n_steps(1).callback(fail);
        builder
            .callback(ModelCheckpoint::new().save_on_error(true))
            .build()?
            .fit(noisy::task(), noisy::data())?;
        return Ok(());
    }
    let (unbroken, broken) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let saved_step =
        || Checkpoint::open(broken.path().join("checkpoints/last")).unwrap().progress().global_step();
    run_part("none", unbroken.path()).assert_success();
    assert!(run_part("error", broken.path()).stderr.contains("bad luck"));
    assert_eq!(saved_step(), 5);
    assert!(run_part("kill", broken.path()).stderr.contains("SIGKILL"));
    assert!([7, 8].contains(&saved_step()));
    run_part("none", broken.path()).assert_success();
    assert!(last_weights(broken.path()) == last_weights(unbroken.path()));
    Ok(())
}

#[test]
fn a_rank_that_fails_or_dies_just_after_a_save_loses_no_whole_checkpoint() -> Result<()> {
    assert_failures_lose_no_checkpoint(sharded)
}

#[test]
fn ranks_that_share_no_folder_are_refused_at_the_start() -> Result<()> {
    in_shared_folder(|dir| {
        // The first run starts the other rank, and then each moves to a folder of its own.
        sharded(quiet()).max_steps(1).build()?.fit(steady(), numbers(6))?;
        let own = dir.join(std::process::id().to_string());
        fs::create_dir(&own)?;
        std::env::set_current_dir(own)?;
        let outcome = sharded(silent()).run_dir("run").build()?.fit(steady(), numbers(6));
        assert_fails(outcome, &["rank 1 cannot see run", "file system that all nodes share"]);
        Ok(())
    })
}
