//! A CSV file of texts, with one label to a row.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::Table;
use super::cells::{self, Row, SAMPLE, shown};
use super::columns::{INDEX_NAMES, LABEL_NAMES, plain};
use super::csv::class_of;

const TEXT_NAMES: [&str; 3] = ["text", "sentence", "review"];
/// Spaces are no delimiter here, since texts are full of them.
const DELIMITERS: [u8; 4] = *b",;\t|";

/// The labelled texts of a [`Csv`](super::Csv) file.
#[derive(Clone, Debug, PartialEq)]
pub struct Texts {
    texts: Vec<String>,
    labels: Table<usize>,
}

impl Texts {
    /// Each text, and the index of its class. There is at least one.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (&str, usize)> {
        self.texts.iter().map(String::as_str).zip(self.labels.labels().iter().copied())
    }

    /// What the labels stand for: numbers by value, and then texts. There are up to 10,000.
    pub fn classes(&self) -> &[String] {
        self.labels.classes()
    }

    pub(super) fn parse(file: &str, text: Option<&str>, label: Option<&str>) -> Result<Self> {
        let (delimiter, header, label) = find_header(file, label)?;
        let text = find_text_column(&header, text, label)?;
        let (mut texts, mut labels, mut classes) = (Vec::new(), Vec::new(), HashMap::new());
        let mut rows = cells::rows(file, delimiter).skip_while(|row| row.line <= header.line).peekable();
        while let Some(Row { line, cells }) = rows.next() {
            let start = |cells: &csv::StringRecord| cells.position().map(|position| position.byte() as usize);
            let end = rows.peek().and_then(|next| start(&next.cells)).unwrap_or(file.len());
            ensure!(
                closes_its_quotes(&file[start(&cells).unwrap_or(end)..end], delimiter),
                "line {line} has a quote that is not closed where its cell ends; write a quote within a text as \"\""
            );
            let (found, width) = (cells.len(), header.cells.len());
            ensure!(
                found <= width,
                "line {line} has {found} cells, but the header has {width}; put a text that holds a {:?} in quotes",
                char::from(delimiter)
            );
            let cell = |column| cells.get(column).unwrap_or_default();
            ensure!(!cell(text).is_empty(), "line {line} has no text; fill it in or drop the row");
            texts.push(cell(text).to_owned());
            labels.push(class_of(cell(label), &mut classes).with_context(|| format!("line {line}"))?);
        }
        ensure!(!texts.is_empty(), "it has a header and no rows");
        let labels = Table::with_sorted_classes(Vec::new(), &labels, classes);
        tracing::info!("read {} texts, with {} classes", texts.len(), labels.classes().len());
        if let Some([one, other]) = look_alike(labels.classes()).map(|pair| pair.map(shown)) {
            tracing::warn!("the labels {one} and {other} are two classes; if they are one, spell them alike");
        }
        Ok(Self { texts, labels })
    }
}

/// Two classes that differ only in case, in the width of their letters or in a full stop.
fn look_alike(classes: &[String]) -> Option<[&str; 2]> {
    let mut seen = HashMap::new();
    classes.iter().map(String::as_str).find_map(|class| {
        let folded = class.trim_end_matches('.').nfkc().collect::<String>().to_lowercase();
        Some([seen.insert(folded, class)?, class])
    })
}

fn column(header: &Row, names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| header.cells.iter().position(|cell| plain(cell) == plain(name)))
}

/// The first row that has the labels' name under any delimiter: that delimiter, the row and the column.
fn find_header(file: &str, label: Option<&str>) -> Result<(u8, Row, usize)> {
    let names = label.map_or(LABEL_NAMES.to_vec(), |name| vec![name]);
    let under = |delimiter| {
        let rows = cells::rows(file, delimiter).take(SAMPLE).filter(|row| row.cells.len() > 1);
        rows.into_iter().find_map(|row| column(&row, &names).map(|column| (delimiter, row, column)))
    };
    DELIMITERS.into_iter().filter_map(under).min_by_key(|(_, row, _)| row.line).with_context(|| {
        let first = shown(file.trim_start().lines().next().unwrap_or_default());
        format!(
            "no column is headed `{}`, and its first line is {first}; add a header, or name the label column",
            names.join("` or `")
        )
    })
}

fn find_text_column(header: &Row, name: Option<&str>, label: usize) -> Result<usize> {
    let is_index = |column: usize| column == 0 && INDEX_NAMES.contains(&plain(&header.cells[0]).as_str());
    let others: Vec<_> =
        (0..header.cells.len()).filter(|&column| column != label && !is_index(column)).collect();
    let named = column(header, &name.map_or(TEXT_NAMES.to_vec(), |name| vec![name]));
    match (named.filter(|&column| column != label), name, &others[..]) {
        (Some(column), ..) | (None, None, &[column]) => Ok(column),
        _ => {
            let others: Vec<_> = others.iter().map(|&column| shown(&header.cells[column])).collect();
            bail!(
                "it has no column of texts headed `{}`; name one of {}",
                name.unwrap_or("text"),
                others.join(", ")
            )
        }
    }
}

/// Whether each quoted cell of a row ends at its closing quote. The reader accepts one that does not, and then
/// takes the following rows for a part of it.
fn closes_its_quotes(row: &str, delimiter: u8) -> bool {
    let is_end = |byte: &u8| *byte == delimiter || *byte == b'\n';
    let (mut bytes, mut is_at_start) = (row.bytes().peekable(), true);
    while let Some(byte) = bytes.next() {
        if is_at_start && byte == b'"' {
            loop {
                if !bytes.any(|byte| byte == b'"') {
                    return false;
                }
                if bytes.next_if_eq(&b'"').is_none() {
                    break;
                }
            }
            while bytes.next_if_eq(&b' ').is_some() {}
            if !bytes.peek().is_none_or(is_end) {
                return false;
            }
        }
        is_at_start = is_end(&byte);
    }
    true
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_that_are_probably_typing_errors_are_found() {
        for (other, is_alike) in [("POS", true), ("pos.", true), ("ｐｏｓ", true), ("pos+", false)] {
            let classes = ["neg", "pos", other].map(String::from);
            assert_eq!(super::look_alike(&classes), is_alike.then_some(["pos", other]));
        }
    }
}
