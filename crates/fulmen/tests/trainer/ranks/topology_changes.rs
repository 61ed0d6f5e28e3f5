//! A checkpoint from one topology resumes on any other.

use std::path::Path;

use burn::nn::{Linear, LinearConfig};
use fulmen::prelude::*;

use crate::data::by_step;
use crate::support::noisy::{assert_close, features, values};
use crate::support::process::{leave, part, pick_up, run_part};
use crate::support::*;

/// The weights, each step's items, and the last epoch's mean loss.
type Outcome = (Vec<f32>, Vec<Batch>, f64);

/// A part is `source strategy nodes devices steps from`, and saves under its own name.
fn train(part: &str, root: &Path) -> Result<()> {
    let [source, strategy, nodes, devices, steps, from] =
        part.split(' ').collect::<Vec<_>>().try_into().unwrap();
    let regress = |_: &Linear, batch: Batch, step: &mut Step| {
        let (_, y) = features(&batch, step.device());
        let loss = (step.run_stages::<Tensor<2>>()? - y).square().mean();
        step.log("epoch_loss", &loss).per_epoch();
        Ok(loss.into())
    };
    let task = Script::new(|device| LinearConfig::new(2, 1).init(device), regress)
        .optimized(|| Optimization::adam(0.05).cosine(8))
        .staged(|| {
            Stages::with_input(|batch: &Batch, _| features(batch, &Device::flex()).0)
                .stage("weight", |layer: &Linear, x| Ok(x.matmul(layer.weight.val())))
                .stage("bias", |layer, x| Ok(x + layer.bias.as_ref().unwrap().val().unsqueeze()))
                .build()
        });
    let (own, root_copy, name) = (task.clone(), root.to_owned(), format!("{part}.json"));
    let report = each_step(move |ctx, _| {
        let seen = by_step(ctx.all_gather(own.seen())?.concat());
        if ctx.is_global_zero() {
            leave(
                &root_copy,
                &name,
                &(
                    values(ctx.model::<Linear>().unwrap()),
                    seen,
                    ctx.metrics().get("epoch_loss").unwrap_or(0.0),
                ),
            );
        }
        Ok(())
    });
    let builder = silent()
        .run_dir(root.join(part))
        .strategy(strategy)
        .num_nodes(nodes.parse()?)
        .devices(devices.parse::<usize>()?);
    let builder = builder.global_batch_size(6).max_steps(steps.parse::<u64>()?).callback(report);
    let builder = if from == "-" {
        builder
    } else {
        builder.resume(root.join(from.replace('+', " ")).join("checkpoints/last"))
    };
    builder
        .build()?
        .fit(task, if source == "stream" { shards(&[8, 7, 5]) } else { numbers(23).shuffle() })?;
    Ok(())
}

#[test]
fn a_run_saved_on_two_ranks_finishes_alike_on_any_topology() -> Result<()> {
    if let Some((part, root)) = part() {
        return train(&part, &root);
    }
    let root = tempfile::tempdir()?;
    let run = |part: String| -> Outcome {
        run_part(&part, root.path()).assert_success();
        pick_up(root.path(), &format!("{part}.json"))
    };
    for source in ["dataset", "stream"] {
        let (weights, steps, loss) = run(format!("{source} single 1 1 8 -"));
        for (saved_on, others) in [
            (
                "ddp 1 2",
                &["single 1 1", "ddp 1 3", "dp 1 2", "ddp_spawn 1 2", "ddp2 2 2", "sharded 1 2", "fsdp 1 2"]
                    [..],
            ),
            ("sharded 1 2", &["single 1 1", "sharded 1 3", "ddp 1 2", "pipeline 1 2", "fsdp 1 3"]),
            ("fsdp 1 2", &["single 1 1", "fsdp 1 3", "ddp 1 2", "sharded 1 3", "pipeline 1 2"]),
            ("fsdp 1 3", &["fsdp 1 2", "dp 1 2"]),
            ("pipeline 1 2", &["single 1 1", "pipeline 2 2"]),
        ] {
            let first_part = format!("{source} {saved_on} 6 -");
            assert_eq!(run(first_part.clone()).1, steps[..6]);
            for topology in others {
                let resumed = run(format!("{source} {topology} 8 {}", first_part.replace(' ', "+")));
                assert_eq!(resumed.1, steps[6..], "{source} from {saved_on} on {topology}");
                assert_close(&resumed.0, &weights);
                assert_near(resumed.2, loss);
            }
        }
    }
    Ok(())
}
