//! A model's `tokenizer.json`, through Hugging Face's `tokenizers`.

use std::path::Path;

use anyhow::{Context, Error, Result, bail};
use tokenizers::{PostProcessor, TruncationDirection};

/// Turns text into a model's tokens and back. It never pads, and truncates only when it is asked to.
#[doc(alias = "AutoTokenizer")]
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocab_size: usize,
}

impl Tokenizer {
    pub(crate) fn open(file: &Path, vocab_size: usize) -> Result<Self> {
        let read = || {
            let mut inner = tokenizers::Tokenizer::from_file(file)?;
            inner.with_padding(None).with_truncation(None)?;
            Ok(Self { inner, vocab_size })
        };
        read().map_err(Error::from_boxed).with_context(|| format!("cannot read {}", file.display()))
    }

    /// The tokens of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(&self.inner.encode_fast(text, false).map_err(Error::from_boxed)?)
    }

    /// The tokens of `text` and the special tokens that the model expects, such as BERT's `[CLS]` and
    /// `[SEP]`. The text is truncated to at most `limit` tokens in all, and the flag says whether it was.
    pub fn encode_with_special_tokens(&self, text: &str, limit: usize) -> Result<(Vec<u32>, bool)> {
        let special = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        let Some(room @ 1..) = limit.checked_sub(special) else {
            bail!("{limit} tokens leave no room beside the {special} special ones; allow more")
        };
        let mut encoding = self.inner.encode_fast(text, false).map_err(Error::from_boxed)?;
        let is_cut = encoding.len() > room;
        encoding.truncate(room, 0, TruncationDirection::Right);
        encoding.take_overflowing();
        let encoding = self.inner.post_process(encoding, None, true).map_err(Error::from_boxed)?;
        Ok((self.checked(&encoding)?, is_cut))
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(Error::from_boxed)
    }

    fn checked(&self, encoding: &tokenizers::Encoding) -> Result<Vec<u32>> {
        if let Some(&id) = encoding.get_ids().iter().find(|&&id| id as usize >= self.vocab_size) {
            bail!(
                "the token {:?} has the id {id}, beyond the model's vocabulary of {}; use the tokenizer that \
                 the model was trained with",
                self.inner.id_to_token(id).unwrap_or_default(),
                self.vocab_size
            );
        }
        Ok(encoding.get_ids().to_vec())
    }
}
