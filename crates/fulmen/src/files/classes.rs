//! Groups labels into classes.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::cells::{normalized, shown};
use super::numbers::{may_be_grouped, number};

const MOST_CLASSES: usize = 10_000;
pub(super) const LABEL_HINT: &str =
    "if the labels are elsewhere, head their column `label` or choose it as the label column";

struct Class {
    label: Label,
    /// Where it first appears.
    line: usize,
    rows: usize,
}

struct Label {
    /// The same for labels that are surely one class: `3`, `3.0` and `3,0`, or texts that look the same.
    key: String,
    /// The whole number that it may stand for, in plain digits.
    value: Option<String>,
    /// `1.000` may also be a thousand, and `1E2` a code.
    is_ambiguous: bool,
}

impl Label {
    fn new(cell: &str, delimiter: u8) -> Result<Self> {
        let is_grouped = may_be_grouped(cell, ',');
        let Some(parsed) = number(cell).filter(|_| !(is_grouped && delimiter == b',')) else {
            ensure!(
                !cell.contains('\n'),
                "the label {} runs over several lines; close its quote",
                shown(cell)
            );
            return Ok(Self { key: normalized(cell), value: None, is_ambiguous: false });
        };
        ensure!(parsed.fract() == 0.0, "the label `{cell}` is a fraction, not a class; {LABEL_HINT}");
        if cell.contains(['e', 'E']) {
            let (value, is_ambiguous) = ((parsed + 0.0).to_string(), !cell.contains(['.', ',']));
            let key = if is_ambiguous { cell.to_owned() } else { value.clone() };
            return Ok(Self { key, value: Some(value), is_ambiguous });
        }
        // The value comes from the digits, since an f64 tells whole numbers apart only up to 2^53.
        let digits = cell.trim_start_matches(['+', '-', '−']).split(['.', ',']).next().unwrap_or_default();
        let sign = if parsed < 0.0 { "-" } else { "" };
        let value = format!("{sign}{:0>1}", digits.trim_start_matches('0'));
        let is_ambiguous = is_grouped || may_be_grouped(cell, '.');
        let key = if is_ambiguous { cell.to_owned() } else { format!("{sign}{digits:0>1}") };
        Ok(Self { key, value: Some(value), is_ambiguous })
    }
}

/// The labels of a file's rows, as they are read.
pub(super) struct Classes {
    delimiter: u8,
    /// In the order of their first rows.
    seen: Vec<Class>,
    by_key: HashMap<String, usize>,
    labels: Vec<usize>,
}

impl Classes {
    pub(super) fn new(delimiter: u8) -> Self {
        Self { delimiter, seen: Vec::new(), by_key: HashMap::new(), labels: Vec::new() }
    }

    pub(super) fn push(&mut self, cell: &str, line: usize) -> Result<()> {
        let label = Label::new(cell, self.delimiter)?;
        let index = *self.by_key.entry(label.key.clone()).or_insert(self.seen.len());
        if index == self.seen.len() {
            ensure!(index < MOST_CLASSES, "more than {MOST_CLASSES} classes; {LABEL_HINT}");
            self.seen.push(Class { label, line, rows: 0 });
        }
        self.seen[index].rows += 1;
        self.labels.push(index);
        Ok(())
    }

    pub(super) fn contains(&self, cell: &str) -> bool {
        Label::new(cell, self.delimiter).is_ok_and(|label| self.by_key.contains_key(&label.key))
    }

    /// Whether the first row is the only one of its class, in a file whose classes average two rows or more.
    pub(super) fn is_first_alone(&self) -> bool {
        self.seen.first().is_some_and(|first| self.is_alone(first))
    }

    /// Whether the first row's label is the only text, above several numbers.
    pub(super) fn is_first_the_only_text(&self) -> bool {
        let is_number = |class: &Class| class.label.value.is_some();
        matches!(&self.seen[..], [first, rest @ ..]
            if first.rows == 1 && !is_number(first) && rest.len() > 1 && rest.iter().all(is_number))
    }

    fn is_alone(&self, class: &Class) -> bool {
        class.rows == 1 && self.labels.len() >= 2 * self.seen.len()
    }

    /// Each row's class, and the classes' names. Those are sorted, so the rows' order changes no index.
    pub(super) fn finish(self, file: &str) -> Result<(Vec<usize>, Vec<String>)> {
        let names = self.names()?;
        let mut order: Vec<_> = (0..names.len()).collect();
        order.sort_by_key(|&seen| (names[seen].parse::<i64>().map_err(drop), names[seen]));
        let mut index_of = vec![0; order.len()];
        order.iter().enumerate().for_each(|(index, &seen)| index_of[seen] = index);

        if let Some([one, other]) = self.look_alike(&order).map(|pair| pair.map(|seen| shown(names[seen]))) {
            tracing::warn!(
                "{file}: the labels {one} and {other} are two classes; if they are one, spell them alike"
            );
        }
        if let Some(seen) = self.seen.iter().position(|class| self.is_alone(class)) {
            tracing::warn!(
                "{file}: line {} is the only row of the class {}; if that is no class, correct the line or leave \
                 it out with `skip_line`",
                self.seen[seen].line,
                shown(names[seen])
            );
        }
        let labels = self.labels.iter().map(|&seen| index_of[seen]).collect();
        Ok((labels, order.into_iter().map(|seen| names[seen].to_owned()).collect()))
    }

    /// A number is named by its value, unless another class has that value too.
    fn names(&self) -> Result<Vec<&str>> {
        let mut names: Vec<_> = self.seen.iter().map(|class| class.label.key.as_str()).collect();
        let mut first_with = HashMap::new();
        for (index, Class { label, line, .. }) in self.seen.iter().enumerate() {
            let Some(value) = &label.value else { continue };
            let first = *first_with.entry(value).or_insert(index);
            let other = &self.seen[first];
            if first == index {
                names[index] = value;
            } else if label.is_ambiguous || other.label.is_ambiguous {
                bail!(
                    "the labels {} on line {} and {} on line {line} may be one class or two; spell them alike, or \
                     so that they are not the same number",
                    shown(&other.label.key),
                    other.line,
                    shown(&label.key)
                );
            } else {
                names[first] = &other.label.key;
            }
        }
        Ok(names)
    }

    /// Two classes that differ only in case, in the width of letters, in leading zeros or in punctuation.
    fn look_alike(&self, order: &[usize]) -> Option<[usize; 2]> {
        let mut folded = HashMap::new();
        order.iter().find_map(|&seen| {
            let Label { key, value, .. } = &self.seen[seen].label;
            let letters = value.as_ref().unwrap_or(key).trim_end_matches('.').nfkc();
            let letters: String = letters.filter(|letter| ![',', '"'].contains(letter)).collect();
            Some([folded.insert(letters.to_lowercase(), seen)?, seen])
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_that_are_probably_typing_errors_are_found() {
        for (other, is_alike) in [("POS", true), ("pos.", true), ("ｐｏｓ", true), ("pos+", false)] {
            let mut classes = super::Classes::new(b',');
            for label in ["neg", "pos", other] {
                classes.push(label, 1).unwrap();
            }
            assert_eq!(classes.look_alike(&[0, 1, 2]), is_alike.then_some([1, 2]));
        }
    }
}
