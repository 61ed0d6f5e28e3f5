//! Draws series as a grid of SVG charts.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use super::axis::{Axis, label};
use super::series::{Point, Series, Spread};

const COLUMNS: usize = 2;
const CELL_WIDTH: usize = 480;
const CELL_HEIGHT: usize = 310;
// The plot's edges within its cell.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 455.0;
const TOP: f64 = 62.0;
const BOTTOM: f64 = 262.0;
/// The stages that share a chart, in colours that stay apart for colour-blind readers.
const STAGES: [(&str, &str); 4] =
    [("train", "#0072b2"), ("val", "#d55e00"), ("test", "#009e73"), ("", "#555")];
/// A curve with no more points than this has a dot on each.
const FEW_POINTS: usize = 30;
const SECOND_LINE: &str = r#"<title>Learning curves</title><rect width="100%" height="100%" fill="white"/>"#;

struct Curve<'a> {
    /// An index into [`STAGES`].
    stage: usize,
    series: &'a Series,
}

pub(super) fn draw(metrics: &BTreeMap<String, Series>) -> Result<String, fmt::Error> {
    let mut charts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, series) in metrics {
        let (stage, title) = split_stage(name);
        // The loss comes first.
        charts.entry((!title.contains("loss"), title)).or_default().push(Curve { stage, series });
    }
    let last_step = metrics.values().flat_map(Series::points).map(|point| point.last_step).max();
    let steps = Axis::of_steps(last_step.unwrap_or(0));
    let width = CELL_WIDTH * charts.len().clamp(1, COLUMNS);
    let height = CELL_HEIGHT * charts.len().div_ceil(COLUMNS).max(1);

    let mut svg = String::new();
    write!(svg, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#)?;
    writeln!(
        svg,
        r##"viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#333">"##
    )?;
    writeln!(svg, "{SECOND_LINE}")?;
    if charts.is_empty() {
        writeln!(svg, r#"<text x="50%" y="50%" text-anchor="middle">No metrics were logged.</text>"#)?;
    }
    for (index, ((_, title), mut curves)) in charts.into_iter().enumerate() {
        let (x, y) = (index % COLUMNS * CELL_WIDTH, index / COLUMNS * CELL_HEIGHT);
        curves.sort_by_key(|curve| curve.stage);
        writeln!(svg, r#"<g transform="translate({x} {y})">"#)?;
        Chart { svg: &mut svg, steps: &steps, values: value_axis(&curves) }.draw(title, &curves)?;
        writeln!(svg, "</g>")?;
    }
    writeln!(svg, "</svg>")?;
    Ok(svg)
}

/// Whether [`draw`] wrote the file that has this `start`.
pub(super) fn is_own(start: &[u8]) -> bool {
    String::from_utf8_lossy(start).lines().nth(1) == Some(SECOND_LINE)
}

fn split_stage(name: &str) -> (usize, &str) {
    let unstaged = STAGES.len() - 1;
    let staged = STAGES[..unstaged]
        .iter()
        .enumerate()
        .find_map(|(index, (stage, _))| Some((index, name.strip_prefix(stage)?.strip_prefix(['_', '/'])?)));
    staged.unwrap_or((unstaged, name))
}

fn value_axis(curves: &[Curve]) -> Axis {
    let spreads = curves.iter().flat_map(|curve| curve.series.points()).filter_map(|point| point.finite);
    let range = spreads.map(|spread| (spread.min, spread.max)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let (min, max) = range.unwrap_or((0.0, 1.0));
    Axis::of_values(min, max)
}

struct Chart<'a> {
    svg: &'a mut String,
    steps: &'a Axis,
    values: Axis,
}

impl Chart<'_> {
    fn x(&self, step: f64) -> f64 {
        LEFT + self.steps.place(step) * (RIGHT - LEFT)
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM - self.values.place(value) * (BOTTOM - TOP)
    }

    fn draw(&mut self, title: &str, curves: &[Curve]) -> fmt::Result {
        let scale = if self.values.is_logarithmic() { " (log scale)" } else { "" };
        write!(self.svg, r#"<text x="{LEFT}" y="30" font-size="14"><tspan font-weight="bold">"#)?;
        writeln!(self.svg, "{}</tspan>{scale}</text>", escaped(title))?;
        self.grid()?;
        for (index, curve) in curves.iter().enumerate() {
            let (stage, colour) = STAGES[curve.stage];
            let x = LEFT + (RIGHT - LEFT) * index as f64 / curves.len().max(3) as f64;
            let latest = curve.series.latest().map(|value| label(value, 4)).unwrap_or_default();
            writeln!(self.svg, r#"<g fill="{colour}" stroke="{colour}" stroke-width="0">"#)?;
            writeln!(self.svg, r#"<text x="{x:.1}" y="49">● {stage} {latest}</text>"#)?;
            self.curve(curve.series.points())?;
            writeln!(self.svg, "</g>")?;
        }
        let mut points = curves.iter().flat_map(|curve| curve.series.points());
        if !points.all(Point::is_all_finite) {
            self.text(RIGHT, BOTTOM + 34.0, "end", "× NaN or infinite")?;
        }
        Ok(())
    }

    fn grid(&mut self) -> fmt::Result {
        for value in self.values.ticks().collect::<Vec<_>>() {
            let y = self.y(value);
            writeln!(self.svg, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e4e4e4"/>"##)?;
            self.text(LEFT - 6.0, y + 4.0, "end", &label(value, 7))?;
        }
        for step in self.steps.ticks() {
            let x = self.x(step);
            writeln!(self.svg, r##"<path d="M{x:.1} {BOTTOM}v4" stroke="#888"/>"##)?;
            self.text(x, BOTTOM + 17.0, "middle", &label(step, 7))?;
        }
        writeln!(self.svg, r##"<path d="M{LEFT} {BOTTOM}H{RIGHT}" stroke="#888"/>"##)?;
        self.text(f64::midpoint(LEFT, RIGHT), BOTTOM + 34.0, "middle", "step")
    }

    fn curve(&mut self, points: &[Point]) -> fmt::Result {
        // The line breaks where no value is finite.
        for stretch in points.split(|point| point.finite.is_none()).filter(|stretch| !stretch.is_empty()) {
            let trace = |value: fn(Spread) -> f64| -> Vec<_> {
                let place = |point: &Point| Some((self.x(point.middle_step()), self.y(value(point.finite?))));
                stretch.iter().filter_map(place).collect()
            };
            let (means, lows, highs) = (trace(|at| at.mean), trace(|at| at.min), trace(|at| at.max));
            if lows != highs {
                let band = coordinates(lows.iter().chain(highs.iter().rev()));
                writeln!(self.svg, r#"<polygon points="{band}" opacity="0.2"/>"#)?;
            }
            let line = coordinates(means.iter());
            writeln!(self.svg, r#"<polyline points="{line}" fill="none" stroke-width="1.5"/>"#)?;
            for (x, y) in means.iter().filter(|_| points.len() <= FEW_POINTS || means.len() == 1) {
                writeln!(self.svg, r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.5"/>"#)?;
            }
        }
        for point in points.iter().filter(|point| !point.is_all_finite()) {
            self.text(self.x(point.middle_step()), TOP, "middle", "×")?;
        }
        Ok(())
    }

    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) -> fmt::Result {
        writeln!(self.svg, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
    }
}

fn coordinates<'a>(points: impl Iterator<Item = &'a (f64, f64)>) -> String {
    points.map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
}

/// A title as XML text that fits above its chart.
fn escaped(title: &str) -> String {
    const MOST_LETTERS: usize = 36;
    let mut letters: Vec<_> = title.chars().collect();
    if letters.len() > MOST_LETTERS {
        // Long names tend to differ at one end or the other.
        letters.splice(MOST_LETTERS / 2..=letters.len() - MOST_LETTERS / 2, ['…']);
    }
    let escape = |letter: char| match letter {
        '&' => "&amp;".to_owned(),
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        _ if letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}') => " ".to_owned(),
        _ => letter.to_string(),
    };
    letters.into_iter().map(escape).collect()
}
