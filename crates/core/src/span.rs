//! Lengths of training, for limits and intervals.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, refuse};

/// A length of training in one of its units.
///
/// As text it is `500 steps`, `2 epochs`, `1000000 tokens` (any counter), or a time: `90s`,
/// `1h 30m`, `HH:MM:SS` or `DD:HH:MM:SS`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
#[doc(alias = "duration")]
pub enum Span {
    /// Global batches, skipped ones included.
    Steps(u64),
    /// Whole passes over the training data.
    Epochs(u64),
    /// An amount of a counter kept with [`Step::count`](crate::Step::count), or of `items`.
    Counted(u64, String),
    /// Time spent in `fit`, summed over resumes.
    Time(Duration),
}

impl Span {
    /// `amount` of the counter called `name`.
    pub fn counted(amount: u64, name: &str) -> Self {
        Self::Counted(amount, name.to_owned())
    }

    /// Whether the span is empty, which no interval may be.
    pub fn is_zero(&self) -> bool {
        self.amount() == 0
    }

    pub(crate) fn amount(&self) -> u128 {
        match self {
            Self::Steps(amount) | Self::Epochs(amount) | Self::Counted(amount, _) => u128::from(*amount),
            Self::Time(time) => time.as_nanos(),
        }
    }
}

impl From<Duration> for Span {
    fn from(time: Duration) -> Self {
        Self::Time(time)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(amount) => write!(f, "{amount} steps"),
            Self::Epochs(amount) => write!(f, "{amount} epochs"),
            Self::Counted(amount, name) => write!(f, "{amount} {name}"),
            Self::Time(time) => humantime::format_duration(*time).fmt(f),
        }
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Some(time) = clock_time(text).or_else(|| humantime::parse_duration(text).ok()) {
            return Ok(Self::Time(time));
        }
        let (amount, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '_').unwrap_or(0));
        let unit = unit.trim();
        match (amount.replace('_', "").parse(), unit) {
            (Ok(amount), "step" | "steps") => Ok(Self::Steps(amount)),
            (Ok(amount), "epoch" | "epochs") => Ok(Self::Epochs(amount)),
            (Ok(amount), _) if unit.starts_with(char::is_alphabetic) => Ok(Self::counted(amount, unit)),
            _ => refuse!(
                "`{text}` is not a length of training; write `500 steps`, `2 epochs`, `1000 tokens` or `30min`"
            ),
        }
    }
}

fn clock_time(text: &str) -> Option<Duration> {
    let fields: Vec<u32> = text.split(':').map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let seconds = fields.iter().rev().zip([1, 60, 3600, 86_400]).map(|(&n, unit)| u64::from(n) * unit);
    matches!(fields.len(), 3 | 4).then(|| Duration::from_secs(seconds.sum()))
}

impl TryFrom<String> for Span {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

/// A count that may have no end. Every finite count is less than [`Bound::Unbounded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    /// This many.
    Finite(u64),
    /// No limit. In a configuration it is `"unlimited"` or Lightning's `-1`.
    Unbounded,
}

impl Bound {
    /// The count, unless there is no limit.
    pub fn finite(self) -> Option<u64> {
        match self {
            Self::Finite(count) => Some(count),
            Self::Unbounded => None,
        }
    }
}

impl From<u64> for Bound {
    fn from(count: u64) -> Self {
        Self::Finite(count)
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finite(count) => count.fmt(f),
            Self::Unbounded => f.write_str("unlimited"),
        }
    }
}
