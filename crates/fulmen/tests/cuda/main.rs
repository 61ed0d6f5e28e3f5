//! A build with CUDA. `cargo xtask gpu` runs these tests, and the ignored ones where there is a GPU.
#![cfg(target_os = "linux")]

#[path = "../examples/process.rs"]
#[allow(dead_code, reason = "the examples' tests use the rest")]
mod process;
#[path = "../conformance/recorded.rs"]
mod recorded;
#[path = "../conformance/replay.rs"]
mod replay;
#[path = "../trainer/support/mod.rs"]
#[allow(dead_code, reason = "the trainer's tests use the rest")]
mod support;

use fulmen::TrainerBuilder;
use fulmen::accelerators::{Cuda, MemoryProfile};
use fulmen::prelude::*;
use process::{Scratch, printed};
use recorded::cases;
use support::{each_step, notes, numbers, quiet, steady};

fn trainer() -> TrainerBuilder {
    quiet().accelerator("cuda").devices(1)
}

#[test]
fn with_no_visible_gpu_cuda_is_refused_and_auto_trains_on_the_cpu() {
    let scratch = Scratch::new();
    let run = |line| {
        let output = scratch.command(line).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let (code, said) = run("classify --accelerator cuda");
    assert!(
        code == Some(2) && said.contains("install the GPU's driver") && !said.contains("panicked"),
        "{said}"
    );
    let (code, said) = run("classify --max-steps 2 --run-dir a");
    assert!(code == Some(0) && said.contains("using 1 device of cpu") && !said.contains("cuda"), "{said}");
    assert_eq!(scratch.summary("a")["global_step"], 2);
}

mod with_a_gpu {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn trajectories_match_pytorch() -> Result<()> {
        assert!(Cuda::is_available());
        replay::replay(TrainerBuilder::batch_size)
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn classify_learns_in_every_mixed_precision_and_the_cpu_reads_its_checkpoint() {
        for precision in ["32-true", "16-mixed", "bf16-mixed"] {
            let scratch = Scratch::new();
            scratch.run(&format!("classify --accelerator cuda --devices 1 --precision {precision}"));
            assert!(
                printed(&scratch.run("classify validate --accelerator cpu"), "val_acc") >= 0.95,
                "{precision}"
            );
        }
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn the_allocator_and_the_card_report_their_figures() -> Result<()> {
        let cuda = Cuda::default().memory_profile(MemoryProfile::MinMax);
        let watch = each_step(|ctx, _| Ok(ctx.device_stats().remove(0)));
        let mut trainer = trainer().custom_accelerator(cuda).max_steps(1).callback(watch).build()?;
        trainer.fit(steady(), numbers(1))?;
        let stats = notes::<Vec<(String, f64)>>(&trainer).remove(0);
        for name in [
            "allocations",
            "reserved_bytes",
            "memory.used",
            "memory.free",
            "memory.used.min",
            "memory.used.max",
        ] {
            assert!(stats.iter().any(|(own, value)| own == name && *value > 0.0), "{name} in {stats:?}");
        }
        Ok(())
    }
}
