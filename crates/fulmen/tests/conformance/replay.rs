//! Trains the recorded trajectories, and compares each step's loss and the final weights.

use std::sync::Arc;

use burn::module::Param;
use burn::nn::loss::CrossEntropyLossConfig;
use fulmen::options::ClipAlgorithm;
use fulmen::prelude::*;
use fulmen::{StepReport, TrainerBuilder};
use serde::Deserialize;

use crate::{cases, trainer};

const TOLERANCE: f32 = 1e-4;

#[derive(Deserialize)]
struct Case {
    x: Vec<Vec<f32>>,
    y: Vec<i32>,
    initial: Values,
    global_batch: usize,
    epochs: u64,
    optimizer: Optimizer,
    clip: Option<Clip>,
    schedule: Option<Schedule>,
    expect: Expected,
}

#[derive(Deserialize)]
struct Values {
    w1: Vec<Vec<f32>>,
    b1: Vec<f32>,
    w2: Vec<Vec<f32>>,
    b2: Vec<f32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Optimizer {
    name: String,
    lr: f64,
    momentum: Option<f64>,
    weight_decay: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Clip {
    Norm(f64),
    Value(f64),
}

#[derive(Deserialize)]
#[serde(tag = "name", rename_all = "lowercase")]
enum Schedule {
    Cosine { total_steps: u64 },
    Step { step_size: u64, gamma: f64 },
}

#[derive(Deserialize)]
struct Expected {
    losses: Vec<f32>,
    #[serde(rename = "final")]
    weights: Values,
}

#[derive(Module, Debug)]
struct Net {
    w1: Param<Tensor<2>>,
    b1: Param<Tensor<1>>,
    w2: Param<Tensor<2>>,
    b2: Param<Tensor<1>>,
}

impl Net {
    fn hidden(&self, x: Tensor<2>) -> Tensor<2> {
        (x.matmul(self.w1.val()) + self.b1.val().unsqueeze()).tanh()
    }

    fn logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        hidden.matmul(self.w2.val()) + self.b2.val().unsqueeze()
    }
}

struct Replay {
    case: Arc<Case>,
    is_staged: bool,
    losses: Vec<f32>,
}

fn matrix(rows: &[Vec<f32>]) -> TensorData {
    TensorData::new(rows.concat(), [rows.len(), rows[0].len()])
}

impl Task for Replay {
    type Model = Net;
    type Batch = (Tensor<2>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Net> {
        let Values { w1, b1, w2, b2 } = &self.case.initial;
        Ok(Net {
            w1: Param::from_data(matrix(w1), device),
            b1: Param::from_data(b1.as_slice(), device),
            w2: Param::from_data(matrix(w2), device),
            b2: Param::from_data(b2.as_slice(), device),
        })
    }

    fn configure_stages(&self, _: &Net) -> Option<Stages<Net, Self::Batch>> {
        let stages = Stages::with_input(|(x, _): &Self::Batch, _| x.clone())
            .stage("*1", |net: &Net, x| Ok(net.hidden(x)))
            .stage("*2", |net, hidden| Ok(net.logits(hidden)));
        self.is_staged.then(|| stages.build())
    }

    fn configure_optimizers(&self, _: &Net, _: &Plan) -> Result<Optimization> {
        let Optimizer { name, lr, momentum, weight_decay } = &self.case.optimizer;
        let optimization = match name.as_str() {
            "sgd" => Optimization::sgd(*lr),
            "adam" => Optimization::adam(*lr),
            "adamw" => Optimization::adamw(*lr),
            other => anyhow::bail!("the case has an unknown optimizer `{other}`"),
        };
        let optimization = momentum.iter().copied().fold(optimization, Optimization::momentum);
        let optimization = weight_decay.iter().copied().fold(optimization, Optimization::weight_decay);
        Ok(match self.case.schedule {
            Some(Schedule::Cosine { total_steps }) => optimization.cosine(total_steps),
            Some(Schedule::Step { step_size, gamma }) => optimization.step_decay(step_size, gamma),
            None => optimization,
        })
    }

    fn training_step(&self, net: &Net, (x, y): Self::Batch, step: &mut Step) -> Result<Loss> {
        let logits = if self.is_staged { step.run_stages()? } else { net.logits(net.hidden(x)) };
        let loss = CrossEntropyLossConfig::new().init(step.device()).forward(logits, y);
        step.log("loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Replay {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        self.losses.push(ctx.metrics()["loss"] as f32);
        Ok(())
    }
}

fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    let is_close = actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= TOLERANCE);
    assert!(is_close, "{what}:\n  got      {actual:?}\n  expected {expected:?}");
}

/// Runs every case, with `cut` turning its global batch into options.
pub(crate) fn replay(cut: impl Fn(TrainerBuilder, usize) -> TrainerBuilder) -> Result<()> {
    replay_first(usize::MAX, cut)
}

pub(crate) fn replay_first(
    count: usize,
    cut: impl Fn(TrainerBuilder, usize) -> TrainerBuilder,
) -> Result<()> {
    for (label, case) in cases::<Case>("trajectory.jsonl").into_iter().take(count) {
        let case = Arc::new(case);
        let rows: Vec<_> = case.x.iter().cloned().zip(case.y.iter().copied()).collect();
        let loader = Source::items(rows).collate(|rows, device| {
            let (x, y): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
            (Tensor::from_data(matrix(&x), device), Tensor::from_data(y.as_slice(), device))
        });
        let builder = cut(trainer().max_epochs(case.epochs).log_every_n_steps(1), case.global_batch);
        let builder = match case.clip {
            Some(Clip::Norm(limit)) => builder.gradient_clip_val(limit),
            Some(Clip::Value(limit)) => {
                builder.gradient_clip_val(limit).gradient_clip_algorithm(ClipAlgorithm::Value)
            }
            None => builder,
        };
        let mut trainer = builder.build()?;
        let is_staged = trainer.options().strategy == "pipeline";
        let fitted = trainer.fit(Replay { case: case.clone(), is_staged, losses: Vec::new() }, loader)?;

        let (net, Values { w1, b1, w2, b2 }) = (fitted.model, &case.expect.weights);
        // A pipeline leaves them on several devices.
        let weights = [net.w1.val().flatten(0, 1), net.b1.val(), net.w2.val().flatten(0, 1), net.b2.val()]
            .map(|tensor| tensor.try_into_vec_as::<f32>().unwrap());
        let expected = [w1.concat(), b1.clone(), w2.concat(), b2.clone()].concat();
        assert_close(&fitted.task.losses, &case.expect.losses, &format!("{label}, losses"));
        assert_close(&weights.concat(), &expected, &format!("{label}, weights"));
    }
    Ok(())
}
