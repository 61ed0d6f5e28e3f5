//! The `classify` example as a real process, in a build that has wgpu.

use std::process::Output;

use crate::process::{Scratch, printed};

/// A third of an epoch, since the software driver is slow. Chance scores 0.1.
const BRIEFLY: &str = "--run-dir a --global-batch-size 32 --batch-size 32 --max-epochs 1 --limit-train-batches 16 \
                       --limit-val-batches 3 --num-sanity-val-steps 0";

/// The exit code and stderr of a short run that sees only the Vulkan drivers that match `drivers`.
fn run_with(drivers: &str, accelerator: &str) -> (Option<i32>, String) {
    let scratch = Scratch::new();
    let mut command = scratch.command(&format!("classify --fast-dev-run 1 --accelerator {accelerator}"));
    // wgpu would otherwise turn to OpenGL.
    command.env("VK_LOADER_DRIVERS_SELECT", drivers).env("__EGL_VENDOR_LIBRARY_FILENAMES", "none");
    let Output { status, stderr, .. } = command.output().unwrap();
    (status.code(), String::from_utf8(stderr).unwrap())
}

#[test]
fn it_learns_alone_and_the_cpu_gives_its_checkpoint_the_same_score() {
    let scratch = Scratch::new();
    scratch.run(&format!("classify --accelerator wgpu {BRIEFLY}"));
    assert!(scratch.metric("a", "val_acc") >= 0.6, "{}", scratch.metric("a", "val_acc"));
    let on_wgpu = scratch.metric("a", "val_loss");
    let same_items = "classify validate --run-dir a --accelerator cpu --batch-size 32 --limit-val-batches 3";
    let on_cpu = printed(&scratch.run(same_items), "val_loss");
    assert!((on_cpu - on_wgpu).abs() < 1e-4, "{on_cpu} is not {on_wgpu}");
}

#[test]
fn it_learns_under_ddp_and_one_rank_says_that_it_runs_in_software() {
    let scratch = Scratch::new();
    let line = format!("classify --accelerator wgpu --strategy ddp --devices 2 {BRIEFLY}");
    let Output { status, stderr, .. } = scratch.output(&line);
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{stderr}");
    assert_eq!(stderr.matches("using 2 devices of wgpu, in software on the CPU").count(), 1, "{stderr}");
    assert!(scratch.metric("a", "val_acc") >= 0.6, "{stderr}");
}

#[test]
fn a_software_adapter_is_neither_auto_nor_gpu() {
    let (code, stderr) = run_with("lvp*", "auto");
    assert!(code == Some(0) && stderr.contains("wgpu (software adapter); using 1 device of cpu"), "{stderr}");
    assert!(!stderr.contains("GPU available"), "{stderr}");
    let (code, stderr) = run_with("lvp*", "gpu");
    assert!(code == Some(2) && stderr.contains("or `wgpu` for its software adapter"), "{stderr}");
}

#[test]
fn without_a_driver_wgpu_is_refused_and_auto_is_the_cpu() {
    let (code, stderr) = run_with("none", "wgpu");
    assert!(code == Some(2) && stderr.contains("install the GPU's driver"), "{stderr}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    let (code, stderr) = run_with("none", "auto");
    assert!(
        code == Some(0) && stderr.contains("using 1 device of cpu") && !stderr.contains("wgpu"),
        "{stderr}"
    );
}
