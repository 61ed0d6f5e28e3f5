//! Guesses whether a table's first row is its header, and checks that guess against the rows below.

use anyhow::{Result, ensure};

use super::cells::Row;
use super::classes::Classes;
use super::columns::{Columns, LABEL_NAMES, header_key};
use super::numbers::number;
use super::settings::Settings;

/// With fewer numbers or rows than this, a pattern may be chance.
const MIN_EVIDENCE: usize = 8;

/// A row with a number in it is data, unless it counts the columns as pandas' default header does.
pub(super) fn looks_like_header(row: &Row) -> bool {
    let numbers: Vec<_> = row.iter().filter_map(number).collect();
    let counts = numbers.iter().enumerate().all(|(index, &number)| number == index as f64);
    numbers.is_empty() || (counts && numbers.len() >= MIN_EVIDENCE)
}

/// A line of words that is too narrow to be the header, such as a comment or Excel's `sep=;`.
pub(super) fn is_title(row: &Row, width: usize) -> bool {
    let filled = row.iter().filter(|cell| !cell.is_empty());
    filled.clone().count() * 2 <= width && filled.filter_map(number).count() == 0
}

pub(super) fn ambiguity_message(row: &Row) -> String {
    format!("line {} may be a header or a row; set `header` to true or false", row.line)
}

/// Concatenated files repeat the header where each part starts.
pub(super) fn check_not_repeated(header: &Row, row: &Row) -> Result<()> {
    ensure!(
        header.cells != row.cells,
        "line {} repeats the header; delete it, or leave it out with `skip_line`",
        row.line
    );
    Ok(())
}

/// Refuses a `title` that may be a row with only its label, or a header that names only the labels.
pub(super) fn check_title_guess(
    title: &Row,
    columns: &Columns,
    classes: &Classes,
    settings: &Settings,
) -> Result<()> {
    let is_class = classes.contains(title.cell(columns.label));
    let named = title.iter().position(|cell| LABEL_NAMES.contains(&header_key(cell).as_str()));
    let names_another = settings.label.is_none() && named.is_some_and(|column| column != columns.label);
    ensure!(
        title.written < columns.width || !(is_class || names_another),
        "line {} may be a header or a row, or a title; fill in its cells and set `header`, or leave it out with \
         `skip_line`",
        title.line
    );
    Ok(())
}

/// Refuses a `header` that may be a row whose values are missing, or whose class is called `target`.
pub(super) fn check_header_guess(
    header: &Row,
    columns: &Columns,
    classes: &Classes,
    settings: &Settings,
) -> Result<()> {
    let label = header.cell(columns.label);
    let is_class = number(label).is_none() && classes.contains(label);
    let names: Vec<_> = columns.features.iter().map(|&column| header.cell(column)).collect();
    let is_word = |name: &&str| number(name).is_none() && name.contains(char::is_alphabetic);
    let is_one_marker = names.len() > 1 && names.iter().all(|name| *name == names[0]);
    let has_names = !is_one_marker && names.iter().any(|name| is_word(name) && !settings.is_missing(name));
    let has_markers =
        !columns.is_named && names.iter().any(|name| is_word(name) && settings.is_missing(name));
    let may_be_row = !has_names && (is_class || has_markers);
    ensure!(!may_be_row, ambiguity_message(header));
    Ok(())
}

/// Refuses a `first` row that shows two signs of being a header, such as one of years, and warns of one sign.
pub(super) fn check_row_guess(
    file: &str,
    first: &Row,
    columns: &Columns,
    features: &[f32],
    classes: &Classes,
) -> Result<()> {
    let (own, below) = features.split_at(columns.features.len());
    let (is_alone, has_text_label) = (classes.is_first_alone(), number(first.cell(columns.label)).is_none());
    let numbers: Vec<_> = first.iter().filter_map(number).collect();
    // A text label that other rows also have is a class, even if the row's numbers form a series.
    let is_series = is_series(&numbers) && if has_text_label { is_alone } else { numbers.len() > 2 };
    let signs = [is_alone, is_series, is_outlier(own, below)].into_iter().filter(|&sign| sign).count();
    let has_enough_rows = below.len() >= MIN_EVIDENCE * own.len();
    let is_doubtful = (has_enough_rows && signs > 1) || classes.is_first_the_only_text();
    ensure!(!is_doubtful, ambiguity_message(first));
    if is_alone || is_series {
        tracing::warn!("{file}: {}. It is read as a row", ambiguity_message(first));
    }
    Ok(())
}

/// Whether these are whole numbers in equal steps. Any pair would pass, so a pair must differ by 1.
fn is_series(numbers: &[f64]) -> bool {
    let [first, second, ..] = *numbers else { return false };
    let step = second - first;
    let is_even = numbers.windows(2).all(|pair| pair[1] - pair[0] == step && pair[0].fract() == 0.0);
    is_even && step != 0.0 && step.fract() == 0.0 && (numbers.len() > 2 || step.abs() == 1.0)
}

/// Whether a row is far outside the range of every column, or whole where a column mostly has fractions.
fn is_outlier(own: &[f32], below: &[f32]) -> bool {
    let values = |column: usize| below.iter().skip(column).step_by(own.len()).copied();
    let is_far = |column: usize| {
        let (low, high) = (values(column).fold(f32::MAX, f32::min), values(column).fold(f32::MIN, f32::max));
        !(low - (high - low)..=high + (high - low)).contains(&own[column])
    };
    let is_whole = |value: f32| value.fract() == 0.0;
    let has_fractions =
        |column: usize| 4 * values(column).filter(|&value| is_whole(value)).count() < values(column).count();
    (0..own.len()).all(is_far) || (own.iter().copied().all(is_whole) && (0..own.len()).any(has_fractions))
}
