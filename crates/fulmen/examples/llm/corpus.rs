//! From a file to sequences of tokens, and batches of them.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use fulmen::files::{read_text, read_text_unchanged};
use fulmen::models::Tokenizer;
use fulmen::prelude::*;
use serde::Deserialize;

/// The target of a place that has no loss.
const IGNORED: i32 = -100;
/// The tokenizer needs about a hundred times a text's size.
const LARGEST_TEXT: usize = 64 << 20;

pub(crate) struct Batch {
    /// `[sequences, length]`, padded on the right, as are the `targets`.
    pub(crate) inputs: Tensor<2, Int>,
    pub(crate) targets: Tensor<2, Int>,
    /// The targets that are not ignored.
    pub(crate) count: usize,
}

/// Each token from `first_target` on is predicted from those before it.
#[derive(Clone)]
struct Sequence {
    tokens: Vec<u32>,
    first_target: usize,
}

#[derive(Deserialize)]
struct Record {
    text: Option<String>,
    prompt: Option<String>,
    completion: Option<String>,
}

/// At least one sequence.
pub(crate) struct Corpus(Vec<Sequence>);

impl Corpus {
    pub(crate) fn read(path: &Path, tokenizer: &Tokenizer, context: usize, end: Option<u32>) -> Result<Self> {
        let name = path.display().to_string();
        let lower = name.to_lowercase();
        let is_json =
            [".jsonl", ".ndjson", ".json"].iter().any(|it| lower.trim_end_matches(".gz").ends_with(it));
        let reader = Reader { tokenizer, context, end };
        let sequences = if is_json {
            reader.records(&name, &read_text(path)?)
        } else {
            reader.windows(&read_text_unchanged(path)?)
        };
        sequences.map(Self).context(name)
    }

    /// The first prompt, or the first few tokens.
    pub(crate) fn opening(&self) -> &[u32] {
        let Sequence { tokens, first_target } = &self.0[0];
        &tokens[..if *first_target > 1 { *first_target } else { tokens.len().min(8) }]
    }

    pub(crate) fn loader(self) -> DataLoader<Batch> {
        Source::items(self.0).collate(|sequences: Vec<Sequence>, device| {
            let length = sequences.iter().map(|sequence| sequence.tokens.len() - 1).max().unwrap_or(0);
            let (mut inputs, mut targets) = (Vec::new(), Vec::new());
            for Sequence { tokens, first_target } in &sequences {
                let end = inputs.len() + length;
                inputs.extend(tokens[..tokens.len() - 1].iter().map(|&token| token as i32));
                inputs.resize(end, 0);
                targets.resize(targets.len() + first_target - 1, IGNORED);
                targets.extend(tokens[*first_target..].iter().map(|&token| token as i32));
                targets.resize(end, IGNORED);
            }
            let count = targets.iter().filter(|&&target| target != IGNORED).count();
            let tensor =
                |values| Tensor::from_data(TensorData::new(values, [sequences.len(), length]), device);
            Batch { inputs: tensor(inputs), targets: tensor(targets), count }
        })
    }
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    context: usize,
    /// The token that ends a record, so that the model learns to stop.
    end: Option<u32>,
}

impl Reader<'_> {
    /// Whole windows, one after another. What is left at the end is dropped.
    fn windows(&self, text: &str) -> Result<Vec<Sequence>> {
        ensure!(
            text.len() <= LARGEST_TEXT,
            "it is above the limit of 64 MiB for one text; give it as JSON Lines"
        );
        let (tokens, context) = (self.tokenizer.encode(text)?, self.context);
        ensure!(
            tokens.len() > context,
            "it has {} tokens, and one window takes {}; give more text, or a smaller --context",
            tokens.len(),
            context + 1
        );
        let windows = tokens.windows(context + 1).step_by(context);
        Ok(windows.map(|window| Sequence { tokens: window.to_vec(), first_target: 1 }).collect())
    }

    fn records(&self, name: &str, text: &str) -> Result<Vec<Sequence>> {
        let (mut sequences, mut cut) = (Vec::new(), Vec::new());
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            if self.record(line, &mut sequences).with_context(|| format!("line {number}"))? {
                cut.push(number);
            }
        }
        if let Some(first) = cut.first() {
            let (count, context) = (cut.len(), self.context);
            tracing::warn!(
                "{name}: {count} completions, the first on line {first}, are cut to fit --context {context}"
            );
        }
        ensure!(!sequences.is_empty(), "it has no records; give a JSON object on each line");
        Ok(sequences)
    }

    /// Adds the line's sequences, and says whether a completion was cut.
    fn record(&self, line: &str, sequences: &mut Vec<Sequence>) -> Result<bool> {
        const FORM: &str = "each line must be a JSON object with `text`, or with `prompt` and `completion`";
        ensure!(line.trim_start().starts_with('{'), FORM);
        ensure!(line.len() <= LARGEST_TEXT, "it is above the limit of 64 MiB for one text; split it");
        let record = serde_json::from_str(line)
            .map_err(|cause| anyhow::anyhow!("{}; {FORM}", without_line(&cause)))?;
        let (start, completion) = match record {
            Record { text: Some(text), prompt: None, completion: None } => (text, None),
            Record { text: None, prompt: Some(prompt), completion: Some(completion) } => {
                (prompt, Some(completion))
            }
            _ => bail!(FORM),
        };
        let (mut tokens, _) = self.tokenizer.encode_with_special_tokens(&start, usize::MAX)?;
        let Some(completion) = completion else {
            tokens.extend(self.end.filter(|end| tokens.last() != Some(end)));
            let starts = (0..tokens.len().saturating_sub(1)).step_by(self.context);
            let window = |start: usize| tokens[start..].iter().take(self.context + 1).copied().collect();
            sequences.extend(starts.map(|start| Sequence { tokens: window(start), first_target: 1 }));
            return Ok(false);
        };
        let (prompt, context) = (tokens.len(), self.context);
        ensure!(
            prompt <= context,
            "its prompt has {prompt} tokens, which leaves none to learn; raise --context from {context}"
        );
        tokens.extend(self.tokenizer.encode(&completion)?.into_iter().chain(self.end));
        ensure!(tokens.len() > prompt.max(1), "its completion is empty; fill it in or drop the line");
        let is_cut = tokens.len() > context + 1;
        tokens.truncate(context + 1);
        sequences.push(Sequence { tokens, first_target: prompt.max(1) });
        Ok(is_cut)
    }
}

/// serde counts lines within the one that it was given.
fn without_line(cause: &serde_json::Error) -> String {
    cause.to_string().replace(" at line 1 column", " at column")
}
