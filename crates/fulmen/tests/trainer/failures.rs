//! A failure in one process ends `fit` with its cause and position.

use fulmen::Error;
use fulmen::data::{Cursor, Items, Stream};
use fulmen::prelude::*;

use crate::support::process::{part, run_part};
use crate::support::*;

#[test]
fn a_failing_item_is_named_after_the_batches_before_it_have_run() -> Result<()> {
    for workers in [0, 3] {
        let failing =
            Source::from_fn(9, |index| if index == 5 { anyhow::bail!("bad pixel") } else { Ok(index) });
        let panicking = Source::from_fn(9, |index| Ok([index; 5][index]));
        for (source, cause) in [(failing, "bad pixel"), (panicking, "index out of bounds")] {
            let (task, loader) =
                (steady(), source.collate(|items, _| items).batch_size(2).num_workers(workers));
            let error =
                assert_fails(quiet().build()?.fit(task.clone(), loader), &["epoch 0", "item 5", cause]);
            assert!(matches!(error, Error::Data { .. }));
            assert_eq!(task.slices(), [[0, 1], [2, 3]]);
        }
    }
    Ok(())
}

#[test]
fn a_failing_stream_names_its_partition_and_item() -> Result<()> {
    struct Torn;

    impl Stream for Torn {
        type Item = usize;

        fn open(&self, _: Cursor) -> Result<Items<usize>> {
            Ok(Box::new((0..).map(|item| if item < 4 { Ok(item) } else { anyhow::bail!("torn record") })))
        }
    }

    for workers in [0, 2] {
        let loader = Source::stream(Torn).collate(|items, _| items).num_workers(workers);
        assert_fails(quiet().build()?.fit(steady(), loader), &["item 4 of partition 0", "torn record"]);
    }
    Ok(())
}

#[test]
fn a_failing_step_is_named_and_recorded() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let task = script(|pair, _, step| {
        anyhow::ensure!(step.progress().global_step() < 4, "out of ideas");
        Ok(pair.slope(1.0).into())
    });
    let result = silent().run_dir(dir.path()).build()?.fit(task, numbers(3));
    assert_fails(result, &["training step 5 (epoch 1, from position 1): out of ideas"]);
    let summary: serde_json::Value =
        serde_json::from_slice(&std::fs::read(dir.path().join("summary.json"))?)?;
    assert_eq!((summary["status"].as_str(), summary["global_step"].as_u64()), (Some("failed"), Some(4)));
    Ok(())
}

#[test]
fn a_loss_that_cannot_train_is_explained() -> Result<()> {
    let constant = script(|_, _, step| Ok(Tensor::<1>::ones([1], step.device()).into()));
    assert_fails(quiet().build()?.fit(constant, numbers(1)), &["no trainable parameter"]);
    let unreduced = script(|pair, _, _| Ok(Tensor::cat(vec![pair.a.val(), pair.b.val()], 0).into()));
    assert_fails(quiet().build()?.fit(unreduced, numbers(1)), &["2 elements"]);
    Ok(())
}

#[test]
fn a_failing_hook_is_named() -> Result<()> {
    let mut trainer = quiet().callback(each_step::<()>(|_, _| panic!("oops"))).build()?;
    assert_fails(trainer.fit(steady(), numbers(1)), &["EachStep::on_step_end failed: panicked: oops"]);
    Ok(())
}

#[test]
fn a_panic_is_visible_in_piped_output_with_no_escape_codes() -> Result<()> {
    if let Some((_, dir)) = part() {
        let task = script(
            |pair, batch, _| if batch[0] < 2 { Ok(pair.slope(1.0).into()) } else { panic!("shapes differ") },
        );
        let result = Trainer::builder().run_dir(dir).build()?.fit(task, numbers(3));
        assert_fails(result, &["training step 3", "panicked: shapes differ"]);
        return Ok(());
    }
    let outcome = run_part("panic", tempfile::tempdir()?.path());
    outcome.assert_success();
    assert!(
        outcome.stderr.contains("shapes differ") && !outcome.stderr.contains(['\x1b', '\r']),
        "{:?}",
        outcome.stderr
    );
    Ok(())
}

#[test]
fn anomaly_detection_names_the_first_step_and_parameter() -> Result<()> {
    // The slope of a square root at 0 is infinite, though its value is not.
    let root = script(|pair, batch, _| {
        Ok((if batch[0] < 2 { pair.slope(1.0) } else { pair.a.val() + pair.b.val().sqrt() }).into())
    });
    let result = quiet().detect_anomaly(true).build()?.fit(root.clone(), numbers(4));
    assert_fails(result, &["the gradient of `b` is not finite at step 3"]);
    assert!(quiet().max_epochs(1).build()?.fit(root, numbers(4)).is_ok());

    let overflow = script(|pair, _, _| Ok((pair.a.val() * 0.0 + pair.b.val()).into()))
        .optimized(|| Optimization::sgd(2e38));
    assert_fails(
        quiet().detect_anomaly(true).build()?.fit(overflow, numbers(4)),
        &["the value of `b` is not finite at step 2"],
    );
    Ok(())
}

#[test]
fn a_logged_nan_is_pointed_out_once() -> Result<()> {
    let task = script(|pair, batch, step| {
        step.log("loss", if batch[0] < 2 { 1.0 } else { f64::NAN });
        Ok(pair.slope(1.0).into())
    });
    let mut trainer = quiet().max_epochs(1).log_every_n_steps(1).build()?;
    let (_, said) = diagnostics(|| trainer.fit(task, numbers(5)).unwrap());
    assert!(said.matches("WARN").count() == 1 && said.contains("`loss` is NaN at step 3"), "{said}");
    Ok(())
}
