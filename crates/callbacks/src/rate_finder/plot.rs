//! Draws a sweep as SVG.

use super::SweepPoint;
use crate::text::number;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 420.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = HEIGHT - 56.0;

/// Maps a range of values to a range of pixels.
struct Axis {
    low: f64,
    high: f64,
    pixels: [f64; 2],
}

impl Axis {
    fn new(low: f64, high: f64, pixels: [f64; 2]) -> Self {
        let margin = if high > low { (high - low) * 0.04 } else { low.abs().max(1.0) * 0.5 };
        Self { low: low - margin, high: high + margin, pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let share = ((value - self.low) / (self.high - self.low)).clamp(-100.0, 100.0);
        self.pixels[0] + share * (self.pixels[1] - self.pixels[0])
    }

    /// At most ten round values, at least `least` apart where that leaves two.
    fn ticks(&self, least: f64) -> impl Iterator<Item = f64> {
        let range = self.high - self.low;
        let rough = if range >= 2.0 * least { (range / 9.0).max(least) } else { range / 9.0 };
        let unit = 10f64.powf(rough.log10().floor());
        let gap = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|factor| factor * unit)
            .find(|&gap| gap >= rough)
            .unwrap_or(10.0 * unit);
        let first = (self.low / gap).ceil();
        (0..10).map(move |index| (first + f64::from(index)) * gap).take_while(|&tick| tick <= self.high)
    }
}

pub(super) fn draw(points: &[SweepPoint], suggestion: Option<&SweepPoint>) -> String {
    let title = match (points, suggestion) {
        ([], _) => "No step had a finite loss".to_owned(),
        (_, None) => "No suggestion: the loss does not fall".to_owned(),
        (_, Some(point)) => format!("Suggested learning rate: {:.1e}", point.rate),
    };
    let (middle_x, middle_y) = ((LEFT + RIGHT) / 2.0, (TOP + BOTTOM) / 2.0);
    let frame = format!(r#"x="{LEFT}" y="{TOP}" width="{}" height="{}""#, RIGHT - LEFT, BOTTOM - TOP);
    let (chart, label_y) = (chart(points, suggestion).join("\n"), HEIGHT - 14.0);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"
  viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="#333">
<title>{title}</title>
<clipPath id="frame"><rect {frame}/></clipPath>
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="30" font-size="16">{title}</text>
<text x="{middle_x}" y="{label_y}" text-anchor="middle">learning rate</text>
<text transform="translate(18 {middle_y}) rotate(-90)" text-anchor="middle">loss (pale: each step, dark: smoothed)</text>
{chart}
<rect {frame} fill="none" stroke="#999"/>
</svg>
"##
    )
}

fn chart(points: &[SweepPoint], suggestion: Option<&SweepPoint>) -> Vec<String> {
    let (Some(first), Some(last)) = (points.first(), points.last()) else { return Vec::new() };
    let lowest = points.iter().map(|point| point.loss).fold(f64::INFINITY, f64::min);
    let highest = points.iter().map(|point| point.smoothed).fold(f64::NEG_INFINITY, f64::max);
    // The blow-up at the end runs off the top, or it would flatten the part that matters.
    let start = points[..points.len().div_ceil(4)].iter().map(|point| point.loss).fold(lowest, f64::max);
    let top = if start > lowest { highest.max(start).min(start + (start - lowest) / 2.0) } else { highest };
    let x = Axis::new(first.rate.log10(), last.rate.log10(), [LEFT, RIGHT]);
    let y = Axis::new(lowest, top, [BOTTOM, TOP]);

    let mut marks = Vec::new();
    for tick in x.ticks(1.0) {
        let (at, below, rate) = (x.place(tick), BOTTOM + 18.0, 10f64.powf(tick));
        let label = if tick.fract() == 0.0 { format!("{rate:.0e}") } else { format!("{rate:.1e}") };
        marks.push(format!(r##"<path d="M{at:.1} {TOP}V{BOTTOM}" stroke="#e6e6e6"/>"##));
        marks.push(format!(r#"<text x="{at:.1}" y="{below}" text-anchor="middle">{label}</text>"#));
    }
    for tick in y.ticks(0.0) {
        let (at, beside, label) = (y.place(tick), LEFT - 8.0, tick_label(tick));
        marks.push(format!(r##"<path d="M{LEFT} {at:.1}H{RIGHT}" stroke="#e6e6e6"/>"##));
        marks.push(format!(r#"<text x="{beside}" y="{at:.1}" dy="4" text-anchor="end">{label}</text>"#));
    }
    let curve = |value: fn(&SweepPoint) -> f64, colour: &str, width: f64| {
        let corner =
            |point: &SweepPoint| format!("{:.1},{:.1}", x.place(point.rate.log10()), y.place(value(point)));
        let corners = points.iter().map(corner).collect::<Vec<_>>().join(" ");
        format!(
            r#"<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="{width}"
  clip-path="url(#frame)"/>"#
        )
    };
    marks.push(curve(|point| point.loss, "#a9c8e8", 1.0));
    marks.push(curve(|point| point.smoothed, "#1f5fa8", 2.0));
    if let Some(point) = suggestion {
        let (cx, cy) = (x.place(point.rate.log10()), y.place(point.smoothed));
        marks.push(format!(
            r##"<path d="M{cx:.1} {cy:.1}V{BOTTOM}" stroke="#d1495b" stroke-dasharray="4"/>"##
        ));
        marks.push(format!(r##"<circle cx="{cx:.1}" cy="{cy:.1}" r="5" fill="#d1495b"/>"##));
    }
    marks
}

fn tick_label(value: f64) -> String {
    // Passing through f32 hides the rounding in a product such as 3 × 0.1.
    if (1e-4..1e6).contains(&value.abs()) { (value as f32).to_string() } else { number(value) }
}
