//! What a table's first row says about its columns.

use anyhow::{Result, bail, ensure};

use super::cells::{Row, normalized, shown};
use super::header;
use super::numbers::number;
use super::settings::Settings;
use crate::internal::suggest;

pub(super) const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "category"];
/// What databases, R and pandas call a first column that only numbers the rows.
pub(super) const INDEX_NAMES: [&str; 4] = ["", "id", "index", "unnamed: 0"];

pub(super) struct Columns {
    line: usize,
    pub(super) width: usize,
    /// In lower case, and empty without a header.
    names: Vec<String>,
    pub(super) features: Vec<usize>,
    pub(super) label: usize,
    /// The header has a name for labels, or one that the caller gave.
    pub(super) is_named: bool,
}

impl Columns {
    pub(super) fn new(first: &Row, Settings { label, ignored, header, .. }: &Settings) -> Result<Self> {
        let width = first.cells.len();
        let mut names: Vec<_> = first.iter().filter(|_| *header != Some(false)).map(header_key).collect();
        let position = |name: &str| name.parse().ok().filter(|column| (1..=width).contains(column));
        let find = |name: &str| {
            let is_name = number(name).is_none() || (*header == Some(true) && position(name).is_none());
            let name = header_key(name);
            names.iter().position(|known| *known == name).filter(|_| is_name)
        };
        let usual_label = LABEL_NAMES.into_iter().find_map(find).filter(|_| label.is_none());
        let is_named = usual_label.is_some() || label.iter().chain(ignored).any(|name| find(name).is_some());
        let has_header = header.unwrap_or_else(|| is_named || header::looks_like_header(first));
        let locate = |name: &String| match find(name).or(position(name).map(|column: usize| column - 1)) {
            Some(column) => Ok(column),
            None if has_header && number(name).is_none() => {
                bail!("it has no column `{name}`; {}", suggest(name, first.iter()))
            }
            None => bail!(
                "it has no column `{name}`; give a number from 1 to {width}, or say with `header` and \
                 `skip_rows` where the names are"
            ),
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
        Ok(Self { line: first.line, width, names, features: kept, label, is_named })
    }

    pub(super) fn has_header(&self) -> bool {
        !self.names.is_empty()
    }

    /// A feature column with the same header as the labels, as a join of two tables leaves.
    pub(super) fn second_label(&self) -> Option<usize> {
        let name = self.names.get(self.label).filter(|name| !name.is_empty())?;
        self.features.iter().copied().find(|&column| self.names[column] == *name)
    }

    /// A row may lack ignored cells at its end, unless it is aligned with spaces: there, a missing cell may
    /// be in the middle and shift the others.
    pub(super) fn check_width(&self, row: &Row, delimiter: u8) -> Result<()> {
        let (line, width, first) = (row.line, self.width, self.line);
        let last_used = self.features.last().map_or(self.label, |&last| last.max(self.label));
        let needed = if delimiter == b' ' && row.raw.contains("  ") { width } else { last_used + 1 };
        let others = || {
            format!(
                "leave out what is no part of the table with `skip_rows` or `skip_line`, or set `delimiter` if \
                 it is not {:?}",
                char::from(delimiter)
            )
        };
        ensure!(
            row.written >= needed,
            "line {line} has {} cells, but line {first} has {width}; fill in {} or ignore the column, {}",
            row.written,
            self.name(needed - 1),
            others()
        );
        ensure!(
            row.cells.len() <= width,
            "line {line} has {} cells, but line {first} has {width}; correct one of them, {}",
            row.cells.len(),
            others()
        );
        Ok(())
    }

    /// Whether these cells would be a valid row.
    pub(super) fn fit(&self, cells: &[&str]) -> bool {
        cells.len() == self.width && self.features.iter().all(|&column| number(cells[column]).is_some())
    }

    pub(super) fn name(&self, column: usize) -> String {
        let header = self.names.get(column).map(|name| format!(" ({})", shown(name)));
        format!("column {}{}", column + 1, header.unwrap_or_default())
    }
}

/// A header in the form that is used to compare names. The parser leaves quotes that follow a space.
pub(super) fn header_key(name: &str) -> String {
    normalized(name.trim_matches(['#', ' ', '"', '\''])).to_lowercase()
}
