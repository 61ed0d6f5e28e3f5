//! What a table's first row says about its columns.

use anyhow::{Result, bail, ensure};

use super::cells::{Row, number, shown, spelling};
use crate::internal::suggest;

pub(super) const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "category"];
/// What databases, R and pandas call a first column that only numbers the rows.
pub(super) const INDEX_NAMES: [&str; 4] = ["", "id", "index", "unnamed: 0"];

/// The columns that a caller has named, by header or by number.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) label: Option<String>,
    pub(super) ignored: Vec<String>,
}

pub(super) struct Columns {
    line: usize,
    width: usize,
    /// In lower case, and empty without a header.
    names: Vec<String>,
    pub(super) features: Vec<usize>,
    pub(super) label: usize,
}

impl Columns {
    pub(super) fn new(first: &Row, Choice { label, ignored }: &Choice) -> Result<Self> {
        let width = first.cells.len();
        let mut names: Vec<_> = first.cells.iter().map(plain).collect();
        let find = |name: &str| {
            names.iter().position(|known| *known == plain(name)).filter(|_| number(name).is_none())
        };
        let usual_label = LABEL_NAMES.into_iter().find_map(find).filter(|_| label.is_none());
        let is_named = label.iter().chain(ignored).any(|name| find(name).is_some());
        let has_header = is_named || usual_label.is_some() || is_header(first);
        let locate = |name: &String| match (find(name), name.parse::<usize>()) {
            (Some(column), _) => Ok(column),
            (None, Ok(column)) if (1..=width).contains(&column) => Ok(column - 1),
            (None, Err(_)) if has_header => {
                bail!("it has no column `{name}`; {}", suggest(name, &first.cells))
            }
            (None, _) => bail!("it has no column `{name}`; give a number from 1 to {width}"),
        };

        let ignored = ignored.iter().map(locate).collect::<Result<Vec<_>>>()?;
        let mut kept: Vec<_> = (0..width).filter(|column| !ignored.contains(column)).collect();
        let usual_label = usual_label.filter(|column| kept.contains(column)).or(kept.last().copied());
        let label = label.as_ref().map(locate).transpose()?.or(usual_label);
        let Some(label) = label.filter(|column| kept.contains(column)) else {
            bail!("its label column is ignored; keep it, or choose another")
        };
        let has_index = has_header && INDEX_NAMES.contains(&names[0].as_str());
        kept.retain(|&column| column != label && !(column == 0 && has_index));
        names.retain(|_| has_header);
        Ok(Self { line: first.line, width, names, features: kept, label })
    }

    pub(super) fn has_header(&self) -> bool {
        !self.names.is_empty()
    }

    /// Ignored cells at a row's end may be empty.
    pub(super) fn check_width(&self, Row { line, cells }: &Row) -> Result<()> {
        let (found, width) = (cells.len(), self.width);
        let needed = self.features.last().map_or(self.label, |&last| last.max(self.label)) + 1;
        let fits = (needed..=width).contains(&found);
        ensure!(fits, "line {line} has {found} cells, but line {} has {width}", self.line);
        Ok(())
    }

    pub(super) fn name(&self, column: usize) -> String {
        let header = self.names.get(column).map(|name| format!(" ({})", shown(name)));
        format!("column {}{}", column + 1, header.unwrap_or_default())
    }
}

/// A header as it is compared.
pub(super) fn plain(name: &str) -> String {
    spelling(name.trim_matches(['#', ' '])).to_lowercase()
}

/// A row with a number in it is data, unless it counts the columns as pandas' default header does.
fn is_header(row: &Row) -> bool {
    const CONVINCING: usize = 8;
    let numbers: Vec<_> = row.cells.iter().filter_map(number).collect();
    let counts = numbers.iter().enumerate().all(|(index, &number)| number == index as f64);
    numbers.is_empty() || (counts && numbers.len() >= CONVINCING)
}
