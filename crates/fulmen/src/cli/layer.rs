//! One source of settings: a configuration file, or the flags.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::flags::{long_name, plain};
use crate::Error;
use crate::files::read_text_within;
use crate::internal::suggest;

const MOST_BYTES: u64 = 1 << 20;

#[derive(Clone, Default)]
pub(super) struct ConfigLayer {
    /// `None` for the flags.
    file: Option<PathBuf>,
    values: Table,
}

impl ConfigLayer {
    pub(super) fn of_flags(values: Table) -> Self {
        Self { file: None, values }
    }

    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text_within(path, MOST_BYTES).map_err(|error| Error::Config(error.to_string()))?;
        let mut values: Table = text.parse().map_err(|error| not_toml(path, &text, &error))?;
        // Without quotes, `max_time = 01:30:00` is one of TOML's own times.
        for (_, value) in values.iter_mut().filter(|(_, value)| value.is_datetime()) {
            *value = value.to_string().into();
        }
        Ok(Self { file: Some(path.to_owned()), values })
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    pub(super) fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        let mut part = self.clone();
        part.values.retain(|key, _| keep(key));
        part
    }

    pub(super) fn require_known(&self, known: &[&str]) -> Result<(), Error> {
        let Some((key, value)) = self.values.iter().find(|(key, _)| !known.contains(&key.as_str())) else {
            return Ok(());
        };
        let key = key.escape_debug().to_string();
        Err(self.refusal(&match value {
            Value::Table(_) => format!("unknown section `[{key}]`; put every key at the top level"),
            _ => format!("unknown key `{key}`; {}", suggest(&key.to_lowercase(), known.iter().copied())),
        }))
    }

    /// Sets these values in `base`, one at a time so that a bad one can be named.
    pub(super) fn apply_to<T: Serialize + DeserializeOwned>(&self, mut base: T) -> Result<T, Error> {
        let mut table = to_table(&base)?;
        for (key, value) in &self.values {
            table.insert(key.clone(), value.clone());
            base = table.clone().try_into().map_err(|error| {
                let setting = match self.file {
                    Some(_) => format!("{key} = {value}"),
                    None => format!("--{} {}", long_name(key), plain(value)),
                };
                self.refusal(&format!("{setting}: {}", in_plain_words(error.message())))
            })?;
        }
        Ok(base)
    }

    /// Adds this file's name to a configuration error that quotes one of the file's keys with its value.
    pub(super) fn name_file_in(&self, error: Error) -> Error {
        let is_quoted = |message: &str| {
            self.values.iter().any(|(key, value)| {
                let value = plain(value);
                let forms =
                    [format!("{key} = {value} "), format!("{key} = `{value}`"), format!("{key} `{value}`")];
                forms.iter().any(|form| message.contains(form))
            })
        };
        match error {
            Error::Config(message) if is_quoted(&message) => self.refusal(&message),
            other => other,
        }
    }

    fn refusal(&self, message: &str) -> Error {
        let file = self.file.as_ref().map(|file| format!("{}: ", file.display()));
        Error::Config(file.unwrap_or_default() + message)
    }
}

pub(super) fn to_table(values: &impl Serialize) -> Result<Table, Error> {
    Table::try_from(values)
        .map_err(|cause| Error::Config(format!("the options cannot be written as TOML: {cause}")))
}

fn not_toml(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let index = before.matches('\n').count();
    let line: String = text.lines().nth(index).unwrap_or_default().trim().chars().take(80).collect();
    // A no-break space, as text from a web page has, would look like the space that it should be.
    let line = line.replace(char::is_control, " ").replace('\u{a0}', "<no-break space>");
    Error::Config(format!(
        "{}, line {}: `{line}` is not TOML: {}",
        path.display(),
        index + 1,
        error.message()
    ))
}

/// serde names Rust's types, which mean little at a command line.
fn in_plain_words(message: &str) -> String {
    let expected = match message.rsplit_once(", expected ") {
        Some((_, "u8" | "u16" | "u32" | "u64" | "usize")) => "a whole number, 0 or more and not too large",
        Some((_, "f32" | "f64")) => "a number",
        Some((_, "a boolean")) => "`true` or `false`",
        Some((_, "string only")) => "a name in quotes",
        Some((_, other)) => other,
        None => return message.to_owned(),
    };
    format!("expected {expected}")
}
