//! A made-up text of WikiText-2's vocabulary size, so that the benchmark downloads nothing.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const WORDS: u64 = 12_000;
const LINES: u64 = 4000;
const WORDS_IN_LINE: usize = 20;

pub(super) fn write_beside(program: &Path) -> Result<PathBuf> {
    let path = program.with_file_name("made-up-text.txt");
    fs::write(&path, text()).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// Word frequencies fall off as in a language, and half the time a word has its one usual successor. So the
/// loss falls a long way only if the model learns from its input.
fn text() -> String {
    // Knuth's linear congruential generator, as a number below 1.
    let mut state = 1_u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 11) as f64 / (1_u64 << 53) as f64
    };
    let mut text = String::new();
    for line in 0..LINES {
        // Every word appears, within the nine tenths that are trained on.
        let mut words: Vec<_> = (0..4).map(|nth| (4 * line + nth) % WORDS).collect();
        while words.len() < WORDS_IN_LINE {
            let successor = (words[words.len() - 1] * 7 + 3) % 100;
            words.push(if uniform() < 0.5 { successor } else { (WORDS as f64).powf(uniform()) as u64 - 1 });
        }
        text.extend(words.iter().map(|word| format!("w{word} ")));
        text.push('\n');
    }
    text
}
