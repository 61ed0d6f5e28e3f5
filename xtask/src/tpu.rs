//! `cargo xtask tpu-check`: has libtpu compile the examples' steps, on a machine that needs no TPU.

use std::fs;

use anyhow::{Context, Result};

use crate::optional::BUILD_LAZY;
use crate::shell::{self, Shell};
use crate::{programs, report, setup};

const BRIEFLY: &str = "--accelerator=xla --max-steps=3 --limit-val-batches=0 --enable-checkpointing=false \
                       --enable-logging=false --enable-progress-bar=false --enable-model-summary=false";

pub(crate) fn run(shell: &Shell, topologies: &[String]) -> Result<()> {
    report::environment(shell);
    setup::python(shell)?;
    setup::pjrt(shell)?;
    let libtpu = setup::wheels(shell, "libtpu")?.join("libtpu/libtpu.so");
    let words = [BUILD_LAZY, &["--bin=fulmen-tpu-check"]].concat();
    let [classify, transformer, check] =
        programs::build(shell, &words, ["classify", "transformer", "fulmen-tpu-check"])?;
    let runs = [
        ("mlp", &classify, "--model=mlp --dropout=0.1"),
        ("mlp-on-4-cores", &classify, "--model=mlp --devices=4"),
        ("cnn", &classify, "--model=cnn"),
        ("gpt", &transformer, "--model=gpt --data=LICENSE-APACHE"),
        ("gpt-in-bf16", &transformer, "--model=gpt --data=LICENSE-APACHE --precision=bf16-mixed"),
        ("fairscale", &transformer, "--model=fairscale --data=LICENSE-APACHE"),
    ];
    for (name, example, flags) in runs {
        println!("\n== {name}");
        let folder = check.with_file_name("tpu-check").join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder).with_context(|| format!("cannot clear {}", folder.display()))?;
        }
        let mut record = shell.command(&[&example.to_string_lossy()]);
        shell::run(
            record.args(flags.split(' ')).args(BRIEFLY.split_whitespace()).env("FULMEN_XLA_DUMP", &folder),
        )?;
        let mut compile = shell.command(&[&check.to_string_lossy()]);
        shell::run(compile.arg(&folder).args(topologies).env("TPU_LIBRARY_PATH", &libtpu))?;
    }
    Ok(())
}
