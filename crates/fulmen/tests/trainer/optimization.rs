//! From losses to weights.

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsParams, LionConfig};
use fulmen::optim::{Group, Moment, Plateau};
use fulmen::options::ClipAlgorithm;
use fulmen::prelude::*;
use fulmen::{Bound, Companions, TrainerBuilder};

use crate::support::noisy::{Net, values};
use crate::support::*;

fn trained(builder: TrainerBuilder, task: Script, loader: DataLoader<Batch>) -> [f32; 2] {
    builder.max_epochs(1).build().unwrap().fit(task, loader).unwrap().model.values()
}

/// Item 0 is 3 tokens with gradient 1, and item 1 is 9 tokens with gradient 2.
pub(crate) fn uneven_tokens() -> Script {
    script(|pair, batch, _| Ok(Loss::mean_over(pair.slope([1.0, 2.0][batch[0]]), [3, 9][batch[0]])))
}

pub(crate) fn three_and_four() -> Script {
    script(|pair, _, _| Ok((pair.a.val() * 3.0 + pair.b.val() * 4.0).into()))
}

/// Both fields are one weight, which gets gradients of 1 and 2.
pub(crate) fn tied() -> Script {
    let model = |device: &Device| {
        let a = Param::from_data([0.0], device);
        Pair { b: a.clone(), a }
    };
    Script::new(model, |pair, _, _| Ok((pair.a.val() + pair.b.val() * 2.0).into()))
        .optimized(|| Optimization::sgd(1.0).momentum(0.5))
}

#[test]
fn slices_count_by_their_weight() {
    assert_near(trained(quiet().accumulate_grad_batches(2), uneven_tokens(), numbers(2))[0], -1.75);
    assert_near(
        trained(quiet().strategy("dp").devices(2).batch_size(2), uneven_tokens(), numbers(2))[0],
        -1.75,
    );
}

#[test]
fn a_short_last_window_is_a_whole_update() -> Result<()> {
    let task = steady().optimized(|| Optimization::sgd(0.1));
    let fitted = quiet().max_epochs(1).accumulate_grad_batches(2).build()?.fit(task, numbers(5))?;
    assert_eq!(fitted.progress.global_step(), 3);
    assert_near(fitted.model.values()[0], -0.3);
    Ok(())
}

#[test]
fn clipping_is_by_the_global_norm_or_by_value() {
    for builder in [quiet(), quiet().strategy("dp").devices(2)] {
        let [a, b] = trained(builder.batch_size(2).gradient_clip_val(1.0), three_and_four(), numbers(2));
        assert_near(a, -0.6);
        assert_near(b, -0.8);
    }
    assert_eq!(trained(quiet().gradient_clip_val(9.0), three_and_four(), numbers(1)), [-3.0, -4.0]);
    let by_value = quiet().gradient_clip_val(3.5).gradient_clip_algorithm(ClipAlgorithm::Value);
    assert_eq!(trained(by_value, three_and_four(), numbers(1)), [-3.0, -3.5]);
}

#[test]
fn a_tied_weight_stays_one_and_gets_the_sum_of_its_gradients() {
    for builder in [quiet(), quiet().strategy("dp").devices(2)] {
        assert_eq!(trained(builder.batch_size(2), tied(), numbers(4)), [-7.5, -7.5]);
    }
}

#[test]
fn each_phase_takes_every_batch_and_updates_only_its_own() -> Result<()> {
    let task = script(|pair, _, step| {
        let [a, b] = pair.values();
        // The second phase sees the first one's update, and neither gets the other's gradient.
        assert_eq!(a, b / 2.0 - f32::from(step.phase() == "second"));
        assert_eq!(pair.a.is_require_grad(), step.phase() == "first");
        Ok((pair.a.val() + pair.b.val()).into())
    });
    let phases = || {
        Optimization::phases([
            ("first", Optimization::sgd(1.0).only("a")),
            ("second", Optimization::sgd(2.0).only("b")),
        ])
    };
    let fitted = quiet().max_steps(10).build()?.fit(task.optimized(phases), numbers(64).num_workers(1))?;
    assert_eq!(fitted.task.slices().concat(), (0..10).flat_map(|item| [item, item]).collect::<Batch>());
    assert_eq!(
        (fitted.progress.global_step(), fitted.progress.items(), fitted.model.values()),
        (10, 10, [-10.0, -20.0])
    );
    Ok(())
}

#[test]
fn a_skipped_step_is_counted_but_moves_neither_weights_nor_schedule() -> Result<()> {
    let task = script(|pair, batch, _| Ok(if batch[0] == 1 { Loss::skip() } else { pair.slope(1.0).into() }));
    let task = task.optimized(|| Optimization::sgd(1.0).step_decay(1, 0.5));
    let fitted = quiet().max_epochs(1).build()?.fit(task, numbers(3))?;
    assert_eq!((fitted.progress.global_step(), fitted.model.values()[0]), (3, -1.5));
    Ok(())
}

#[test]
fn groups_have_their_own_rate_decay_and_optimizer() {
    let with = |group: fn() -> Group| {
        let task = three_and_four().optimized(move || Optimization::sgd(0.5).group(group()));
        trained(quiet(), task, numbers(2))
    };
    assert_eq!(with(|| Group::matching("b").lr(0.25)), [-3.0, -2.0]);
    assert_eq!(with(|| Group::matching("b").weight_decay(1.0)), [-3.0, -3.0]);
    // Lion moves by the sign of the gradient.
    assert_eq!(with(|| Group::matching("b").optimizer(LionConfig::new().build())), [-3.0, -1.0]);
}

#[test]
fn mistakes_in_the_optimization_are_named() -> Result<()> {
    type Mistake = fn() -> Optimization;
    let mistakes: [(Mistake, &[&str]); _] = [
        (
            || Optimization::sgd(1.0).group(Group::matching("head")),
            &["`head` matches no parameter", "`a`, `b`"],
        ),
        (
            || Optimization::sgd(1.0).group(Group::matching("*")).group(Group::matching("b")),
            &["`b` gets no parameter"],
        ),
        (|| Optimization::sgd(-1.0), &["lr = -1"]),
        (|| Optimization::adam(1.0).momentum(0.9), &["Adam has no `momentum`"]),
        (|| Optimization::adam(1.0).betas(0.9, 1.0), &["beta = 1"]),
        (|| Optimization::sgd(1.0).cosine(Bound::Unbounded), &["cosine", "max_steps"]),
        (|| Optimization::sgd(1.0).step_decay(0, 0.5), &["step_size = 0"]),
        (|| Optimization::phases([]), &["no phases"]),
        (|| Optimization::sgd(1.0).plateau(Plateau::min("val_los")), &["`val_los` is never logged"]),
    ];
    for (optimization, parts) in mistakes {
        assert_refused(
            quiet().max_epochs(2).build()?.fit(steady().optimized(optimization), numbers(1)),
            parts,
        );
    }
    Ok(())
}

/// Asserts the rate of each update, read off a weight whose gradient is 1. Each step is an epoch.
#[track_caller]
fn assert_rates(task: Script, optimization: fn() -> Optimization, expected: &[f64]) {
    let watch = each_step(|ctx, _| Ok(f64::from(ctx.model::<Pair>().unwrap().values()[0])));
    let mut trainer = quiet().max_steps(expected.len() as u64).callback(watch).build().unwrap();
    trainer.fit(task.optimized(optimization), (numbers(1), numbers(1))).unwrap();
    let weights = [vec![0.0], notes::<f64>(&trainer)].concat();
    assert_eq!(weights.len(), expected.len() + 1);
    weights.windows(2).zip(expected).for_each(|(pair, &rate)| assert_near(pair[0] - pair[1], rate));
}

#[test]
fn schedules_give_the_expected_rates() {
    assert_rates(
        steady(),
        || Optimization::sgd(1.0).warmup(2).cosine(5),
        &[0.5, 1.0, 1.0, 0.75, 0.25, 0.0, 0.0],
    );
    assert_rates(
        steady(),
        || Optimization::sgd(1.0).cosine_over(Span::counted(3, "items")),
        &[1.0, 0.75, 0.25, 0.0],
    );
    assert_rates(
        steady(),
        || Optimization::sgd(1.0).schedule(|at: &Moment| 1.0 / (at.updates + 1) as f64),
        &[1.0, 0.5],
    );
    assert_rates(
        steady(),
        || Optimization::sgd(1.0).warmup(2).linear_decay(6),
        &[0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0],
    );
    let exponential =
        || Optimization::sgd(1.0).burn_schedule(ExponentialLrSchedulerConfig::new(0.5, 0.5).init().unwrap());
    assert_rates(steady(), exponential, &[0.5, 0.25, 0.125]);
    // From torch.optim.lr_scheduler.OneCycleLR(max_lr=1, total_steps=10).
    assert_rates(
        steady(),
        || Optimization::sgd(1.0).one_cycle(10),
        &[0.04, 0.52, 1.0, 0.950485, 0.811746, 0.611262, 0.388742, 0.188258, 0.049519, 4e-06],
    );
}

#[test]
fn a_plateau_lowers_the_rate_as_pytorch_does() {
    let task = steady().validated(|_, _, step| {
        step.log(
            "score",
            [5.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 3.0, 3.0, 3.0, 3.0][step.progress().epoch() as usize],
        );
        Ok(())
    });
    // From ReduceLROnPlateau(factor=0.5, patience=1, cooldown=1, min_lr=0.2).
    let plateau = || {
        Optimization::sgd(1.0).plateau(Plateau::min("score").factor(0.5).patience(1).cooldown(1).floor(0.2))
    };
    assert_rates(task, plateau, &[1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2]);
}

#[test]
fn fit_equals_a_hand_written_loop() -> Result<()> {
    let device = Device::flex().autodiff();
    // Other tests seed the process's generator, so the initial weights come from a run of no steps.
    let task = Script::new(
        |device| Net::new(5, 0.0, device),
        |net, batch, step| Ok(net.loss(&batch, step.device()).into()),
    );
    let task = task.optimized(|| Optimization::adamw(0.01));
    let mut net = quiet().max_steps(0).build()?.fit(task.clone(), numbers(1))?.model.train();
    let mut optimizer = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01).init();
    for _ in 0..3 {
        for batch in (0..10).collect::<Batch>().chunks(4) {
            let gradients = GradientsParams::from_grads(net.loss(&batch.to_vec(), &device).backward(), &net);
            net = optimizer.step(0.01, net, gradients);
        }
    }
    let fitted = quiet().max_epochs(3).build()?.fit(task, numbers(10).batch_size(4))?;
    assert_eq!(values(&fitted.model), values(&net));
    Ok(())
}

#[test]
fn a_seed_decides_the_run_even_inside_rayon() {
    use rayon::prelude::*;

    let run = |seed| {
        values(
            &quiet()
                .seed(seed)
                .max_epochs(2)
                .build()
                .unwrap()
                .fit(noisy::task(), noisy::data())
                .unwrap()
                .model,
        )
    };
    let seeds = [0, 1, 0, 1];
    let at_once: Vec<_> = seeds.into_par_iter().map(run).collect();
    assert_eq!(at_once, seeds.map(run));
    assert_ne!(at_once[0], at_once[1]);
}

struct Distil;

impl Task for Distil {
    type Model = Param<Tensor<1>>;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok(Param::from_data([0.0], device))
    }

    fn configure_companions(&self, device: &Device, companions: &mut Companions) -> Result<()> {
        companions.insert("teacher", Self::Model::from_data([3.0], device));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(0.25))
    }

    fn training_step(&self, student: &Self::Model, _: Batch, step: &mut Step) -> Result<Loss> {
        let teacher: &Self::Model = step.companion("teacher")?;
        assert!(!teacher.is_require_grad());
        Ok((student.val() - teacher.val()).square().into())
    }
}

#[test]
fn a_companion_is_on_every_device_and_stays_frozen() -> Result<()> {
    let fitted =
        quiet().strategy("dp").devices(2).batch_size(2).max_steps(2).build()?.fit(Distil, numbers(4))?;
    assert_eq!(fitted.model.val().into_scalar::<f32>(), 2.25);
    Ok(())
}
