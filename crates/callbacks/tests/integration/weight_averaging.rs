use std::sync::mpsc;

use burn::tensor::Tensor;
use fulmen_callbacks::{LambdaCallback, ModelCheckpoint, WeightAveraging};
use fulmen_core::Span;
use tempfile::tempdir;

use crate::harness::*;

/// The returned weight, the weight that the last validation saw, and the number of samples.
fn averaged(averaging: WeightAveraging, epochs: u64) -> (f32, f64, u64) {
    cut_at_every_step(
        || climb(&[]),
        &data(),
        |dir| builder(dir, epochs).callback(averaging.clone()),
        |trainer, fitted| {
            let samples = trainer.callback::<WeightAveraging>().unwrap().samples();
            (fitted.model.values()[1], fitted.metrics["head"], samples)
        },
    )
}

#[test]
fn ema_follows_its_formula_across_any_resume() {
    // The weights 1, 2, 3, 4 give the averages 1, 1.25, 1.6875, 2.265625.
    assert_eq!(averaged(WeightAveraging::ema(0.75), 2), (2.265625, 2.265625, 4));
}

#[test]
fn swa_is_the_mean_of_its_samples_across_any_resume() {
    assert_eq!(averaged(WeightAveraging::swa().start_after(Span::Epochs(2)), 4), (7.0, 7.0, 2));
    assert_eq!(averaged(WeightAveraging::swa().every(Span::Steps(3)), 4), (4.5, 4.5, 2));
    assert_eq!(averaged(WeightAveraging::swa().start_after(Span::Epochs(9)), 2), (4.0, 4.0, 0));
}

#[test]
fn a_checkpoint_is_tested_with_its_average_and_a_model_as_it_is() {
    for weights_only in [false, true] {
        let dir = tempdir().unwrap();
        let checkpoint = ModelCheckpoint::new().save_weights_only(weights_only);
        let mut trainer =
            builder(dir.path(), 3).callback(WeightAveraging::swa()).callback(checkpoint).build().unwrap();
        let fitted = trainer.fit(climb(&[2.0, 1.0, 3.0]), data()).unwrap();
        assert_eq!(trainer.test(climb(&[]), "best", items(1)).unwrap()["head"], 3.0);
        assert_eq!(trainer.test(climb(&[]), "last", items(1)).unwrap()["head"], 4.0);
        let other = Pair::at(9.0, &fitted.model.head.val().device());
        assert_eq!(trainer.test(climb(&[]), &other, items(1)).unwrap()["head"], 9.0);
        assert_eq!(trainer.callback::<WeightAveraging>().unwrap().samples(), 3);
    }
}

#[test]
fn batch_norm_statistics_are_averaged_or_copied() {
    for average_buffers in [true, false] {
        let (sender, seen) = mpsc::channel();
        let watcher = LambdaCallback::new().on_train_epoch_end(move |ctx| {
            Ok(sender.send(ctx.weights().get("norm.running_mean").unwrap().clone())?)
        });
        let averaging = WeightAveraging::swa().average_buffers(average_buffers);
        let mut trainer = bare(2).callback(averaging).callback(watcher).build().unwrap();
        let returned = trainer.fit(Regress, items(8).batch_size(4)).unwrap().model.norm.running_mean.value();

        let (first, second) = (seen.recv().unwrap(), seen.recv().unwrap());
        let distance =
            |a: &Tensor<1>, b: &Tensor<1>| (a.clone() - b.clone()).abs().max().into_scalar::<f32>();
        assert!(distance(&first, &second) > 1e-3);
        let expected = if average_buffers { (first + second) / 2.0 } else { second };
        assert!(distance(&returned, &expected) < 1e-6);
    }
}

#[test]
fn mistakes_are_refused() {
    assert_refused(WeightAveraging::ema(1.0), "the decay is 1");
    assert_refused(WeightAveraging::ema(f64::NAN), "the decay is NaN");
    assert_refused(WeightAveraging::swa().save_as("last"), "must be resumable");
    assert_refused(WeightAveraging::swa().save_as("a/b"), "cannot name a checkpoint");
    assert_refused(WeightAveraging::swa().every(Span::Epochs(0)), "0 epochs");
    assert_refused(WeightAveraging::swa().start_after(Span::counted(9, "token")), "did you mean `tokens`?");
}

#[test]
fn the_average_can_be_saved_as_a_checkpoint_of_its_own() {
    let dir = tempdir().unwrap();
    let mut trainer =
        builder(dir.path(), 2).callback(WeightAveraging::ema(0.75).save_as("ema")).build().unwrap();
    let model = trainer.fit(climb(&[]), data()).unwrap().model;
    let saved = |name| {
        let checkpoint = fulmen_core::checkpoint::Checkpoint::open(dir.path().join("checkpoints").join(name));
        checkpoint.unwrap().load_into(model.clone()).unwrap().values()[1]
    };
    assert_eq!([saved("ema"), saved("last")], [2.265625, 4.0]);
}
