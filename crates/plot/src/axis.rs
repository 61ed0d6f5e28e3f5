//! Linear and logarithmic axes.
//!
//! plotters' own axes cannot take every value that a run logs: their search for ticks never ends if the
//! range overflows, and finds no scale in a range below `f64::EPSILON`.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

/// Beyond this, the difference of two values could overflow.
const LIMIT: f64 = 1e300;

/// An axis. `low`, `high` and `finest_tick` are powers of ten if it is logarithmic.
#[derive(Clone, Copy)]
pub struct Axis {
    low: f64,
    high: f64,
    finest_tick: f64,
    is_logarithmic: bool,
}

impl Axis {
    /// From 0 to `last`, with ticks at whole numbers.
    pub fn steps(last: u64) -> Self {
        Self { low: 0.0, high: last.max(1) as f64, finest_tick: 1.0, is_logarithmic: false }
    }

    /// `min..=max` with a margin, or `0..=1` if that range is empty.
    pub fn linear(min: f64, max: f64) -> Self {
        let (min, max) = if min <= max { (min, max) } else { (0.0, 1.0) };
        let (low, high) = (min.clamp(-LIMIT, LIMIT), max.clamp(-LIMIT, LIMIT));
        let size = low.abs().max(high.abs());
        let margin = match high - low {
            _ if size < 1.0 / LIMIT => 1.0,
            span if span < size * 1e-5 => size * 0.05,
            span => span * 0.05,
        };
        Self { low: low - margin, high: high + margin, finest_tick: 0.0, is_logarithmic: false }
    }

    /// `min..=max` with a margin. Both must be finite and above 0.
    pub fn logarithmic(min: f64, max: f64) -> Self {
        let exponents = Self::linear(min.log10(), max.log10());
        let finest_tick = if exponents.high - exponents.low >= 2.0 { 1.0 } else { 0.0 };
        Self { finest_tick, is_logarithmic: true, ..exponents }
    }

    /// Where `value` lies: from 0 to 1 if it is on the axis.
    pub(crate) fn fraction(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        let value = if value.is_finite() { value.clamp(-LIMIT, LIMIT) } else { value };
        (value - self.low) / (self.high - self.low)
    }

    fn value_at(&self, position: f64) -> f64 {
        if self.is_logarithmic { 10f64.powf(position) } else { position }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (start, end): (i32, i32)) -> i32 {
        start + (self.fraction(*value).clamp(0.0, 1.0) * f64::from(end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        let rough = ((self.high - self.low) / 6.0).max(self.finest_tick);
        let unit = 10f64.powf(rough.log10().floor());
        let gap = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * unit >= rough).unwrap_or(10.0) * unit;
        let indices = (self.low / gap).ceil() as i64..=(self.high / gap).floor() as i64;
        let ticks = indices.map(|index| self.value_at(index as f64 * gap));
        ticks.filter(|tick| !self.is_logarithmic || tick.is_normal()).collect()
    }

    fn range(&self) -> Range<f64> {
        self.value_at(self.low)..self.value_at(self.high)
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, tick: &f64) -> String {
        format_number(*tick, if self.is_logarithmic { 3 } else { 7 })
    }
}

/// `value` in at most `digits` significant digits.
pub fn format_number(value: f64, digits: usize) -> String {
    let rounded = format!("{value:.*e}", digits - 1).parse::<f64>().ok();
    let rounded = rounded.filter(|rounded| rounded.is_finite()).unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}
