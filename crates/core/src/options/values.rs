//! The types of the options that can be written in more than one way.

use std::fmt;
use std::path::PathBuf;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value as Written;

use crate::{Bound, Span};

pub(super) fn expected<E: serde::de::Error>(what: &str, found: &Written) -> E {
    E::custom(format!("expected {what}, found {found}"))
}

/// Reads `0,2` or `1,`.
pub(super) fn numbers_in(text: &str) -> Option<Vec<usize>> {
    text.trim().trim_end_matches(',').split(',').map(|number| number.trim().parse().ok()).collect()
}

/// A part of a loader: an integer counts batches, and a float is a fraction of them, rounded down.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Batches {
    /// This many batches.
    Count(u64),
    /// This fraction of the batches, from 0.0 to 1.0.
    Fraction(f64),
}

impl Batches {
    pub(crate) fn is_zero(self) -> bool {
        self == Self::Count(0) || self == Self::Fraction(0.0)
    }

    fn from_written(written: &Written) -> Option<Self> {
        match *written {
            Written::Integer(count) => count.try_into().ok().map(Self::Count),
            Written::Float(fraction) => Some(Self::Fraction(fraction)),
            _ => None,
        }
    }
}

impl From<u64> for Batches {
    fn from(count: u64) -> Self {
        Self::Count(count)
    }
}

impl From<f64> for Batches {
    fn from(fraction: f64) -> Self {
        Self::Fraction(fraction)
    }
}

impl fmt::Display for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Fraction(fraction) => write!(f, "{fraction:?}"),
        }
    }
}

impl<'de> Deserialize<'de> for Batches {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Written::deserialize(deserializer)?;
        Self::from_written(&written).ok_or_else(|| expected("a number of batches or a fraction", &written))
    }
}

/// When validation runs. It never splits an update: it follows the step in which the interval ends.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum ValInterval {
    /// After each such part of an epoch, counted from the epoch's start.
    InEpoch(Batches),
    /// After each such span, counted across epochs.
    Every(Span),
}

impl From<u64> for ValInterval {
    fn from(batches: u64) -> Self {
        Self::InEpoch(batches.into())
    }
}

impl From<f64> for ValInterval {
    fn from(fraction: f64) -> Self {
        Self::InEpoch(fraction.into())
    }
}

impl From<Span> for ValInterval {
    fn from(span: Span) -> Self {
        Self::Every(span)
    }
}

impl<'de> Deserialize<'de> for ValInterval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Written::deserialize(deserializer)? {
            Written::String(text) => text.parse().map(Self::Every).map_err(D::Error::custom),
            other => Batches::from_written(&other).map(Self::InEpoch).ok_or_else(|| {
                expected("a number of batches, a fraction or a span such as `500 steps`", &other)
            }),
        }
    }
}

/// The devices to use on each node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// Every GPU, or one CPU device with all the cores.
    Auto,
    /// The first so many.
    Count(usize),
    /// The ones with these indices. As text it is `0,2`, or `1,` for a list of one.
    List(Vec<usize>),
}

impl From<usize> for Devices {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl<const N: usize> From<[usize; N]> for Devices {
    fn from(indices: [usize; N]) -> Self {
        Self::List(indices.to_vec())
    }
}

impl From<Vec<usize>> for Devices {
    fn from(indices: Vec<usize>) -> Self {
        Self::List(indices)
    }
}

impl Serialize for Devices {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Auto => "auto".serialize(serializer),
            Self::Count(count) => count.serialize(serializer),
            Self::List(indices) => indices.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Devices {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Written::deserialize(deserializer)?;
        let devices = match &written {
            Written::Integer(-1) => Some(Self::Auto),
            Written::Integer(count) => (*count).try_into().ok().map(Self::Count),
            Written::String(text) if text == "auto" => Some(Self::Auto),
            Written::String(text) if text.contains(',') => numbers_in(text).map(Self::List),
            Written::String(text) => text.trim().parse().ok().map(Self::Count),
            list => list.clone().try_into().ok().map(Self::List),
        };
        devices.ok_or_else(|| expected("`auto`, a count, or a list of indices such as `0,2`", &written))
    }
}

/// The checkpoint that `fit` continues from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PathBuf", into = "PathBuf")]
#[non_exhaustive]
pub enum Resume {
    /// The newest whole checkpoint of the run folder, or a fresh start if there never was one.
    Auto,
    /// A checkpoint's folder, or `best` or `last` of the run folder.
    From(PathBuf),
}

impl From<PathBuf> for Resume {
    fn from(path: PathBuf) -> Self {
        if path.as_os_str() == "auto" { Self::Auto } else { Self::From(path) }
    }
}

impl From<&str> for Resume {
    fn from(text: &str) -> Self {
        PathBuf::from(text).into()
    }
}

impl From<Resume> for PathBuf {
    fn from(resume: Resume) -> Self {
        match resume {
            Resume::Auto => "auto".into(),
            Resume::From(path) => path,
        }
    }
}

/// What `gradient_clip_val` limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClipAlgorithm {
    /// The Euclidean norm of all of a phase's gradients together.
    Norm,
    /// The size of each element.
    Value,
}

impl Serialize for Bound {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Finite(count) => count.serialize(serializer),
            Self::Unbounded => "unlimited".serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Bound {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Written::deserialize(deserializer)? {
            Written::Integer(count @ 0..) => Ok(Self::Finite(count.unsigned_abs())),
            Written::Integer(-1) => Ok(Self::Unbounded),
            Written::String(text) if text == "unlimited" => Ok(Self::Unbounded),
            other => Err(expected("a whole number or `unlimited`", &other)),
        }
    }
}

pub(super) fn count_or_switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match Written::deserialize(deserializer)? {
        Written::Boolean(on) => Ok(on.into()),
        Written::Integer(count @ 0..) => Ok(count.unsigned_abs()),
        other => Err(expected("true, false or a number of batches", &other)),
    }
}
