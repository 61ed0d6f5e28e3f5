//! The result of a range test, and the rate that it suggests.

use std::path::Path;

use fulmen_core::Error;
use fulmen_core::internal::WholeFile;

use super::plot;

/// More smoothing would delay the curve, and so suggest a rate that is too high.
const SMOOTHING: f64 = 0.8;
/// Points on each side of the one whose slope is measured.
const HALF_WINDOW: usize = 3;

/// The losses that a [`LearningRateFinder`](crate::LearningRateFinder) saw.
#[derive(Clone, Debug)]
pub struct LearningRateSweep {
    points: Vec<SweepPoint>,
    lowest: usize,
    is_finite: bool,
}

/// One step of a [`LearningRateSweep`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SweepPoint {
    /// The step's learning rate.
    pub rate: f64,
    /// Its loss, before its update.
    pub loss: f64,
    /// The moving average of the losses so far.
    pub smoothed: f64,
}

impl LearningRateSweep {
    pub(super) fn empty() -> Self {
        Self { points: Vec::new(), lowest: 0, is_finite: true }
    }

    pub(super) fn push(&mut self, rate: f64, loss: f64) {
        self.is_finite &= loss.is_finite();
        if !self.is_finite {
            return;
        }
        // The divisor makes early points a mean of the losses so far, with no pull towards 0.
        let share = (1.0 - SMOOTHING) / (1.0 - SMOOTHING.powf(self.points.len() as f64 + 1.0));
        let smoothed = self.points.last().map_or(loss, |last| last.smoothed + share * (loss - last.smoothed));
        self.points.push(SweepPoint { rate, loss, smoothed });
        if smoothed < self.points[self.lowest].smoothed {
            self.lowest = self.points.len() - 1;
        }
    }

    /// Whether the loss is not finite, or has risen to four times its lowest and above its start.
    pub(super) fn has_diverged(&self) -> bool {
        let has_risen = |last: &SweepPoint| {
            let (start, lowest) = (self.points[0].smoothed, self.points[self.lowest].smoothed);
            self.points.len() > 2 * HALF_WINDOW && last.smoothed > start.max(lowest + 3.0 * lowest.abs())
        };
        !self.is_finite || self.points.last().is_some_and(has_risen)
    }

    /// Each step with a finite loss, in order.
    pub fn points(&self) -> &[SweepPoint] {
        &self.points
    }

    /// The rate at which the smoothed loss falls fastest on the way to its lowest, unless it never falls.
    pub fn suggestion(&self) -> Option<f64> {
        self.steepest().map(|point| point.rate)
    }

    fn steepest(&self) -> Option<&SweepPoint> {
        // The first points are hardly smoothed, so their noise could be mistaken for a slope.
        let settled = self.points.get(self.points.len() / 10..=self.lowest)?;
        let falls = settled
            .windows(2 * HALF_WINDOW + 1)
            .map(|near| (near[0].smoothed - near[2 * HALF_WINDOW].smoothed, &near[HALF_WINDOW]));
        falls.filter(|(fall, _)| *fall > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, point)| point)
    }

    /// A plot of the loss against the rate, with the suggestion marked.
    pub fn to_svg(&self) -> String {
        plot::draw(&self.points, self.steepest())
    }

    /// Writes that plot to a file.
    pub fn save_svg(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let mut file = WholeFile::create(path.as_ref())?;
        file.write(self.to_svg().as_bytes())?;
        file.commit()
    }
}
