//! Finds the rows that a spreadsheet computed from the others.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::cells::Row;
use super::columns::Columns;

const SUM_WORDS: [&str; 11] = [
    "total",
    "totals",
    "totale",
    "subtotal",
    "grandtotal",
    "sum",
    "sums",
    "suma",
    "summa",
    "summe",
    "gesamtsumme",
];
const MEAN_WORDS: [&str; 3] = ["mean", "average", "avg"];

/// A row that is labelled as a sum or a mean.
struct Candidate {
    index: usize,
    line: usize,
    cell: String,
    is_mean: bool,
}

/// A row counts as a total only if it is labelled as one and its numbers add up. Real data can do either.
#[derive(Default)]
pub(super) struct Totals(Vec<Candidate>);

impl Totals {
    /// `index` counts the rows that are kept.
    pub(super) fn note(&mut self, row: &Row, index: usize, columns: &Columns) {
        let is_among = |words: &[&str], text: &str| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        let is_sum =
            |cell: &str| cell.split(|c: char| !c.is_alphabetic()).any(|word| is_among(&SUM_WORDS, word));
        let others =
            row.iter().enumerate().filter(|(column, _)| columns.features.binary_search(column).is_err());
        let mut others = others.map(|(_, cell)| (cell, is_among(&MEAN_WORDS, cell.trim_end_matches(':'))));
        if let Some((cell, is_mean)) = others.find(|&(cell, is_mean)| is_mean || is_sum(cell)) {
            self.0.push(Candidate { index, line: row.line, cell: cell.to_owned(), is_mean });
        }
    }

    pub(super) fn check(&self, features: &[f32], width: usize) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let (rows, mut start) = (features.len() / width, 0);
        let between = |start: usize, end: usize| features[start * width..end * width].chunks(width);
        let is_plain =
            |index: usize| self.0.binary_search_by_key(&index, |candidate| candidate.index).is_err();
        let data_rows = between(0, rows).enumerate().filter(|&(index, _)| is_plain(index));
        let all = Sums::of(data_rows.map(|(_, row)| row), width);
        // If any row with this word does not add up, the word is a class or a note.
        let mut disproved = HashSet::new();
        for candidate in &self.0 {
            let group = Sums::of(between(start, candidate.index), width);
            let (own, is_last) = (&features[candidate.index * width..][..width], candidate.index + 1 == rows);
            if !(all.matches(own, candidate.is_mean, is_last) || group.matches(own, candidate.is_mean, false))
            {
                disproved.insert(&candidate.cell);
            }
            start = candidate.index + 1;
        }
        if let Some(Candidate { line, is_mean, .. }) =
            self.0.iter().find(|candidate| !disproved.contains(&candidate.cell))
        {
            let kind = if *is_mean { "means" } else { "totals" };
            bail!("line {line} holds the {kind} of other rows; delete it, or leave it out with `skip_line`");
        }
        Ok(())
    }
}

struct Sums {
    columns: Vec<f64>,
    rows: usize,
}

impl Sums {
    fn of<'a>(rows: impl Iterator<Item = &'a [f32]>, width: usize) -> Self {
        let mut sums = Self { columns: vec![0.0; width], rows: 0 };
        for row in rows {
            sums.columns.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            sums.rows += 1;
        }
        sums
    }

    /// Whether `own` holds these sums or means. In the last row, one matching sum is enough.
    fn matches(&self, own: &[f32], is_mean: bool, is_last: bool) -> bool {
        // Means are usually rounded to two places.
        let (count, rounding) = if is_mean { (self.rows as f64, 0.005) } else { (1.0, 0.0) };
        let mut pairs = own.iter().zip(&self.columns).map(|(&own, sum)| (f64::from(own), sum / count));
        let is_near =
            |(own, expected): (f64, f64)| (own - expected).abs() <= 1e-3 * expected.abs() + rounding;
        let has_one = pairs.clone().any(|pair| pair.1 != 0.0 && is_near(pair));
        self.rows > 1 && has_one && ((is_last && !is_mean) || pairs.all(is_near))
    }
}
