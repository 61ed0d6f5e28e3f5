//! Scales and their ticks.

/// Beyond this, the difference of two values could overflow.
const LIMIT: f64 = 1e300;

/// The range of an axis, in powers of ten if it is logarithmic.
pub(super) struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    finest_tick: f64,
}

impl Axis {
    pub(super) fn of_steps(last: u64) -> Self {
        Self { low: 0.0, high: last.max(1) as f64, is_logarithmic: false, finest_tick: 1.0 }
    }

    /// An axis with a margin around `min..=max`; logarithmic where a linear one would flatten the curve.
    pub(super) fn of_values(min: f64, max: f64) -> Self {
        let (min, max) = (min.clamp(-LIMIT, LIMIT), max.clamp(-LIMIT, LIMIT));
        let is_logarithmic = min > 0.0 && max / min > 100.0;
        let (low, high) = if is_logarithmic { (min.log10(), max.log10()) } else { (min, max) };
        let size = low.abs().max(high.abs());
        let margin = match high - low {
            _ if size < 1.0 / LIMIT => 1.0,
            span if span < size * 1e-5 => size * 0.05,
            span => span * 0.05,
        };
        let finest_tick = if is_logarithmic { 1.0 } else { 0.0 };
        Self { low: low - margin, high: high + margin, is_logarithmic, finest_tick }
    }

    pub(super) fn is_logarithmic(&self) -> bool {
        self.is_logarithmic
    }

    /// Where `value` lies, from 0 to 1.
    pub(super) fn place(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0)
    }

    /// A few round values.
    pub(super) fn ticks(&self) -> impl Iterator<Item = f64> {
        let rough = ((self.high - self.low) / 6.0).max(self.finest_tick);
        let unit = 10f64.powf(rough.log10().floor());
        let gap = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * unit >= rough).unwrap_or(10.0) * unit;
        let indices = (self.low / gap).ceil() as i64..=(self.high / gap).floor() as i64;
        let ticks = indices.map(move |index| index as f64 * gap);
        let power = |exponent| Some(10f64.powf(exponent)).filter(|power| power.is_normal());
        ticks.filter_map(move |tick| if self.is_logarithmic { power(tick) } else { Some(tick) })
    }
}

/// `value` in at most `digits` significant digits.
pub(super) fn label(value: f64, digits: usize) -> String {
    let rounded = format!("{value:.*e}", digits - 1).parse::<f64>().ok();
    let rounded = rounded.filter(|rounded| rounded.is_finite()).unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}
