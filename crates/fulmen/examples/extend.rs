//! Extends Fulmen with a strategy that counts the bytes it reduces, a callback that keeps their total
//! across a resume, and a logger that rewinds: `cargo run --release -p fulmen --example extend`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context as _, ensure};
use burn::nn::{Linear, LinearConfig};
use fulmen::logger::{RunInfo, Stamp};
use fulmen::{Logger, State, Strategy, prelude::*, strategies::Parallel};

/// A strategy of replicas that also counts the bytes that it reduces.
struct Metered {
    inner: Parallel,
    bytes: Arc<AtomicU64>,
}

impl Strategy for Metered {
    fn name(&self) -> &str {
        "metered"
    }

    fn inner(&self) -> Option<&dyn Strategy> {
        Some(&self.inner)
    }

    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        let bytes: usize = tensors.iter().map(|tensor| tensor.dims()[0] * tensor.dtype().size()).sum();
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.inner.all_reduce(tensors)
    }
}

/// Logs and saves the strategy's count, since a strategy can do neither.
struct Traffic(Arc<AtomicU64>);

impl Callback for Traffic {
    fn setup(&mut self, _: &mut Context) -> Result<()> {
        self.0.store(0, Relaxed);
        Ok(())
    }

    fn on_step_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        ctx.log("reduced_bytes", self.0.load(Relaxed) as f64);
        if ctx.progress().global_step() == 10 {
            ctx.save_checkpoint("halfway")?;
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &self.0.load(Relaxed)).map(Some)
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        self.0.store(state.read(1)?, Relaxed);
        Ok(())
    }
}

/// Keeps a file for each step, so that a rewind has nothing to parse.
#[derive(Default)]
struct StepFiles(PathBuf);

impl Logger for StepFiles {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.0 = run.dir.join("steps");
        Ok(fs::create_dir_all(&self.0)?)
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().parse().is_ok_and(|logged: u64| logged > step) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// It has no buffer, so it needs no `flush`.
    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        let lines: String = values.iter().map(|(name, value)| format!("{name} {value}\n")).collect();
        let mut file =
            fs::File::options().create(true).append(true).open(self.0.join(at.step.to_string()))?;
        Ok(std::io::Write::write_all(&mut file, lines.as_bytes())?)
    }
}

struct Sum;

impl Task for Sum {
    type Model = Linear;
    type Batch = Tensor<2>;

    fn configure_model(&self, device: &Device) -> Result<Linear> {
        Ok(LinearConfig::new(2, 1).init(device))
    }

    fn configure_optimizers(&self, _: &Linear, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(0.1))
    }

    fn training_step(&self, model: &Linear, x: Tensor<2>, _: &mut Step) -> Result<Loss> {
        Ok((model.forward(x.clone()) - x.sum_dim(1)).square().mean().into())
    }
}

fn main() -> Result<()> {
    let data = Source::from_fn(50, |index| Ok([(index as f32).sin(), (index as f32).cos()]))
        .collate(|rows, device| Tensor::<1>::from_floats(rows.as_flattened(), device).reshape([-1, 2]));
    let common = || Trainer::builder().max_steps(20).global_batch_size(7).enable_progress_bar(false);
    let extended = || -> Result<_> {
        let (inner, bytes) = (Parallel::named("ddp_spawn")?, Arc::default());
        let strategy = Metered { inner, bytes: Arc::clone(&bytes) };
        Ok(common()
            .devices(2)
            .custom_strategy(strategy)
            .callback(Traffic(bytes))
            .logger(StepFiles::default()))
    };

    let whole = extended()?.build()?.fit(Sum, data.clone())?;
    let dir = whole.run_dir.context("the run has a folder")?;
    let resumed =
        extended()?.run_dir(&dir).resume(dir.join("checkpoints/halfway")).build()?.fit(Sum, data.clone())?;
    let single = common()
        .strategy("single")
        .enable_logging(false)
        .enable_checkpointing(false)
        .build()?
        .fit(Sum, data)?;

    let bytes = resumed.metrics["reduced_bytes"];
    ensure!(bytes == whole.metrics["reduced_bytes"], "the callback lost its state");
    ensure!(fs::read_to_string(dir.join("steps/20"))?.lines().count() == 1, "the logger did not rewind");
    let flat =
        |model: Linear| Tensor::cat(vec![model.weight.val().flatten(0, 1), model.bias.unwrap().val()], 0);
    let gap: f32 = (flat(resumed.model) - flat(single.model)).abs().max().into_scalar();
    ensure!(gap < 1e-5, "the weights are {gap} from those of `single`");
    println!("{bytes} bytes reduced; the weights are within {gap:e} of those of `single`");
    Ok(())
}
