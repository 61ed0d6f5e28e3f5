//! Each rank writes its own shards, and any reader joins them.

use std::fs;
use std::path::Path;

use fulmen::TrainerBuilder;
use fulmen::callbacks::{ModelCheckpoint, StagedUnfreezing, WeightAveraging};
use fulmen::checkpoint::{Checkpoint, export_for_pytorch};
use fulmen::options::Precision;
use fulmen::prelude::*;

use super::{data, fsdp};
use crate::ranks::in_shared_folder;
use crate::ranks::sharded::assert_failures_lose_no_checkpoint;
use crate::resume::{assert_resumes_exactly, continuing};
use crate::support::noisy::{self, assert_close, values};
use crate::support::tower::Design;
use crate::support::*;

fn in_sixes(builder: TrainerBuilder) -> TrainerBuilder {
    fsdp(builder).global_batch_size(6)
}

fn copy_of(checkpoint: &Path) -> Result<tempfile::TempDir> {
    let copy = tempfile::tempdir()?;
    for file in fs::read_dir(checkpoint)?.flatten() {
        fs::copy(file.path(), copy.path().join(file.file_name()))?;
    }
    Ok(copy)
}

#[test]
fn a_cut_at_any_step_resumes_to_the_same_bits() -> Result<()> {
    in_shared_folder(|dir| {
        assert_resumes_exactly(&dir.join("plain"), in_sixes, noisy::data())?;
        let all = |builder| {
            let builder = in_sixes(builder).precision(Precision::MixedBf16).checkpoint_frozen_weights(false);
            builder.callback(StagedUnfreezing::new([(1, "input")])).callback(WeightAveraging::ema(0.5))
        };
        assert_resumes_exactly(&dir.join("all"), all, noisy::data())
    })
}

#[test]
fn a_killed_run_resumes_bit_for_bit() -> Result<()> {
    assert_failures_lose_no_checkpoint(in_sixes)
}

#[test]
fn readers_and_exports_get_whole_weights_from_even_shards() -> Result<()> {
    in_shared_folder(|dir| {
        let (design, own) =
            (Design { has_batch_norm: true, has_lora: true, ..Design::default() }, tempfile::tempdir()?);
        let builder = fsdp(continuing(dir)).max_epochs(2).callback(ModelCheckpoint::min("val_loss"));
        let mut trainer = builder.callback(WeightAveraging::ema(0.5).save_as("average")).build()?;
        let fitted = trainer.fit(design.task(), data())?;
        let [average, best] = ["average", "best"].map(|name| dir.join("checkpoints").join(name));

        let loaded = Checkpoint::open(&average)?.load_into(design.model(&Device::flex()))?;
        assert_eq!(values(&loaded), values(&fitted.model));
        Checkpoint::open(&average)?.export_for_pytorch(own.path().join("saved"))?;
        export_for_pytorch(&fitted.model, own.path().join("returned"))?;
        assert!(fs::read(own.path().join("saved"))? == fs::read(own.path().join("returned"))?);

        let score = Checkpoint::open(&best)?.metrics().unwrap()["val_loss"];
        assert_eq!(fsdp(quiet()).build()?.validate(design.task(), best.clone(), data())?["val_loss"], score);
        assert_near(quiet().build()?.validate(design.task(), best.clone(), data())?["val_loss"], score);
        for file in ["model", "training", "state"] {
            let sizes = [0, 1, 2]
                .map(|rank| fs::metadata(best.join(format!("{file}-{rank}.safetensors"))).unwrap().len());
            assert!(
                sizes.iter().all(|&size| size as f64 <= 1.1 * sizes.iter().sum::<u64>() as f64 / 3.0),
                "{sizes:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_missing_or_foreign_shard_is_named() -> Result<()> {
    in_shared_folder(|dir| {
        let builder = fsdp(continuing(dir)).max_steps(2).checkpoint_every_n_steps(1);
        let last = builder.build()?.fit(Design::default().task(), data())?.last_checkpoint.unwrap();
        let copy = copy_of(&last)?;
        let (shard, manifest) = (copy.path().join("model-1.safetensors"), copy.path().join("manifest.json"));
        fs::copy(last.with_file_name("previous").join("model-1.safetensors"), &shard)?;
        assert_fails(
            Checkpoint::open(copy.path()),
            &["model-1.safetensors", "checksum", "that rank 1 wrote"],
        );
        fs::remove_file(shard)?;
        assert_fails(
            Checkpoint::open(copy.path()),
            &["model-1.safetensors", "No such file", "that rank 1 wrote"],
        );

        let mut listed: serde_json::Value = serde_json::from_slice(&fs::read(&manifest)?)?;
        listed["files"].as_object_mut().unwrap().remove("model-1.safetensors");
        fs::write(manifest, listed.to_string())?;
        assert_fails(Checkpoint::open(copy.path()), &["model-1.safetensors", "does not list it"]);
        Ok(())
    })
}

#[test]
fn a_rank_that_cannot_see_the_checkpoint_says_so() -> Result<()> {
    in_shared_folder(|dir| {
        let rank = fsdp(continuing(&dir.join("0/run"))).max_steps(1).build()?.fit(steady(), numbers(7))?.rank;
        let own = dir.join(if rank == 2 { "2" } else { "0" });
        fs::create_dir_all(&own)?;
        std::env::set_current_dir(own)?;
        let outcome = fsdp(quiet()).build()?.validate(steady(), "run/checkpoints/last", numbers(7));
        assert_fails(outcome, &["rank 2 cannot open it", "file system that all nodes share"]);
        Ok(())
    })
}

#[test]
fn a_checkpoint_of_format_version_3_resumes() -> Result<()> {
    let run = |builder: TrainerBuilder| -> Result<_> {
        let task = Script::new(
            |device| burn::module::Param::from_data([[1.0, -2.0, 0.5], [4.0, 0.25, 3.0]], device),
            |weight: &burn::module::Param<Tensor<2>>, batch, _| {
                Ok((weight.val() - batch.iter().sum::<usize>() as f32 / batch.len() as f32)
                    .square()
                    .mean()
                    .into())
            },
        );
        let builder = builder.global_batch_size(2).callback(WeightAveraging::ema(0.5));
        let fitted = builder.build()?.fit(task.optimized(|| Optimization::adam(0.1)), numbers(12))?;
        Ok((values(&fitted.model), fitted.task.seen().len()))
    };
    let (resumed, steps) = run(quiet().max_steps(6).resume(fixture("checkpoint-v3")))?;
    assert_eq!(steps, 3);
    assert_close(&resumed, &run(quiet().max_steps(6))?.0);
    Ok(())
}
