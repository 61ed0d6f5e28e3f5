//! From a text file to batches of token windows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use anyhow::ensure;
use fulmen::prelude::*;

/// The logits grow with the vocabulary, so rarer words are unknown.
const MOST_WORDS: usize = 50_000;
const UNKNOWN: &str = "<unk>";
const END_OF_LINE: &str = "<eos>";

/// The file's lines, without blank ones and trailing spaces, which depend on who saved it.
pub(crate) fn read(path: &Path) -> Result<String> {
    let text = fulmen::files::read_text(path)?;
    let lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
    let text: String = lines.flat_map(|line| [line, "\n"]).collect();
    ensure!(!text.is_empty(), "{}: it is empty", path.display());
    Ok(text)
}

pub(crate) enum Vocabulary {
    Bytes,
    /// Lower-case words, with the unknown word first.
    Words(Vec<String>),
}

impl Vocabulary {
    pub(crate) fn words_of(text: &str) -> Self {
        let text = text.to_lowercase();
        let mut counts = HashMap::<_, usize>::new();
        words(&text).filter(|&word| word != UNKNOWN).for_each(|word| *counts.entry(word).or_default() += 1);
        let mut ranked: Vec<_> = counts.into_iter().map(|(word, count)| (Reverse(count), word)).collect();
        ranked.sort_unstable();
        let known = [UNKNOWN].into_iter().chain(ranked.into_iter().map(|(_, word)| word));
        Self::Words(known.take(MOST_WORDS).map(str::to_owned).collect())
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Bytes => 256,
            Self::Words(known) => known.len(),
        }
    }

    pub(crate) fn encode(&self, text: &str) -> Vec<u16> {
        let Self::Words(known) = self else { return text.bytes().map(u16::from).collect() };
        let ids: HashMap<_, _> = known.iter().map(String::as_str).zip(0..).collect();
        words(&text.to_lowercase()).map(|word| ids.get(word).copied().unwrap_or(0)).collect()
    }

    pub(crate) fn decode(&self, tokens: impl Iterator<Item = u32>) -> String {
        match self {
            Self::Bytes => String::from_utf8_lossy(&tokens.map(|byte| byte as u8).collect::<Vec<_>>()).into(),
            Self::Words(known) => tokens.map(|id| known[id as usize].as_str()).collect::<Vec<_>>().join(" "),
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split_whitespace().chain([END_OF_LINE]))
}

pub(crate) struct Batch {
    /// `[windows, context]`. The text's last window is padded.
    pub(crate) inputs: Tensor<2, Int>,
    /// The successor of each input that is not padding.
    pub(crate) targets: Tensor<1, Int>,
    /// The places of those inputs, if there is padding.
    pub(crate) unpadded: Option<Tensor<1, Int>>,
    pub(crate) lengths: Vec<usize>,
    /// The words among the targets; for bytes, the spaces and line ends.
    pub(crate) words: usize,
}

/// Cuts at least two `tokens` into windows in which each but the first is a target once.
pub(crate) fn windows(tokens: Vec<u16>, context: usize, vocabulary: &Vocabulary) -> DataLoader<Batch> {
    let words_ended_by: fn(&i32) -> usize = match vocabulary {
        Vocabulary::Bytes => |&byte| usize::from((byte as u8).is_ascii_whitespace()),
        Vocabulary::Words(_) => |_| 1,
    };
    let count = (tokens.len() - 1).div_ceil(context);
    let window = move |index: usize| {
        Ok(tokens[index * context..].iter().take(context + 1).map(|&token| i32::from(token)).collect())
    };
    Source::from_fn(count, window).collate(move |windows: Vec<Vec<i32>>, device| {
        let lengths: Vec<_> = windows.iter().map(|window| window.len() - 1).collect();
        let (mut inputs, mut targets, mut places) = (Vec::new(), Vec::<i32>::new(), Vec::new());
        for (window, &length) in windows.iter().zip(&lengths) {
            let start = inputs.len();
            places.extend((start..start + length).map(|place| place as i32));
            targets.extend(&window[1..]);
            inputs.extend(&window[..length]);
            inputs.resize(start + context, 0);
        }
        Batch {
            unpadded: (places.len() < inputs.len()).then(|| Tensor::from_data(&places[..], device)),
            inputs: Tensor::from_data(TensorData::new(inputs, [windows.len(), context]), device),
            targets: Tensor::from_data(&targets[..], device),
            lengths,
            words: targets.iter().map(words_ended_by).sum(),
        }
    })
}
