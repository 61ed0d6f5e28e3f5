//! Balances a pole with proximal policy optimization: `cargo run --release -p fulmen --example ppo`.
//!
//! It shows manual optimization. Each step plays some episodes, and then makes many updates on their moves.

mod cart_pole;

use std::process::ExitCode;

use burn::nn::{Linear, LinearConfig};
use burn::tensor::FloatDType;
use burn::tensor::activation::{log_sigmoid, sigmoid};
use cart_pole::State;
use fulmen::Updates;
use fulmen::cli::Cli;
use fulmen::prelude::*;
use fulmen::rand::{RngExt, seq::SliceRandom};
use serde::{Deserialize, Serialize};

const LONGEST_EPISODE: usize = 200;
const DISCOUNT: f32 = 0.98;
const GAE_LAMBDA: f32 = 0.9;
const CLIP: f32 = 0.2;
const MOVES_IN_UPDATE: usize = 256;

/// Trains a policy to balance a pole on a cart. An item is an episode.
#[derive(clap::Args, Serialize, Deserialize)]
struct Ppo {
    /// How often each step learns from each of its moves
    #[arg(long, default_value_t = 4)]
    passes: usize,
    /// The policy stops learning from a step's moves once it has moved this far, as a KL divergence
    #[arg(long, default_value_t = 0.02)]
    target_kl: f64,
}

/// The loader gives only the state that an episode starts in.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Move {
    state: State,
    /// 1 for a push to the right, and -1 for one to the left.
    action: f32,
    log_probability: f32,
    value: f32,
    advantage: f32,
}

/// From states to one number for each.
#[derive(Module, Debug)]
struct Perceptron {
    hidden: Linear,
    output: Linear,
}

impl Perceptron {
    fn new(device: &Device) -> Self {
        Self { hidden: LinearConfig::new(4, 64).init(device), output: LinearConfig::new(64, 1).init(device) }
    }

    fn forward(&self, states: impl Iterator<Item = State>, step: &Step) -> Tensor<1> {
        let states = Tensor::<1>::from_floats(&Vec::from_iter(states.flatten())[..], step.device());
        let hidden = self.hidden.forward(states.reshape([-1, 4]).cast(step.dtype())).tanh();
        self.output.forward(hidden).squeeze_dim(1).cast(FloatDType::F32)
    }
}

#[derive(Module, Debug)]
struct Agent {
    /// The logit of a push to the right.
    actor: Perceptron,
    /// The discounted reward to come. Each move earns `1 - DISCOUNT`, so that is at most 1.
    critic: Perceptron,
}

impl Task for Ppo {
    type Model = Agent;
    type Batch = Vec<Move>;

    fn configure_model(&self, device: &Device) -> Result<Agent> {
        Ok(Agent { actor: Perceptron::new(device), critic: Perceptron::new(device) })
    }

    fn configure_optimizers(&self, _: &Agent, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::phases(["actor", "critic"].map(|name| (name, Optimization::adam(3e-3).only(name)))))
    }

    fn optimize(updates: &mut Updates<Self>) -> Result<()> {
        let &mut Self { passes, target_kl } = updates.task();
        let (mut moves, mut is_near) = (updates.predict()?, true);
        for _ in 0..passes {
            moves.shuffle(updates.rng());
            for some in moves.chunks(MOVES_IN_UPDATE) {
                let some = Source::items(some.to_vec()).collate(|moves, _| moves);
                if is_near {
                    updates.step_on("actor", some.clone())?;
                    is_near = updates.logged("kl")?.is_some_and(|kl| kl < target_kl);
                }
                updates.step_on("critic", some)?;
            }
        }
        Ok(())
    }

    fn training_step(&self, agent: &Agent, moves: Vec<Move>, step: &mut Step) -> Result<Loss> {
        let (states, device) = (moves.iter().map(|it| it.state), step.device());
        let column = |of: fn(&Move) -> f32| {
            Tensor::<1>::from_floats(&Vec::from_iter(moves.iter().map(of))[..], device)
        };
        if step.phase() == "critic" {
            let loss =
                (agent.critic.forward(states, step) - column(|it| it.value + it.advantage)).square().mean();
            step.log("critic_loss", &loss);
            return Ok(loss.into());
        }
        let log_probability = log_sigmoid(agent.actor.forward(states, step) * column(|it| it.action));
        let log_ratio = log_probability - column(|it| it.log_probability);
        let (ratio, advantage) = (log_ratio.clone().exp(), column(|it| it.advantage));
        step.log("kl", ratio.clone() - 1 - log_ratio);
        let clipped = ratio.clone().clamp(1.0 - CLIP, 1.0 + CLIP) * advantage.clone();
        Ok((-(ratio * advantage).min_pair(clipped).mean()).into())
    }
}

impl Predict for Ppo {
    type Output = Move;

    /// Plays an episode from each start, all at once.
    fn predict_step(&self, agent: &Agent, starts: Vec<Move>, step: &mut Step) -> Result<Vec<Move>> {
        let mut episodes = vec![Vec::new(); starts.len()];
        let mut playing = Vec::from_iter(starts.iter().map(|start| start.state).enumerate());
        let mut values_after = vec![0.0; starts.len()];
        while let Some(&(first, _)) = playing.first() {
            let states = || playing.iter().map(|&(_, state)| state);
            let rights = sigmoid(agent.actor.forward(states(), step)).try_into_vec_as::<f32>()?;
            let values = agent.critic.forward(states(), step).try_into_vec_as::<f32>()?;
            let (is_over, mut next) = (episodes[first].len() == LONGEST_EPISODE, Vec::new());
            for ((&(episode, state), right), value) in playing.iter().zip(rights).zip(values) {
                if is_over {
                    values_after[episode] = value;
                    continue;
                }
                let (action, probability) =
                    if step.rng().random::<f32>() < right { (1.0, right) } else { (-1.0, 1.0 - right) };
                episodes[episode].push(Move {
                    state,
                    action,
                    log_probability: probability.ln(),
                    value,
                    advantage: 0.0,
                });
                next.extend(cart_pole::push(state, action > 0.0).map(|state| (episode, state)));
            }
            playing = next;
        }
        episodes.iter_mut().zip(values_after).for_each(|(moves, after)| estimate_advantages(moves, after));
        let moves = episodes.concat();
        step.log("episode_length", moves.len() as f64 / starts.len() as f64);
        Ok(moves)
    }
}

/// Generalized advantage estimation, for an episode that ends in a state worth `next_value`.
fn estimate_advantages(episode: &mut [Move], mut next_value: f32) {
    let mut advantage = 0.0;
    for it in episode.iter_mut().rev() {
        advantage = (1.0 - DISCOUNT) + DISCOUNT * (next_value + GAE_LAMBDA * advantage) - it.value;
        (it.advantage, next_value) = (advantage, it.value);
    }
}

fn main() -> ExitCode {
    let setup = |&Ppo { passes, target_kl }: &Ppo| {
        let starts = Source::from_fn(1 << 16, |_| Ok(Move::default()))
            .transform(|it, rng| Ok(Move { state: cart_pole::start(rng), ..it }));
        Ok((Ppo { passes, target_kl }, Data::new().train(starts.collate(|moves, _| moves))))
    };
    let cli = Cli::new(setup).defaults(|options| {
        (options.max_steps, options.global_batch_size) = (Some(30.into()), Some(16));
        (options.gradient_clip_val, options.log_every_n_steps) = (Some(0.5), 1);
    });
    cli.run()
}
