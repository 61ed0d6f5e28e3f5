//! Reads cells as numbers.

use anyhow::{Result, bail};

/// A finite number, with a decimal point or a decimal comma.
pub(super) fn number(cell: &str) -> Option<f64> {
    let parsed = cell.parse().or_else(|_| cell.replace(',', ".").replace('−', "-").parse());
    parsed.ok().filter(|number: &f64| number.is_finite())
}

/// Whether `mark` may be a thousands separator in the cell, as in `12,500`.
pub(super) fn may_be_grouped(cell: &str, mark: char) -> bool {
    let Some((first, rest)) = cell.trim_start_matches(['-', '−', '+']).split_once(mark) else {
        return false;
    };
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let leads = (1..=3).contains(&first.len()) && is_digits(first) && !first.starts_with('0');
    leads && rest.split(mark).all(|group| group.len() == 3 && is_digits(group))
}

/// Checks a file's numbers for thousands separators, which could be mistaken for decimal marks.
#[derive(Default)]
pub(super) struct DecimalMarks {
    first_point: Option<String>,
    first_comma: Option<String>,
    /// Some mark cannot be a thousands separator.
    has_decimals: bool,
}

impl DecimalMarks {
    pub(super) fn note(&mut self, cell: &str, line: usize) {
        for (mark, first) in [(',', &mut self.first_comma), ('.', &mut self.first_point)] {
            if cell.contains(mark) {
                first.get_or_insert_with(|| format!("`{cell}` on line {line}"));
                self.has_decimals = self.has_decimals || !may_be_grouped(cell, mark);
            }
        }
    }

    pub(super) fn check(self, file: &str, delimiter: u8) -> Result<()> {
        const FIX: &str = "save it with one decimal mark and no thousands separators";
        match (self.first_comma, self.first_point) {
            (Some(comma), Some(point)) => bail!("{comma} has a comma, but {point} has a point; {FIX}"),
            _ if self.has_decimals => {}
            (Some(first), None) | (None, Some(first)) if delimiter == b';' => {
                tracing::warn!("{file}: {first} is read as a fraction; if it means thousands, {FIX}");
            }
            (Some(comma), None) => bail!("the comma of {comma} may mark decimals or thousands; {FIX}"),
            _ => {}
        }
        Ok(())
    }
}
