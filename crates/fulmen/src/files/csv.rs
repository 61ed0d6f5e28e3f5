//! A CSV file of features and one label to a row.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::cells::{self, Marks, Row, SAMPLE, number, shown, spelling};
use super::columns::{Choice, Columns};
use super::{Table, Texts, bytes, in_file, read_text, text};
use crate::Error;

const MOST_CLASSES: usize = 10_000;
const CHOOSE: &str =
    "if the labels are elsewhere, head their column `label` or choose it as the label column";

/// A CSV file of up to 256 MiB, on its way to a [`Table`] or to [`Texts`].
///
/// The delimiter (comma, semicolon, tab, bar or space), decimal commas and a header are detected. Blank
/// lines, titles above the table and a first column headed `id`, `index` or nothing are left out.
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
#[must_use]
pub struct Csv {
    name: String,
    text: String,
    choice: Choice,
}

impl Csv {
    /// Reads the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let name = path.as_ref().display().to_string();
        Ok(Self { name, text: read_text(path)?, choice: Choice::default() })
    }

    /// Takes a file that is already in memory. Messages call it `name`.
    pub fn from_bytes(name: &str, file: &[u8]) -> Result<Self, Error> {
        let decode = || text::decode(name, bytes::take_all(&mut bytes::decompressed(file)?, text::LIMIT)?);
        Ok(Self { name: name.to_owned(), text: decode().map_err(in_file(name))?, choice: Choice::default() })
    }

    /// Chooses the label column, by header or by number from 1. The default is the one headed `label`,
    /// `labels`, `class`, `target` or `category`, and otherwise the last.
    pub fn label(mut self, column: &str) -> Self {
        self.choice.label = Some(column.to_owned());
        self
    }

    /// Leaves out a column, such as one of names, by header or by number from 1.
    pub fn ignore(mut self, column: &str) -> Self {
        self.choice.ignored.push(column.to_owned());
        self
    }

    /// The rows, with labels that are whole numbers or texts.
    pub fn classification(&self) -> Result<Table<usize>, Error> {
        let mut classes = HashMap::new();
        let mut classify = || {
            let (features, labels, column) = self.rows(|cell, _| class_of(cell, &mut classes))?;
            ensure!(classes.len() > 1, "every row has the same label in {column}; {CHOOSE}");
            tracing::info!("read {} rows, with {} classes in {column}", labels.len(), classes.len());
            Ok((features, labels))
        };
        let (features, labels) = classify().map_err(in_file(&self.name))?;
        Ok(Table::with_sorted_classes(features, &labels, classes))
    }

    /// The rows, with labels that are any finite numbers.
    pub fn regression(&self) -> Result<Table<f32>, Error> {
        let (features, labels, column) = self.rows(|cell, value| value(cell)).map_err(in_file(&self.name))?;
        tracing::info!("read {} rows, with their labels in {column}", labels.len());
        Ok(Table::of_values(features, labels))
    }

    /// The texts under the header `column`, with their labels, which must have a header too. The default is the
    /// column headed `text`, `sentence` or `review`, or else the only other one. Further columns are left out.
    pub fn texts(&self, column: Option<&str>) -> Result<Texts, Error> {
        Texts::parse(&self.text, column, self.choice.label.as_deref()).map_err(in_file(&self.name))
    }

    /// All features, all labels, and the name of their column. `label` gets a cell, and the reader of numbers.
    fn rows<L>(
        &self,
        mut label: impl FnMut(&str, &mut dyn FnMut(&str) -> Result<f32>) -> Result<L>,
    ) -> Result<(Vec<f32>, Vec<L>, String)> {
        let text = &self.text;
        ensure!(!text.trim().is_empty(), "it is empty");
        let delimiter = cells::delimiter(text);
        let widest = cells::rows(text, delimiter).take(SAMPLE).map(|row| row.cells.len()).max().unwrap_or(0);
        let mut rows = cells::rows(text, delimiter).skip_while(|row| is_title(row, widest)).peekable();
        let first = rows.peek().filter(|_| widest > 1);
        let first =
            first.context("it has no rows of numbers and a label, parted by commas, semicolons or tabs")?;
        let columns = Columns::new(first, &self.choice)?;

        let (mut features, mut labels, mut marks) = (Vec::new(), Vec::new(), Marks::default());
        let mut last = None;
        for row in rows.skip(usize::from(columns.has_header())) {
            columns.check_width(&row)?;
            let Row { line, ref cells } = *last.insert(row);
            let place = |column| format!("line {line}, {}", columns.name(column));
            let mut value = |cell: &str| {
                marks.note(cell, line);
                let value = number(cell).map(|value| value as f32).filter(|value| value.is_finite());
                value.with_context(|| format!("expected a finite number, found {}", shown(cell)))
            };
            for &column in &columns.features {
                features.push(value(&cells[column]).with_context(|| place(column))?);
            }
            labels.push(label(&cells[columns.label], &mut value).with_context(|| place(columns.label))?);
        }
        marks.check(delimiter)?;
        ensure!(!labels.is_empty(), "it has a header and no rows");
        ensure!(!features.is_empty(), "it has labels and no column of features");
        if let Some(row) = last.filter(|row| is_total(row, &features, columns.features.len())) {
            bail!("line {} holds the totals of the rows above it; delete it", row.line);
        }
        Ok((features, labels, columns.name(columns.label)))
    }
}

/// A line of words that is too narrow to be the header, such as a comment or Excel's `sep=;`.
fn is_title(row: &Row, width: usize) -> bool {
    let filled = row.cells.iter().filter(|cell| !cell.is_empty());
    filled.clone().count() * 2 <= width && filled.filter_map(number).count() == 0
}

/// Whether the last row calls itself a total, and adds up a column. Either alone can happen to real data.
fn is_total(last: &Row, features: &[f32], width: usize) -> bool {
    let (above, own) = features.split_at(features.len() - width);
    let adds_up = |column: usize| {
        let sum: f64 = above.iter().skip(column).step_by(width).copied().map(f64::from).sum();
        (f64::from(own[column]) - sum).abs() < 1e-3 * sum.abs()
    };
    let says_so = |cell: &str| ["total", "sum"].iter().any(|word| cell.to_lowercase().contains(word));
    above.len() > width && last.cells.iter().any(says_so) && (0..width).any(adds_up)
}

/// The index of a cell's class, in the order in which `classes` were first seen.
pub(super) fn class_of(cell: &str, classes: &mut HashMap<String, usize>) -> Result<usize> {
    let next = classes.len();
    let class = *classes.entry(class_name(cell)?).or_insert(next);
    ensure!(classes.len() <= MOST_CLASSES, "more than {MOST_CLASSES} classes; {CHOOSE}");
    Ok(class)
}

/// `3`, `3.0` and `3,0` are one class, and so are texts that look the same.
fn class_name(cell: &str) -> Result<String> {
    let is_missing =
        ["", "na", "n/a", "#n/a", "nan", "null"].iter().any(|gap| cell.eq_ignore_ascii_case(gap));
    ensure!(!is_missing, "expected a label, found {}; fill it in or drop the row", shown(cell));
    ensure!(!cell.contains('\n'), "the label {} runs over several lines; close its quote", shown(cell));
    match number(cell) {
        Some(value) if value.fract() != 0.0 => {
            bail!("the label `{cell}` is a fraction, not a class; {CHOOSE}")
        }
        Some(value) => Ok((value + 0.0).to_string()),
        None => Ok(spelling(cell)),
    }
}
