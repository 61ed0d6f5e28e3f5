//! The latest value of each logged name, and how callbacks and schedules watch one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use serde::{Deserialize, Serialize};

use crate::comm::Mesh;
use crate::error::{Result, refuse};

/// The latest value of each name that was logged or tracked, over all ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    values: BTreeMap<String, f64>,
    /// The names that got their value in the running step.
    #[serde(skip)]
    fresh: BTreeSet<String>,
    /// The per-epoch names that have no value yet. It is set once training and validation have both logged.
    #[serde(skip)]
    awaited: Option<BTreeSet<String>>,
    /// The names that have had no value since the run was resumed.
    #[serde(skip)]
    inherited: BTreeSet<String>,
    /// The inherited names that training and validation have both had the chance to log again, and have not.
    #[serde(skip)]
    overdue: BTreeSet<String>,
}

impl Metrics {
    /// The latest value of `name`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.values.get(name).copied()
    }

    /// All names and values, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.values.iter().map(|(name, &value)| (name.as_str(), value))
    }

    pub(crate) fn set(&mut self, name: &str, value: f64) {
        self.values.insert(name.to_owned(), value);
        self.fresh.insert(name.to_owned());
        self.inherited.remove(name);
        self.overdue.remove(name);
    }

    /// The values that belong to the running step.
    pub(crate) fn fresh(&self) -> Vec<(String, f64)> {
        self.fresh.iter().map(|name| (name.clone(), self.values[name])).collect()
    }

    /// Makes these values the running step's again.
    pub(crate) fn refresh(&mut self, values: &[(String, f64)]) {
        values.iter().for_each(|(name, value)| self.set(name, *value));
    }

    /// Ends the running step, so that no value is fresh any more.
    pub(crate) fn end_step(&mut self) {
        self.fresh.clear();
        self.overdue.clear();
    }

    pub(crate) fn note_resume(&mut self) {
        self.inherited = self.values.keys().cloned().collect();
    }

    /// Call it once training and validation have both logged since the run was resumed.
    pub(crate) fn expect_inherited(&mut self) {
        self.overdue = std::mem::take(&mut self.inherited);
    }

    /// From now on a name that is neither logged nor `awaited` is a mistake.
    pub(crate) fn mark_names_complete(&mut self, awaited: BTreeSet<String>) {
        self.awaited = Some(awaited);
    }

    /// Rank 0's metrics. What hooks log stays on their rank, and every rank must judge the same scores.
    pub(crate) fn of_first_rank(&self, mesh: &Mesh) -> Result<Self> {
        let (values, fresh, awaited) =
            mesh.broadcast((self.values.clone(), self.fresh.clone(), self.awaited.clone()))?;
        Ok(Self { values, fresh, awaited, overdue: self.overdue.clone(), ..Self::default() })
    }

    fn known(&self) -> String {
        let names: Vec<_> =
            self.values.keys().chain(self.awaited.iter().flatten()).map(String::as_str).collect();
        if names.is_empty() {
            "nothing is logged".to_owned()
        } else {
            format!("the logged names are `{}`", names.join("`, `"))
        }
    }
}

impl Index<&str> for Metrics {
    type Output = f64;

    /// Panics if `name` was never logged.
    fn index(&self, name: &str) -> &f64 {
        self.values.get(name).unwrap_or_else(|| panic!("`{name}` was never logged; {}", self.known()))
    }
}

/// Which way a score improves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Lower is better.
    Min,
    /// Higher is better.
    Max,
}

/// A watched metric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Monitor {
    name: String,
    mode: Mode,
}

impl Monitor {
    /// Watches `name` in the given direction.
    pub fn new(name: &str, mode: Mode) -> Self {
        Self { name: name.to_owned(), mode }
    }

    /// Watches a metric that should fall.
    pub fn min(name: &str) -> Self {
        Self::new(name, Mode::Min)
    }

    /// Watches a metric that should rise.
    pub fn max(name: &str) -> Self {
        Self::new(name, Mode::Max)
    }

    /// The metric's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Which way it improves.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether `score` is strictly better than `other`. NaN is never better, and any number is better
    /// than NaN.
    pub fn prefers(&self, score: f64, other: f64) -> bool {
        let is_better = if self.mode == Mode::Min { score < other } else { score > other };
        is_better || (other.is_nan() && !score.is_nan())
    }

    /// The score, if the running step produced one.
    ///
    /// A name that nothing logs is an error that lists the known ones, from the first validation on,
    /// or from the first log step of a run that has no validation.
    pub fn read(&self, metrics: &Metrics) -> Result<Option<f64>> {
        let name = &self.name;
        if metrics.get(name).is_none()
            && metrics.awaited.as_ref().is_some_and(|awaited| !awaited.contains(name))
        {
            refuse!("the monitored metric `{name}` is never logged; {}", metrics.known());
        }
        // Only a warning, because it may be logged just now and then.
        if metrics.overdue.contains(name) {
            tracing::warn!("the monitored metric `{name}` has not been logged since the run was resumed");
        }
        Ok(metrics.get(name).filter(|_| metrics.fresh.contains(name)))
    }
}
