//! What happens around the compilation of any module.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

/// The variable that names a folder for the text of every program that is compiled.
const DUMP_VARIABLE: &str = "FULMEN_XLA_DUMP";

pub(crate) fn compile<T>(module: &str, compile: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    if let Some(folder) = std::env::var_os(DUMP_VARIABLE) {
        dump(module, folder.as_ref())
            .with_context(|| format!("cannot write to {DUMP_VARIABLE}={}", folder.display()))?;
    }
    compile(module).map_err(|error| quote_line(error, module))
}

/// Adds the line that an error points to. XLA gives only a position, such as `-:9:12`, in generated text.
fn quote_line(error: anyhow::Error, module: &str) -> anyhow::Error {
    let number =
        error.to_string().split_once("-:").and_then(|(_, rest)| rest.split(':').next()?.parse().ok());
    match number.and_then(|number: usize| module.lines().nth(number.checked_sub(1)?)) {
        Some(line) => error.context(format!("at `{:.300}`", line.trim())),
        None => error,
    }
}

fn dump(module: &str, folder: &Path) -> std::io::Result<()> {
    static DUMPED: AtomicUsize = AtomicUsize::new(0);
    fs::create_dir_all(folder)?;
    fs::write(folder.join(format!("{:03}.mlir", DUMPED.fetch_add(1, Ordering::Relaxed))), module)
}
