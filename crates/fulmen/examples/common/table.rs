//! The flags that say how a CSV file is laid out.

use fulmen::Error;
use fulmen::files::Csv;
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TableArgs {
    /// Whether the CSV file's first row is a header [default: detected]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    header: Option<bool>,
    /// What parts its cells: a character, `tab`, or `space` for any run of spaces and tabs [default: detected]
    #[arg(long, value_name = "CHAR")]
    delimiter: Option<String>,
    /// How many lines to leave out at its top
    #[arg(long, value_name = "N")]
    skip_rows: Option<usize>,
    /// A line to leave out, by number from 1; give the flag once for each
    #[arg(long, value_name = "LINE")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    skip_line: Vec<usize>,
    /// What marks a missing value; give the flag once for each [default: NA, N/A, #N/A, NaN and null]
    #[arg(long, value_name = "TEXT", allow_negative_numbers = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    missing_value: Vec<String>,
    /// Drop the rows with a missing value, which are otherwise refused
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    drop_missing: Option<bool>,
}

impl TableArgs {
    pub(crate) fn apply(&self, file: Csv) -> Result<Csv, Error> {
        let file = self.header.into_iter().fold(file, Csv::header);
        let file =
            self.delimiter.as_deref().map(delimiter).transpose()?.into_iter().fold(file, Csv::delimiter);
        let file = self.skip_line.iter().copied().fold(file, Csv::skip_line);
        let file = self.missing_value.iter().map(String::as_str).fold(file, Csv::missing_value);
        Ok(file.skip_rows(self.skip_rows.unwrap_or(0)).drop_missing(self.drop_missing == Some(true)))
    }
}

fn delimiter(name: &str) -> Result<char, Error> {
    match name {
        "tab" | "\\t" => Ok('\t'),
        "space" => Ok(' '),
        _ => name.parse().map_err(|_| {
            Error::Config(format!("delimiter = `{name}` is not one character; give one, or `tab` or `space`"))
        }),
    }
}
