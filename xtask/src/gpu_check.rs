//! `cargo xtask gpu-check`: has XLA compile training steps for an H100, on a machine that needs no GPU.

use anyhow::{Context, Result, ensure};

use crate::optional::BUILD_LAZY;
use crate::shell::Shell;
use crate::{programs, report, setup};

/// The wheels of `.ci/xla-cuda.txt`.
pub(crate) const WHEELS: &str = "xla-cuda";

/// Each with its layers of attention.
const MODELS: [(&str, usize); 4] = [("gpt-large", 12), ("gpt2", 12), ("llama", 30), ("resnet", 0)];
const FLAGS: [&str; 4] = ["--accelerator=xla", "--precision=bf16-mixed", "--warmup=1", "--steps=1"];

pub(crate) fn run(shell: &Shell) -> Result<()> {
    report::environment(shell);
    setup::python(shell)?;
    let plugin = setup::wheels(shell, WHEELS)?.join("jax_plugins/xla_cuda13/xla_cuda_plugin.so");
    let [step] = programs::build(shell, &[BUILD_LAZY, &["--bin=step"]].concat(), ["step"])?;
    for (model, layers) in MODELS {
        let mut command = shell.command(&[&step.to_string_lossy(), "--model", model]);
        let output = command
            .args(FLAGS)
            .env("FULMEN_PJRT_PLUGIN", &plugin)
            .env("FULMEN_XLA_CHECK", "h100")
            .output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{model} does not compile:\n{said}");
        println!("{model}: {}", judge(&said, layers).with_context(|| format!("{model}:\n{said}"))?);
    }
    Ok(())
}

/// Returns the report on the program that takes the most memory, which is the step.
fn judge(said: &str, layers: usize) -> Result<&str> {
    ensure!(!said.contains("falls back to the CPU"), "an operation falls back to the CPU");
    let reports = said.lines().filter_map(|line| {
        let report = line.split_once(" takes ")?.1;
        Some((report.split_once(" MiB of an H100")?.0.parse::<u64>().ok()?, report))
    });
    let (_, step) = reports.max().context("nothing was compiled")?;
    let calls = format!("has {layers} forward and {layers} backward calls");
    ensure!(step.contains(&calls), "expected that cuDNN's attention {calls}");
    Ok(step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_program_must_have_cudnn_in_both_passes() {
        let line = |mib, backward| {
            format!("a graph takes {mib} MiB of an H100: it has 2 forward and {backward} backward calls\n")
        };
        assert!(judge(&(line(9, 0) + &line(10, 2)), 2).unwrap().starts_with("10 MiB"));
        assert!(judge(&(line(9, 2) + &line(10, 0)), 2).is_err());
        assert!(judge(&(line(10, 2) + "`sort` falls back to the CPU"), 2).is_err());
        assert!(judge("", 0).is_err());
    }
}
