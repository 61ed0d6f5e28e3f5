//! Times a job of four ranks without `min_ranks`, with it, and with a worker killed and replaced at intervals. It
//! prints one JSON line.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use clap::Parser;
use fulmen::callbacks::LambdaCallback;
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;
use serde_json::json;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const NODES: usize = 4;
const LAYERS: usize = 4;
const WIDTH: usize = 512;
const GLOBAL_BATCH: usize = 1024;
const WARMUP: usize = 20;

#[derive(Parser)]
struct Arguments {
    /// How long each of the three jobs is timed.
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Seconds between two kills.
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u64).range(1..))]
    kill_every: u64,
    /// Makes this process a node, which is elastic or not.
    #[arg(long, hide = true)]
    node: Option<bool>,
}

struct Perceptron;

impl Task for Perceptron {
    type Model = Vec<Linear>;
    type Batch = usize;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((0..LAYERS).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect())
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(1e-4))
    }

    fn training_step(&self, model: &Self::Model, items: usize, step: &mut Step) -> Result<Loss> {
        let input = Tensor::<2>::random([items, WIDTH], Distribution::Default, step.device());
        let output = model.iter().fold(input.clone(), |hidden, layer| relu(layer.forward(hidden)));
        let loss = (output - input).square().mean();
        step.log("train_loss", &loss);
        Ok(loss.into())
    }
}

/// Rank 0 prints the number of ranks after each step.
fn train(is_elastic: bool) -> Result<()> {
    let report = LambdaCallback::new().on_step_end(|ctx, _| {
        println!("{}", ctx.world_size());
        Ok(())
    });
    let builder =
        timed_trainer("".as_ref()).enable_logging(false).num_nodes(NODES).global_batch_size(GLOBAL_BATCH);
    let builder = if is_elastic { builder.min_ranks(2) } else { builder };
    let data = Source::items(vec![(); 1000 * GLOBAL_BATCH]).collate(|items, _| items.len());
    builder.callback(report).build()?.fit(Perceptron, data)?;
    Ok(())
}

struct Node(Child);

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The steps a second, and for each kill the milliseconds until the end of the first step without that worker.
fn time(is_elastic: bool, duration: Duration, kill_every: Option<Duration>) -> Result<(f64, Vec<u128>)> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let start_node = |node: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--node", &is_elastic.to_string()]).env("NODE_RANK", node.to_string());
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port), ("FULMEN_TRANSPORT", "gloo")]);
        command.stdout(if node == 0 { Stdio::piped() } else { Stdio::null() }).spawn().map(Node)
    };
    let mut nodes = (0..NODES).map(start_node).collect::<Result<Vec<_>, _>>()?;
    let mut lines = BufReader::new(nodes[0].0.stdout.take().expect("it is piped")).lines().skip(WARMUP);
    let mut next_step = || anyhow::Ok(lines.next().context("the job has ended")??.parse::<usize>()?);

    next_step()?;
    let (start, mut steps, mut recoveries) = (Instant::now(), 0, Vec::new());
    while start.elapsed() < duration {
        let kills = recoveries.len() as u32;
        if kill_every.is_some_and(|interval| start.elapsed() > interval * kills + interval / 2) {
            let (victim, killed) = (1 + kills as usize % (NODES - 1), Instant::now());
            nodes[victim].0.kill()?;
            while next_step()? == NODES {
                steps += 1;
            }
            recoveries.push(killed.elapsed().as_millis());
            nodes[victim] = start_node(victim)?;
        } else {
            next_step()?;
        }
        steps += 1;
    }
    let speed = f64::from(steps) / start.elapsed().as_secs_f64();
    anyhow::ensure!(next_step()? == NODES, "the last replacement has not joined; time it for longer");
    Ok((speed, recoveries))
}

fn main() -> Result<()> {
    let Arguments { seconds, kill_every, node } = Arguments::parse();
    if let Some(is_elastic) = node {
        return train(is_elastic);
    }
    let duration = Duration::from_secs(seconds);
    let ((plain, _), (elastic, _)) = (time(false, duration, None)?, time(true, duration, None)?);
    let (with_kills, recoveries) = time(true, duration, Some(Duration::from_secs(kill_every)))?;
    let speeds = json!({ "plain": plain, "min_ranks": elastic, "with_kills": with_kills });
    println!("{}", json!({ "steps_per_second": speeds, "ms_from_kill_to_next_step": recoveries }));
    Ok(())
}
