//! What MLflow accepts: the sizes of a `log-batch` request, and the rules for names.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

pub(super) const MOST_METRICS: usize = 1000;
pub(super) const MOST_PARAMS_OR_TAGS: usize = 100;
/// The limit is 1 MB; the rest is room for the envelope.
const MOST_BYTES: usize = 990_000;
const LONGEST_KEY: usize = 250;
/// The limit for a param, which is below that for a tag.
const LONGEST_VALUE: usize = 6000;

/// Splits `entries` into batches that each fit in one request.
pub(super) fn batches(mut entries: &[Value], most: usize) -> impl Iterator<Item = &[Value]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |entry: &&Value| {
            bytes += entry.to_string().len() + 1;
            bytes <= MOST_BYTES
        };
        let count = entries.iter().take(most).take_while(fits).count();
        entries.split_off(..count.max(1))
    })
}

/// `name` if MLflow allows it. Otherwise a sanitized name, with a checksum to keep it unique.
pub(super) fn key(name: &str) -> String {
    // Colons are left out, since a server on Windows refuses them.
    static FORBIDDEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[^\p{L}\p{N}_. /-]").expect("the pattern is valid"));
    let is_path = !name.starts_with("..") && name.split('/').all(|part| !matches!(part, "" | "." | ".."));
    if is_path && name.len() <= LONGEST_KEY && !FORBIDDEN.is_match(name) {
        return name.to_owned();
    }
    let sanitized = FORBIDDEN.replace_all(name, "_");
    with_checksum(&if is_path { sanitized } else { sanitized.replace(['.', '/'], "_").into() }, name)
}

/// A folder name for `name` that needs no escaping in a URL.
pub(super) fn folder(name: &str) -> String {
    let sanitized = name.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-', "_");
    if sanitized == name && (1..=LONGEST_KEY).contains(&name.len()) {
        sanitized
    } else {
        with_checksum(&sanitized, name)
    }
}

fn with_checksum(sanitized: &str, name: &str) -> String {
    let mark = format!("-{:08x}", crc32fast::hash(name.as_bytes()));
    format!("{}{mark}", &sanitized[..sanitized.floor_char_boundary(LONGEST_KEY - mark.len())])
}

pub(super) fn value(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_VALUE)]
}
