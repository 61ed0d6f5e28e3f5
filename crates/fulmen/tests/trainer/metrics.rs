//! Logged values and metrics, however the data is batched.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use fulmen::logger::{Image, RunInfo, Stamp};
use fulmen::metrics::{Accuracy, Auroc, Classes, F1, Mae, Mean, Perplexity, Precision, R2, Recall, Rmse};
use fulmen::prelude::*;
use fulmen::{Logger, TrainerBuilder};

use crate::support::*;

fn pick<T: Copy>(column: &[T], batch: &Batch) -> Vec<T> {
    batch.iter().map(|&item| column[item]).collect()
}

fn ints(column: &[i32], batch: &Batch, step: &Step) -> Tensor<1, Int> {
    Tensor::from_ints(pick(column, batch).as_slice(), step.device())
}

/// Validates nine items, and compares every metric with scikit-learn's value. Those from `mae` on are from
/// torchmetrics 1.9.
pub(crate) fn assert_matches_scikit_learn(builder: TrainerBuilder) -> Result<()> {
    let task = steady().validated(|_, batch, step| {
        let classes = Classes::new(
            ints(&[0, 2, 2, 1, 1, 0, 2, 1, 0], &batch, step),
            ints(&[0, 1, 2, 2, 1, 0, 2, 1, 1], &batch, step),
        );
        let scores = pick(&[0.1_f32, 0.4, 0.35, 0.8, 0.4, 0.4, 0.7, 0.2, 0.9], &batch);
        let scores = Tensor::<1>::from_floats(scores.as_slice(), step.device());
        let labels = ints(&[0, 0, 1, 1, 1, 0, 1, 0, 1], &batch, step);
        step.track("accuracy", Accuracy::default(), classes.clone());
        step.track("precision", Precision::macro_average(), classes.clone());
        step.track("recall", Recall::macro_average(), classes.clone());
        step.track("f1", F1::macro_average(), classes);
        step.track("auroc", Auroc::default(), (scores.clone(), labels.clone()));
        step.track("rmse", Rmse::default(), (scores.clone(), labels.clone().float()));
        step.track("mae", Mae::default(), (scores.clone(), labels.clone().float()));
        step.track("r2", R2::default(), (scores.clone(), labels.float()));
        let logit = |i: usize, j: usize| ((i * 7 + j * j * 3 + i * j) % 11) as f32 + j as f32 / 8.0;
        let logits = Vec::from_iter(batch.iter().flat_map(|&i| (0..5).map(move |j| logit(i, j))));
        let logits = Tensor::<1>::from_floats(&logits[..], step.device()).reshape([-1, 5]);
        for k in 1..=5 {
            let top =
                Classes::from_top_k(logits.clone(), ints(&[0, 1, 2, 3, 4, 0, 1, 2, 3], &batch, step), k)?;
            step.track(&format!("top_{k}"), Accuracy::default(), top);
        }
        step.track("mean", Mean::default(), scores.clone());
        step.track("perplexity", Perplexity::default(), (scores.mean(), batch.len()));
        Ok(())
    });
    let metrics = builder.max_epochs(1).build()?.fit(task, (numbers(1), numbers(9)))?.metrics;
    let mean = 4.25 / 9.0;
    for (name, expected) in [
        ("accuracy", 0.666_667),
        ("precision", 0.666_667),
        ("recall", 0.722_222),
        ("f1", 0.679_365),
        ("auroc", 0.85),
        ("rmse", 0.378_961),
        ("mean", mean),
        ("perplexity", f64::exp(mean)),
        ("mae", 0.327_778),
        ("r2", 0.418_375),
        ("top_1", 0.222_222),
        ("top_2", 0.444_444),
        ("top_3", 0.555_556),
        ("top_4", 0.666_667),
        ("top_5", 1.0),
    ] {
        assert_near(metrics[name], expected);
    }
    Ok(())
}

#[test]
fn metrics_match_scikit_learn_for_any_batch_size() -> Result<()> {
    [1, 4, 9].into_iter().try_for_each(|size| assert_matches_scikit_learn(quiet().batch_size(size)))
}

#[test]
fn recall_is_over_the_epoch_and_not_a_mean_of_batches() -> Result<()> {
    let task = script(|pair, batch, step| {
        let (predicted, actual) =
            (ints(&[1, 0, 0, 0, 1, 0, 0, 0], &batch, step), ints(&[1, 0, 0, 0, 1, 1, 1, 1], &batch, step));
        step.track("recall", Recall::of_class(1), Classes::new(predicted, actual));
        Ok(pair.slope(1.0).into())
    });
    assert_near(quiet().max_epochs(1).build()?.fit(task, numbers(8).batch_size(4))?.metrics["recall"], 0.4);
    Ok(())
}

/// Keeps a line for each thing that it is given.
#[derive(Clone, Default)]
pub(crate) struct Transcript(Arc<Mutex<Vec<String>>>);

impl Transcript {
    fn note(&self, at: Stamp, what: String) -> Result<()> {
        self.0.lock().unwrap().push(format!("{} {} {what}", at.step, at.epoch));
        Ok(())
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl Logger for Transcript {
    fn open(&mut self, _: &RunInfo) -> Result<()> {
        Ok(())
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        self.note(
            at,
            values.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "),
        )
    }

    fn log_text(&mut self, at: Stamp, name: &str, text: &str) -> Result<()> {
        self.note(at, format!("{name}={text}"))
    }

    fn log_image(&mut self, at: Stamp, name: &str, image: &Image) -> Result<()> {
        self.note(at, format!("{name}={:?}", image.pixels()))
    }

    fn log_histogram(&mut self, at: Stamp, name: &str, values: &[f32]) -> Result<()> {
        self.note(at, format!("{name}={values:?}"))
    }
}

#[test]
fn a_step_has_one_row_at_log_steps_epoch_ends_and_the_limit() -> Result<()> {
    let task = script(|pair, batch, step| {
        step.log("item", batch[0] as f64);
        step.log("epoch_item", batch[0] as f64).per_epoch().weight(batch[0] as f64);
        Ok(pair.slope(1.0).into())
    });
    let task = task.validated(|pair, _, step| {
        step.log("val_a", pair.a.val());
        Ok(())
    });
    let (root, transcript) = (tempfile::tempdir()?, Transcript::default());
    let builder = silent().default_root_dir(root.path()).num_sanity_val_steps(2).logger(transcript.clone());
    builder.max_steps(7).log_every_n_steps(3).build()?.fit(task, (numbers(5), numbers(2)))?;
    assert_eq!(
        transcript.lines(),
        ["3 0 item=2", "5 0 epoch_item=3 item=4 val_a=-5", "6 1 item=0", "7 1 item=1"]
    );
    Ok(())
}

#[test]
fn a_logged_loss_is_weighted_like_the_loss() -> Result<()> {
    let task = script(|pair, batch, step| {
        step.log("slope", [1.0, 2.0][batch[0]]);
        Ok(Loss::mean_over(pair.slope(1.0), [3, 9][batch[0]]))
    });
    assert_eq!(
        quiet().max_steps(1).accumulate_grad_batches(2).build()?.fit(task, numbers(2))?.metrics["slope"],
        1.75
    );
    Ok(())
}

#[test]
fn hooks_log_numbers_text_images_and_histograms() -> Result<()> {
    let (root, transcript) = (tempfile::tempdir()?, Transcript::default());
    let chatty = each_step(|ctx, _| {
        ctx.log("number", 2.5);
        ctx.log_text("text", "hello");
        let channels = Tensor::<3>::from_floats([[[0.0, 1.0]], [[0.2, 2.0]], [[-1.0, 0.4]]], ctx.device());
        ctx.log_image("image", Image::from_tensor(channels)?);
        ctx.log_histogram("histogram", vec![1.0]);
        Ok(())
    });
    silent()
        .default_root_dir(root.path())
        .logger(transcript.clone())
        .callback(chatty)
        .max_steps(1)
        .build()?
        .fit(steady(), numbers(2))?;
    assert_eq!(
        transcript.lines(),
        ["1 0 number=2.5", "1 0 text=hello", "1 0 image=[0, 51, 0, 255, 255, 102]", "1 0 histogram=[1.0]"]
    );
    Ok(())
}

#[test]
fn the_default_test_step_renames_validation_metrics() -> Result<()> {
    let task = steady().validated(|_, batch, step| {
        step.log("val_item", batch[0] as f64);
        Ok(())
    });
    let mut trainer = quiet().max_steps(1).limit_test_batches(3).build()?;
    let model = trainer.fit(steady(), numbers(1))?.model;
    let metrics = trainer.test(task, &model, numbers(9))?;
    assert_eq!(metrics.iter().collect::<BTreeMap<_, _>>(), [("test_item", 1.0)].into());
    Ok(())
}

#[test]
fn a_skipped_slice_stays_out_of_logged_means() -> Result<()> {
    let task = script(|pair, batch, step| {
        step.log("loss", [2.0, f64::NAN][batch[0]]).per_epoch();
        step.log("skipped", batch[0] as f64).per_epoch().weight(1.0);
        Ok(if batch[0] == 1 { Loss::skip() } else { pair.slope(1.0).into() })
    });
    let metrics = quiet().max_epochs(1).build()?.fit(task, numbers(2))?.metrics;
    assert_eq!((metrics["loss"], metrics["skipped"]), (2.0, 0.5));
    Ok(())
}

fn computed<M: fulmen::metrics::Metric>(mut metric: M, input: M::Input) -> Result<f64> {
    metric.update(input).map(|()| metric.compute())
}

#[test]
fn top_k_gives_no_credit_for_ties_nan_or_labels_that_are_no_class() -> Result<()> {
    let device = Device::flex();
    let top = |logits: [f32; 4], label: i32, k| {
        let (logits, labels) = (Tensor::from_floats([logits], &device), Tensor::from_ints([label], &device));
        computed(Accuracy::default(), Classes::from_top_k(logits, labels, k)?)
    };
    let tied = (0..4).map(|label| top([1.0; 4], label, 2)).collect::<Result<Vec<_>>>()?;
    assert_eq!(tied, [1.0, 1.0, 0.0, 0.0]);
    assert_eq!(top([f32::NAN; 4], 2, 3)?, 0.0);
    assert_eq!((top([-1.0; 4], -100, 4)?, top([-1.0; 4], 4, 4)?), (0.0, 0.0));
    assert_eq!(top([f32::NEG_INFINITY, 0.0, 1.0, f32::INFINITY], 2, 2)?, 1.0);
    assert!(top([0.0; 4], 0, 5).unwrap_err().to_string().contains("no top 5 of 4 classes"));
    Ok(())
}

#[test]
fn r2_holds_for_large_or_equal_targets() -> Result<()> {
    let column = |values: &[f32]| Tensor::<1>::from_floats(values, &Device::flex());
    let r2 = |guesses: &[f32], targets: &[f32]| computed(R2::default(), (column(guesses), column(targets)));
    assert_near(r2(&[1.6e7, 1.6e7 + 2.0, 1.6e7 + 2.0], &[1.6e7, 1.6e7 + 1.0, 1.6e7 + 2.0])?, 0.5);
    assert_eq!((r2(&[3.0, 3.0], &[3.0, 3.0])?, r2(&[3.0, 4.0], &[3.0, 3.0])?), (1.0, 0.0));
    assert!(r2(&[1.0], &[1.0])?.is_nan());
    Ok(())
}
