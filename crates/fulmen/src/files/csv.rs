//! A CSV file of features and one label to a row.

use std::path::Path;

use anyhow::{Result, ensure};

use super::classes::LABEL_HINT;
use super::features::{self, Features, Labels};
use super::settings::Settings;
use super::{Table, Texts, bytes, in_file, read_text, text};
use crate::Error;

/// A CSV file of up to 256 MiB, and the settings for reading it as a [`Table`] or as [`Texts`].
///
/// The delimiter (comma, semicolon, tab, bar or space), decimal commas and a header are detected. Blank
/// lines, titles above the table and a first column headed `id`, `index` or nothing are left out. A file
/// that can be read in two ways is refused, with the setting that decides it.
///
/// ```
/// use fulmen::files::Csv;
///
/// let pets = Csv::from_bytes("pets", b"class;name;cm;kg\ndog;Rex;40;9,5\ncat;Tom;25;4\n")?.ignore("name");
/// let kinds = pets.classification()?;
/// assert_eq!(kinds.classes(), ["cat", "dog"]);
/// assert_eq!(kinds.rows().next(), Some((&[40.0, 9.5][..], 1)));
///
/// let weights = pets.label("kg").ignore("class").regression()?;
/// assert_eq!(weights.rows().next(), Some((&[40.0][..], 9.5)));
/// # Ok::<(), fulmen::Error>(())
/// ```
#[doc(alias = "read_csv")]
#[must_use]
pub struct Csv {
    name: String,
    text: String,
    settings: Settings,
}

impl Csv {
    /// Reads the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let name = path.as_ref().display().to_string();
        Ok(Self { name, text: read_text(path)?, settings: Settings::default() })
    }

    /// Takes a file that is already in memory. Messages call it `name`.
    pub fn from_bytes(name: &str, file: &[u8]) -> Result<Self, Error> {
        let decode = || text::decode(name, bytes::take_all(&mut bytes::decompressed(file)?, text::LIMIT)?);
        Ok(Self {
            name: name.to_owned(),
            text: decode().map_err(in_file(name))?,
            settings: Settings::default(),
        })
    }

    /// Chooses the label column, by header or by number from 1. The default is the one headed `label`,
    /// `labels`, `class`, `target` or `category`, and otherwise the last.
    pub fn label(mut self, column: &str) -> Self {
        self.settings.label = Some(column.to_owned());
        self
    }

    /// Leaves out a column, such as one of names, by header or by number from 1.
    pub fn ignore(mut self, column: &str) -> Self {
        self.settings.ignored.push(column.to_owned());
        self
    }

    /// Says whether the first row is a header. Titles then need [`skip_rows`](Self::skip_rows).
    pub fn header(mut self, has_header: bool) -> Self {
        self.settings.header = Some(has_header);
        self
    }

    /// Sets the ASCII character between cells. A space stands for any run of spaces and tabs.
    #[doc(alias = "sep")]
    pub fn delimiter(mut self, delimiter: char) -> Self {
        self.settings.delimiter = Some(delimiter);
        self
    }

    /// Leaves out the file's first `count` lines, whatever they hold.
    #[doc(alias = "skiprows")]
    pub fn skip_rows(mut self, count: usize) -> Self {
        self.settings.skip_rows = count;
        self
    }

    /// Leaves out one line, such as a row of units or totals. Lines count from 1, as in messages.
    pub fn skip_line(mut self, line: usize) -> Self {
        self.settings.skip_lines.push(line);
        self
    }

    /// Names a text or a number that marks a missing value. The markers that are named replace `NA`, `N/A`,
    /// `#N/A`, `NaN` and `null`, and an empty cell is always missing.
    #[doc(alias = "na_values")]
    pub fn missing_value(mut self, marker: &str) -> Self {
        self.settings.missing_values.push(marker.trim().to_owned());
        self
    }

    /// Drops the rows that miss a feature, a text or a label, with a warning. By default they are refused.
    #[doc(alias = "dropna")]
    pub fn drop_missing(mut self, drops: bool) -> Self {
        self.settings.drop_missing = drops;
        self
    }

    /// The rows, with labels that are whole numbers or texts.
    pub fn classification(&self) -> Result<Table<usize>, Error> {
        let classify = || {
            let Features { values, classes, column, .. } = self.features(Labels::Classes)?;
            let (labels, classes) = classes.finish(&self.name)?;
            ensure!(classes.len() > 1, "every row has the same label in {column}; {LABEL_HINT}");
            tracing::info!("read {} rows, with {} classes in {column}", labels.len(), classes.len());
            Ok(Table::new(values, labels, classes))
        };
        classify().map_err(in_file(&self.name))
    }

    /// The rows, with labels that are any finite numbers.
    pub fn regression(&self) -> Result<Table<f32>, Error> {
        let Features { values, targets, column, .. } =
            self.features(Labels::Numbers).map_err(in_file(&self.name))?;
        tracing::info!("read {} rows, with their labels in {column}", targets.len());
        Ok(Table::new(values, targets, Vec::new()))
    }

    /// The texts in `column`, with their labels. The default is the column headed `text`, `sentence` or
    /// `review`, or else the only other one. Further columns are left out. Unless [`header`](Self::header) is
    /// set, the labels must have a header.
    pub fn texts(&self, column: Option<&str>) -> Result<Texts, Error> {
        Texts::read(&self.name, &self.text, column, &self.settings).map_err(in_file(&self.name))
    }

    fn features(&self, labels: Labels) -> anyhow::Result<Features> {
        features::read(&self.name, &self.text, &self.settings, labels)
    }
}
