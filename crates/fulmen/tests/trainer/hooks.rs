//! The order of the hooks, and what they can do.

use fulmen::prelude::*;
use fulmen::{Error, Pass, Planner, Predictions, State, StepReport, StopReason, Tensors};

use crate::support::noisy::{self, Net};
use crate::support::*;

#[derive(Default)]
pub(crate) struct Recorder(pub(crate) Vec<String>);

macro_rules! recording {
    ($($hook:ident($($argument:ty),*);)*) => {$(
        fn $hook(&mut self, $(_: $argument),*) -> Result<()> {
            self.0.push(stringify!($hook).to_owned());
            Ok(())
        }
    )*};
}

impl Callback for Recorder {
    recording! {
        on_plan(&mut Planner);
        setup(&mut Context);
        on_load_checkpoint(&mut Context, &State);
        on_fit_start(&mut Context);
        on_train_epoch_start(&mut Context);
        on_train_batch_start(&mut Context);
        on_before_backward(&mut Context, &[Tensor<1>]);
        on_after_backward(&mut Context);
        on_before_optimizer_step(&mut Context, &mut Tensors);
        on_after_optimizer_step(&mut Context);
        on_train_batch_end(&mut Context, &StepReport);
        on_train_epoch_end(&mut Context);
        on_step_end(&mut Context, &StepReport);
        on_fit_end(&mut Context);
        on_evaluation_batch_start(&mut Context, &Pass);
        on_predictions(&mut Context, &Pass, &Predictions);
        on_evaluation_batch_end(&mut Context, &Pass);
        on_evaluation_end(&mut Context, &Pass);
        on_exception(&mut Context, &Error);
        teardown(&mut Context);
    }

    fn on_evaluation_start(&mut self, _: &mut Context, pass: &Pass) -> Result<()> {
        self.0.push(format!("on_evaluation_start({:?})", pass.stage));
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        self.0.push("on_save_checkpoint".to_owned());
        State::new(1, &()).map(Some)
    }
}

#[track_caller]
fn assert_hooks(trainer: &Trainer, expected: &str) {
    assert_eq!(trainer.callback::<Recorder>().unwrap().0, expected.split_whitespace().collect::<Vec<_>>());
}

#[test]
fn hooks_run_in_the_documented_order() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let trainer = |steps: u64| {
        let builder =
            silent().run_dir(dir.path()).resume("auto").num_sanity_val_steps(1).accumulate_grad_batches(2);
        builder.max_steps(steps).callback(Recorder::default()).build()
    };
    let mut first = trainer(1)?;
    first.fit(steady(), (numbers(3), numbers(2)))?;
    assert_hooks(
        &first,
        "on_plan setup on_fit_start
         on_evaluation_start(SanityCheck) on_evaluation_batch_start on_evaluation_batch_end on_evaluation_end
         on_train_epoch_start on_train_batch_start
         on_before_backward on_after_backward on_before_backward on_after_backward
         on_before_optimizer_step on_after_optimizer_step on_train_batch_end on_step_end on_save_checkpoint
         on_fit_end teardown",
    );

    let mut resumed = trainer(2)?;
    resumed.fit(steady(), (numbers(3), numbers(2)))?;
    assert_hooks(
        &resumed,
        "on_plan setup on_load_checkpoint on_fit_start
         on_train_batch_start on_before_backward on_after_backward
         on_before_optimizer_step on_after_optimizer_step on_train_batch_end
         on_evaluation_start(Validate) on_evaluation_batch_start on_evaluation_batch_end
         on_evaluation_batch_start on_evaluation_batch_end on_evaluation_end
         on_train_epoch_end on_step_end on_save_checkpoint
         on_fit_end teardown",
    );

    let mut predicting = trainer(2)?;
    predicting.predict(steady(), "last", numbers(1))?;
    assert_hooks(
        &predicting,
        "setup on_evaluation_start(Predict) on_evaluation_batch_start on_predictions on_evaluation_batch_end
         on_evaluation_end teardown",
    );

    let mut failing = quiet().callback(Recorder::default()).build()?;
    assert!(failing.fit(script(|_, _, _| anyhow::bail!("no")), numbers(1)).is_err());
    assert_hooks(
        &failing,
        "on_plan setup on_fit_start on_train_epoch_start on_train_batch_start on_exception teardown",
    );
    Ok(())
}

#[test]
fn a_caller_can_write_the_outer_loop() -> Result<()> {
    let mut trainer = quiet().build()?;
    let mut fit = trainer.start(steady(), numbers(2))?;
    for rate in [1.0, 2.0, 4.0] {
        fit.context().unwrap().set_learning_rate(Some(rate))?;
        assert!(fit.step()?);
    }
    let fitted = fit.finish()?;
    assert_eq!((fitted.model.values()[0], fitted.progress.epoch()), (-7.0, 1));
    assert!(matches!(fitted.stop_reason, StopReason::Requested(_)));
    Ok(())
}

#[test]
fn a_hook_can_change_gradients() -> Result<()> {
    struct Mirror;

    impl Callback for Mirror {
        fn on_before_optimizer_step(&mut self, _: &mut Context, gradients: &mut Tensors) -> Result<()> {
            Ok(gradients.set("b", -gradients.get("a").unwrap().clone())?)
        }
    }

    assert_eq!(
        quiet().max_steps(2).callback(Mirror).build()?.fit(steady(), numbers(2))?.model.values(),
        [-2.0, 2.0]
    );
    Ok(())
}

#[test]
fn a_hook_can_replace_the_model_and_evaluate_with_other_weights() -> Result<()> {
    let meddle = each_step(|ctx, _| {
        let mut pair = ctx.model::<Pair>().unwrap().clone();
        pair.b = pair.b.map(|b| (b + 1.0).detach().require_grad());
        ctx.replace_model(pair)?;
        let mut tenfold = ctx.weights();
        tenfold.update(|_, weight| weight * 10.0);
        ctx.evaluate_with(Some(tenfold));
        assert!(ctx.replace_model(Net::new(2, 0.0, ctx.device())).is_err());
        Ok(())
    });
    let task = steady().validated(|pair, _, step| {
        step.log("val_b", pair.b.val());
        Ok(())
    });
    let fitted = quiet().max_epochs(1).callback(meddle).build()?.fit(task, (numbers(3), numbers(1)))?;
    assert_eq!((fitted.model.values(), fitted.metrics["val_b"]), ([-3.0, 3.0], 20.0));
    Ok(())
}

#[test]
fn freezing_stops_weights_and_batch_norm_statistics() -> Result<()> {
    let freeze = each_step(|ctx, _| {
        ctx.freeze("norm")?;
        assert!(ctx.freeze("nrom").unwrap_err().to_string().contains("did you mean `norm`?"));
        let (weights, read) = (ctx.weights(), |tensor: &Tensor<1>| tensor.try_to_vec_as::<f32>().unwrap());
        Ok(["norm.gamma", "norm.running_mean", "input.weight"].map(|path| read(weights.get(path).unwrap())))
    });
    let mut trainer = quiet().max_steps(3).callback(freeze).build()?;
    trainer.fit(noisy::task(), noisy::data())?;
    let [first, _, last] = &notes::<[Vec<f32>; 3]>(&trainer)[..] else { panic!("three steps ran") };
    assert_eq!(first[..2], last[..2]);
    assert_ne!(first[1], [0.0; 6]);
    assert_ne!(first[2], last[2]);
    Ok(())
}
