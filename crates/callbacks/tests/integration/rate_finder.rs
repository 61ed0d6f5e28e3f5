use std::fs;

use anyhow::Result;
use burn::tensor::Device;
use fulmen_callbacks::{LearningRateFinder, ModelCheckpoint};
use fulmen_core::optim::Plateau;
use fulmen_core::{Loss, Optimization, Plan, Step, Task};
use tempfile::tempdir;

use crate::harness::*;

/// `curvature / 2 * head²` from `head` = 1. Gradient descent diverges at rates above `2 / curvature`.
struct Bowl(f64);

impl Task for Bowl {
    type Model = Pair;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Pair> {
        Ok(Pair::at(1.0, device))
    }

    fn configure_optimizers(&self, _: &Pair, plan: &Plan) -> Result<Optimization> {
        let scheduled = Optimization::sgd(0.5).warmup(5).cosine(plan.estimated_stepping_batches()?);
        Ok(scheduled.plateau(Plateau::min("val_loss")))
    }

    fn training_step(&self, pair: &Pair, _: Batch, _: &mut Step) -> Result<Loss> {
        Ok((pair.head.val().square() * (self.0 / 2.0)).into())
    }
}

#[test]
fn each_step_uses_its_rate_and_the_suggestion_is_a_stable_one() {
    let trainer = bare(1).build().unwrap();
    for curvature in [10.0, 1000.0] {
        let sweep = LearningRateFinder::new().run(&trainer, Bowl(curvature), data()).unwrap();
        let points = sweep.points();
        assert_eq!(points[0].rate, 1e-7);
        for pair in points[..40].windows(2) {
            let expected = pair[0].loss * (1.0 - pair[0].rate * curvature).powi(2);
            assert!((pair[1].loss / expected - 1.0).abs() < 1e-5, "{pair:?}");
        }
        let share_of_best_rate = sweep.suggestion().unwrap() * curvature;
        assert!((0.03..1.0).contains(&share_of_best_rate), "{share_of_best_rate}");
    }
}

#[test]
fn it_ends_when_the_loss_diverges_and_suggests_nothing_if_it_never_fell() {
    let trainer = bare(1).build().unwrap();
    for (curvature, lowest) in [(10.0, 0.25), (f64::NAN, 0.25), (0.0, 1e-3)] {
        let sweep =
            LearningRateFinder::new().range(lowest, 1.0).run(&trainer, Bowl(curvature), data()).unwrap();
        assert_eq!(sweep.suggestion(), None);
        assert_eq!(sweep.points().len() < 100, curvature != 0.0);
        assert!(!sweep.to_svg().contains("NaN") && !sweep.to_svg().contains("<circle"));
    }
}

#[test]
fn it_leaves_the_run_untouched() {
    let weights = |finds_first: bool| {
        let dir = tempdir().unwrap();
        let mut trainer = builder(dir.path(), 2).callback(ModelCheckpoint::new()).build().unwrap();
        let loader = items(256).batch_size(32).shuffle();
        if finds_first {
            let sweep = LearningRateFinder::new().run(&trainer, Regress, &loader).unwrap();
            assert!(files(dir.path()).is_empty());
            let plots = tempdir().unwrap();
            sweep.save_svg(plots.path().join("lr.svg")).unwrap();
            let plot = fs::read_to_string(plots.path().join("lr.svg")).unwrap();
            assert!(plot.contains(&format!("Suggested learning rate: {:.1e}", sweep.suggestion().unwrap())));
        }
        fs::read(trainer.fit(Regress, loader).unwrap().last_checkpoint.unwrap().join("model.safetensors"))
            .unwrap()
    };
    assert!(weights(true) == weights(false));
}

#[test]
#[cfg(unix)]
fn the_plot_is_saved_through_a_link_with_the_usual_permissions() {
    let dir = tempdir().unwrap();
    let (link, target) = (dir.path().join("link.svg"), dir.path().join("target.svg"));
    fs::write(&target, "old").unwrap();
    let usual = target.metadata().unwrap().permissions();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    let sweep = LearningRateFinder::new().run(&bare(1).build().unwrap(), Bowl(1.0), data()).unwrap();
    sweep.save_svg(&link).unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), sweep.to_svg());
    assert_eq!((files(dir.path()).len(), target.metadata().unwrap().permissions()), (2, usual));
}

#[test]
fn mistakes_are_refused() {
    let run = |finder: LearningRateFinder| finder.run(&bare(1).build().unwrap(), Bowl(1.0), data());
    for (lowest, highest) in [(0.0, 1.0), (1.0, 0.1), (1e-3, f64::INFINITY), (f64::NAN, 1.0)] {
        assert_config_error(run(LearningRateFinder::new().range(lowest, highest)), "the range is");
    }
    assert_config_error(run(LearningRateFinder::new().steps(1)), "at least 10");
}
