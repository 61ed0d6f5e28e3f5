//! One metric's history in bounded memory.

use serde::{Deserialize, Serialize};

const MOST_POINTS: usize = 512;

#[derive(Debug, Default)]
pub(super) struct Series {
    points: Vec<Point>,
    /// How many values are merged into a point. It doubles whenever there are too many points.
    stride: u64,
    /// The newest value, if it is finite and no rewind has taken it.
    latest: Option<f64>,
    /// How many of the first points are unchanged since the last save.
    saved: usize,
}

/// The changes to a series since the last save.
#[derive(Deserialize, Serialize)]
pub(super) struct Change {
    /// How many points stay before `points`. Files of version 0.1.0 lack it.
    #[serde(default)]
    kept: usize,
    points: Vec<Point>,
    stride: u64,
    latest: Option<f64>,
}

/// The values of neighbouring steps.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Point {
    pub(super) first_step: u64,
    pub(super) last_step: u64,
    count: u64,
    pub(super) finite: Option<Spread>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Spread {
    count: u64,
    pub(super) mean: f64,
    pub(super) min: f64,
    pub(super) max: f64,
}

impl Series {
    pub(super) fn points(&self) -> &[Point] {
        &self.points
    }

    pub(super) fn latest(&self) -> Option<f64> {
        self.latest
    }

    pub(super) fn push(&mut self, step: u64, value: f64) {
        self.latest = value.is_finite().then_some(value);
        let finite = self.latest.map(|value| Spread { count: 1, mean: value, min: value, max: value });
        let point = Point { first_step: step, last_step: step, count: 1, finite };
        match self.points.last_mut() {
            Some(last) if last.first_step == step => *last = point,
            Some(last) if last.count < self.stride => *last = last.join(point),
            _ => self.points.push(point),
        }
        self.saved = self.saved.min(self.points.len() - 1);
        if self.points.len() > MOST_POINTS {
            let pairs = self.points.chunks(2);
            self.points = pairs.filter_map(|pair| pair.iter().copied().reduce(Point::join)).collect();
            self.stride = self.stride.max(1).saturating_mul(2);
            self.mark_unsaved();
        }
    }

    /// Drops the points after `step`. One that straddles it goes too, which leaves a gap of a pixel or so.
    pub(super) fn rewind(&mut self, step: u64) {
        while self.points.pop_if(|point| point.last_step > step).is_some() {
            self.latest = None;
            self.mark_unsaved();
        }
    }

    pub(super) fn mark_unsaved(&mut self) {
        self.saved = 0;
    }

    /// What has changed since the last call.
    pub(super) fn take_change(&mut self) -> Option<Change> {
        let kept = std::mem::replace(&mut self.saved, self.points.len());
        let points = self.points[kept..].to_vec();
        (!points.is_empty()).then_some(Change { kept, points, stride: self.stride, latest: self.latest })
    }

    pub(super) fn apply(&mut self, change: Change) {
        self.points.truncate(change.kept);
        self.points.extend(change.points);
        (self.stride, self.latest) = (change.stride, change.latest);
    }
}

impl Point {
    pub(super) fn middle_step(&self) -> f64 {
        f64::midpoint(self.first_step as f64, self.last_step as f64)
    }

    pub(super) fn is_all_finite(&self) -> bool {
        self.finite.is_some_and(|finite| finite.count == self.count)
    }

    fn join(self, later: Self) -> Self {
        let finite = self.finite.into_iter().chain(later.finite).reduce(Spread::join);
        Self { last_step: later.last_step, count: self.count + later.count, finite, ..self }
    }
}

impl Spread {
    fn join(self, other: Self) -> Self {
        let (count, min, max) = (self.count + other.count, self.min.min(other.min), self.max.max(other.max));
        // The means are weighted before they are added, because the plain sum could overflow.
        let part = |spread: Self| spread.mean * (spread.count as f64 / count as f64);
        Self { count, mean: (part(self) + part(other)).max(min).min(max), min, max }
    }
}
