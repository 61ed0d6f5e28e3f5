//! A CSV file of numeric features and one class label to a row.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::cells::{self, Marks, Row, SAMPLE, number};
use super::{bytes, in_file, read_text, text};
use crate::{Error, suggest};

const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "category"];
/// What databases, R and pandas call a first column that only numbers the rows.
const INDEX_NAMES: [&str; 4] = ["", "id", "index", "unnamed: 0"];
const MOST_CLASSES: usize = 10_000;

/// Labelled rows of numbers, from a CSV file of up to 256 MiB.
///
/// The delimiter (comma, semicolon, tab, bar or space), decimal commas and a header are detected. Blank
/// lines, titles above the table and a first column headed `id`, `index` or nothing are left out.
///
/// The label is in the column that the caller names, by header or by number from 1. The default is
/// the one headed `label`, `labels`, `class`, `target` or `category`, and otherwise the last.
///
/// ```
/// let table = fulmen::files::Table::parse("pets", b"class;kg\ndog;9,5\ncat;4\n", None)?;
/// assert_eq!(table.classes(), ["cat", "dog"]);
/// assert_eq!(table.rows().next(), Some((&[9.5][..], 1)));
/// # Ok::<(), fulmen::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    features: Vec<f32>,
    labels: Vec<usize>,
    classes: Vec<String>,
}

impl Table {
    /// Reads the file at `path`.
    pub fn read(path: impl AsRef<Path>, label_column: Option<&str>) -> Result<Self, Error> {
        Self::from_text(&read_text(&path)?, label_column).map_err(in_file(path.as_ref().display()))
    }

    /// Reads a file that is already in memory. Messages call it `name`.
    pub fn parse(name: &str, file: &[u8], label_column: Option<&str>) -> Result<Self, Error> {
        let parse = || {
            let bytes = bytes::take_all(&mut bytes::decompressed(file)?, text::LIMIT)?;
            Self::from_text(&text::decode(name, bytes)?, label_column)
        };
        parse().map_err(in_file(name))
    }

    /// Features in a row; at least 1.
    pub fn width(&self) -> usize {
        self.features.len() / self.labels.len()
    }

    /// The distinct labels: numbers by value, and then texts. There are 2 to 10,000.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Each row's features, and its index in [`classes`](Self::classes).
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (&[f32], usize)> {
        self.features.chunks(self.width()).zip(self.labels.iter().copied())
    }

    fn from_text(text: &str, label_column: Option<&str>) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        let delimiter = cells::delimiter(text);
        let widest = cells::rows(text, delimiter).take(SAMPLE).map(|row| row.cells.len()).max().unwrap_or(0);
        let mut rows = cells::rows(text, delimiter).skip_while(|row| is_title(row, widest)).peekable();
        let first = rows.peek().filter(|_| widest > 1);
        let first =
            first.context("it has no rows of numbers and a label, parted by commas, semicolons or tabs")?;
        let columns = Columns::new(first, label_column)?;

        let (mut features, mut labels) = (Vec::new(), Vec::new());
        let (mut classes, mut marks) = (HashMap::new(), Marks::default());
        for Row { line, cells } in rows.skip(usize::from(columns.has_header())) {
            let (found, width) = (cells.len(), columns.width);
            ensure!(found == width, "line {line} has {found} cells, but line {} has {width}", columns.line);
            for (column, cell) in cells.iter().enumerate().filter(|&(column, _)| columns.is_feature(column)) {
                let value = number(cell).map(|value| value as f32).filter(|value| value.is_finite());
                features.push(value.with_context(|| {
                    format!(
                        "line {line}, {}: expected a finite number, found {}",
                        columns.name(column),
                        shown(cell)
                    )
                })?);
                marks.note(cell, line);
            }
            let place = || format!("line {line}, {}", columns.name(columns.label));
            let next = classes.len();
            labels
                .push(*classes.entry(class_name(&cells[columns.label]).with_context(place)?).or_insert(next));
            ensure!(classes.len() <= MOST_CLASSES, "{}: more than {MOST_CLASSES} classes; {CHOOSE}", place());
        }
        marks.check(delimiter)?;
        ensure!(!labels.is_empty(), "it has a header and no rows");
        ensure!(!features.is_empty(), "it has labels and no column of features");
        ensure!(
            classes.len() > 1,
            "every row has the same label in {}; {CHOOSE}",
            columns.name(columns.label)
        );
        let (rows, label) = (labels.len(), columns.name(columns.label));
        tracing::info!("read {rows} rows, with {} classes in {label}", classes.len());
        Ok(Self::with_sorted_classes(features, &labels, classes))
    }

    /// A class's index must not depend on the order of the rows.
    fn with_sorted_classes(features: Vec<f32>, labels: &[usize], classes: HashMap<String, usize>) -> Self {
        let mut classes: Vec<_> = classes.into_iter().collect();
        classes.sort_by_cached_key(|(name, _)| name.parse::<i64>().map_err(|_| name.clone()));
        let mut sorted = vec![0; classes.len()];
        classes.iter().enumerate().for_each(|(index, &(_, seen))| sorted[seen] = index);
        Self {
            features,
            labels: labels.iter().map(|&seen| sorted[seen]).collect(),
            classes: classes.into_iter().map(|(name, _)| name).collect(),
        }
    }
}

const CHOOSE: &str =
    "if the labels are elsewhere, head their column `label` or choose it as the label column";

/// What the table's first row says about its columns.
struct Columns {
    line: usize,
    width: usize,
    /// In lower case, and empty without a header.
    names: Vec<String>,
    label: usize,
}

impl Columns {
    fn new(first: &Row, wanted: Option<&str>) -> Result<Self> {
        let width = first.cells.len();
        let mut names: Vec<_> =
            first.cells.iter().map(|name| name.trim_matches(['#', ' ']).to_lowercase()).collect();
        let find = |name: &str| names.iter().position(|known| *known == name.to_lowercase());
        let named = match wanted {
            Some(name) => find(name).filter(|_| number(name).is_none()),
            None => LABEL_NAMES.into_iter().find_map(find),
        };
        let has_header = named.is_some() || is_header(first);
        let label = match (named, wanted.map(|name| (name, name.parse::<usize>()))) {
            (Some(column), _) => column,
            (None, None) => width - 1,
            (None, Some((_, Ok(column)))) if (1..=width).contains(&column) => column - 1,
            (None, Some((name, Err(_)))) if has_header => {
                bail!("it has no column `{name}`; {}", suggest(name, &first.cells))
            }
            (None, Some((name, _))) => bail!("it has no column `{name}`; give a number from 1 to {width}"),
        };
        names.retain(|_| has_header);
        Ok(Self { line: first.line, width, names, label })
    }

    fn has_header(&self) -> bool {
        !self.names.is_empty()
    }

    fn is_feature(&self, column: usize) -> bool {
        let is_index =
            column == 0 && self.names.first().is_some_and(|name| INDEX_NAMES.contains(&name.as_str()));
        column != self.label && !is_index
    }

    fn name(&self, column: usize) -> String {
        let header = self.names.get(column).map(|name| format!(" ({})", shown(name)));
        format!("column {}{}", column + 1, header.unwrap_or_default())
    }
}

/// A line of words that is too narrow to be the header, such as a comment or Excel's `sep=;`.
fn is_title(row: &Row, width: usize) -> bool {
    let filled = row.cells.iter().filter(|cell| !cell.is_empty());
    filled.clone().count() * 2 <= width && filled.filter_map(number).count() == 0
}

/// A row with a number in it is data, unless it counts the columns as pandas' default header does.
fn is_header(row: &Row) -> bool {
    const CONVINCING: usize = 8;
    let numbers: Vec<_> = row.cells.iter().filter_map(number).collect();
    let counts = numbers.iter().enumerate().all(|(index, &number)| number == index as f64);
    numbers.is_empty() || (counts && numbers.len() >= CONVINCING)
}

/// `3`, `3.0` and `3,0` are one class, and so are texts that differ only in their kind of space.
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
        None => Ok(cell.split_whitespace().collect::<Vec<_>>().join(" ")),
    }
}

/// A cell for a message: short, and with no control characters.
fn shown(cell: &str) -> String {
    const MOST: usize = 40;
    match cell.char_indices().nth(MOST) {
        _ if cell.is_empty() => "nothing".to_owned(),
        Some((end, _)) => format!("`{}…`", cell[..end].escape_debug()),
        None => format!("`{}`", cell.escape_debug()),
    }
}
