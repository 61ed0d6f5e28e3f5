//! What saving 100 MB of state costs the loop, in time and in memory. It fails if a save holds the loop
//! for a tenth of the write's time, or needs more than one extra copy of the state.
//!
//! The loop goes on training during each write, so every buffer of the snapshot does get replaced.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use burn::nn::{Linear, LinearConfig};
use fulmen::prelude::*;
use fulmen::{Activity, Fit};
use fulmen_benches::timed_trainer;

const WIDTH: usize = 512;
const LAYERS: usize = 32;
/// The weights and Adam's two moments, in f32.
const STATE_BYTES: usize = 3 * 4 * LAYERS * (WIDTH + 1) * WIDTH;
const SAVES: usize = 7;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Deep;

impl Task for Deep {
    type Model = Vec<Linear>;
    type Batch = ();

    fn configure_model(&self, device: &Device) -> Result<Vec<Linear>> {
        Ok((0..LAYERS).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect())
    }

    fn configure_optimizers(&self, _: &Vec<Linear>, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(1e-4))
    }

    fn training_step(&self, layers: &Vec<Linear>, (): (), step: &mut Step) -> Result<Loss> {
        let input = Tensor::<2>::ones([1, WIDTH], step.device());
        Ok(layers.iter().fold(input, |x, layer| (layer.forward(x.clone()) + x).tanh()).mean().into())
    }
}

fn context<'a>(fit: &'a mut Fit<Deep>) -> Result<&'a mut Context> {
    fit.context().context("the fit has failed")
}

/// How long one save held the loop, and how long it took to appear.
fn save(fit: &mut Fit<Deep>, name: &str) -> Result<(Duration, Duration)> {
    let path = context(fit)?.checkpoint_path(name).context("the run has no folder")?;
    context(fit)?.save_checkpoint(name)?;
    context(fit)?.take_timings();
    fit.step()?;
    let started = Instant::now();
    let timings = context(fit)?.take_timings();
    let held = timings
        .iter()
        .filter(|timing| timing.activity == Activity::Checkpoint)
        .map(|timing| timing.duration)
        .sum();
    while !path.exists() {
        fit.step()?;
    }
    let written = started.elapsed();
    // The writer tidies up after the name appears.
    fit.step()?;
    Ok((held, written))
}

fn main() -> Result<()> {
    let root = tempfile::tempdir()?;
    let mut trainer = timed_trainer(root.path()).enable_checkpointing(true).build()?;
    let mut fit = trainer.start(Deep, Source::from_fn(usize::MAX >> 1, |_| Ok(())).collate(|_, _| ()))?;
    (0..5).try_for_each(|_| fit.step().map(drop))?;
    let peak_of_training = PEAK.load(Relaxed);

    let mut saves = (0..SAVES).map(|index| save(&mut fit, &index.to_string())).collect::<Result<Vec<_>>>()?;
    let extra_copies = (PEAK.load(Relaxed) - peak_of_training) as f64 / STATE_BYTES as f64;
    fit.finish()?;

    let share = |&(held, written): &(Duration, Duration)| held.div_duration_f64(written);
    saves.sort_by(|a, b| share(a).total_cmp(&share(b)));
    let (median, worst) = (saves[SAVES / 2], saves[SAVES - 1]);
    println!("state: {:.1} MB", STATE_BYTES as f64 / 1e6);
    println!(
        "median save: held the loop {:.2?} of {:.0?} ({:.2}%)",
        median.0,
        median.1,
        100.0 * share(&median)
    );
    println!("worst save:  held the loop {:.2?} of {:.0?} ({:.2}%)", worst.0, worst.1, 100.0 * share(&worst));
    println!("peak memory above training's: {extra_copies:.3} copies of the state");
    ensure!(share(&median) < 0.1, "a save holds the loop for a tenth of the write's time or more");
    ensure!(extra_copies <= 1.0, "a save needs more than one extra copy of the state");
    Ok(())
}
