//! Times a Llama on random tokens under any of the trainer's options, and prints one JSON line with each rank's
//! memory, as `peers/fsdp_peer.py` does.

mod allocator;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

use fulmen::StepReport;
use fulmen::cli::Cli;
use fulmen::models::{Architecture, AutoCausalLm, CausalLm, ModelConfig, Pretrained};
use fulmen::prelude::*;
use fulmen::rand::RngExt;
use fulmen_benches::peak_resident_mib;
use serde_json::json;

use crate::allocator::mib_in_use;

const WARMUP: usize = 2;
const VOCABULARY: i32 = 32_000;

#[derive(clap::Args, serde::Serialize, serde::Deserialize)]
struct Arguments {
    /// Trains a random Llama of 500 million parameters, and not SmolLM2-135M.
    #[arg(long)]
    random_500m: bool,
    /// Tokens in a sequence.
    #[arg(long, default_value_t = 128)]
    context: usize,
}

#[derive(Default)]
struct Timed {
    is_random: bool,
    step_ends: Vec<Instant>,
    /// Of each activity, after the warm-up.
    seconds: BTreeMap<String, f64>,
    in_use_before_step: f64,
    /// What the last forward pass has left for its backward pass.
    activations_mib: f64,
    losses: Vec<f64>,
}

impl Task for Timed {
    type Model = AutoCausalLm;
    type Batch = Tensor<2, Int>;

    fn configure_model(&self, device: &Device) -> Result<AutoCausalLm> {
        if !self.is_random {
            return Pretrained::open("HuggingFaceTB/SmolLM2-135M")?.load(device);
        }
        let config = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 1280, "intermediate_size": 3456,
            "num_hidden_layers": 23, "num_attention_heads": 20, "num_key_value_heads": 10, "tie_word_embeddings": false,
            "max_position_embeddings": 2048,
        });
        AutoCausalLm::from_config(&ModelConfig::parse(&config.to_string())?, device)
    }

    fn configure_optimizers(&self, _: &AutoCausalLm, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(5e-5))
    }

    fn training_step(&self, model: &AutoCausalLm, tokens: Tensor<2, Int>, step: &mut Step) -> Result<Loss> {
        let context = tokens.dims()[1] - 1;
        let loss = model
            .loss(model.hidden_states(tokens.clone().narrow(1, 0, context)), tokens.narrow(1, 1, context))
            .mean;
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Timed {
    fn on_train_batch_start(&mut self, ctx: &mut Context) -> Result<()> {
        ctx.request_log_step();
        self.in_use_before_step = mib_in_use();
        Ok(())
    }

    fn on_before_backward(&mut self, _: &mut Context, _: &[Tensor<1>]) -> Result<()> {
        self.activations_mib = mib_in_use() - self.in_use_before_step;
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        self.step_ends.push(Instant::now());
        self.losses.extend(ctx.metrics().get("train_loss"));
        for timing in ctx.take_timings().into_iter().filter(|_| self.step_ends.len() > WARMUP) {
            *self.seconds.entry(format!("{:?}", timing.activity)).or_default() +=
                timing.duration.as_secs_f64();
        }
        Ok(())
    }

    /// The last checkpoint has been written by now.
    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        let peaks = ctx.all_gather(peak_resident_mib()?)?;
        let mut steps =
            Vec::from_iter(self.step_ends.array_windows().skip(WARMUP - 1).map(|&[start, end]| end - start));
        steps.sort();
        let mean_ms = |(name, seconds): (&String, &f64)| {
            (name.to_lowercase(), (seconds * 1e3 / steps.len() as f64).round())
        };
        let report = json!({
            "parameters": ctx.parameters().iter().map(fulmen::Parameter::elements).sum::<usize>(),
            "ms_per_step": steps.get(steps.len() / 2).map(|step| step.as_millis() as u64),
            "ms_of": BTreeMap::from_iter(self.seconds.iter().map(mean_ms)),
            "activations_mib": self.activations_mib.round(),
            "peak_rss_mib": peaks,
            "losses": self.losses,
        });
        if ctx.is_global_zero() {
            println!("{report}");
        }
        Ok(())
    }
}

fn setup(&Arguments { random_500m, context }: &Arguments) -> Result<(Timed, Data<Tensor<2, Int>>)> {
    let draw = move |_, rng: &mut fulmen::HostRng| {
        Ok(Vec::from_iter((0..=context).map(|_| rng.random_range(0..VOCABULARY))))
    };
    let loader = Source::from_fn(1 << 16, Ok).transform(draw).collate(move |rows: Vec<Vec<i32>>, device| {
        Tensor::from_data(TensorData::new(rows.concat(), [rows.len(), context + 1]), device)
    });
    Ok((Timed { is_random: random_500m, ..Timed::default() }, Data::new().train(loader)))
}

fn main() -> ExitCode {
    let cli = Cli::new(setup).defaults(|options| {
        (options.global_batch_size, options.max_steps) = (Some(4), Some((WARMUP as u64 + 5).into()));
        (options.enable_checkpointing, options.enable_logging) = (false, false);
        (options.enable_progress_bar, options.enable_model_summary) = (false, false);
    });
    cli.run()
}
