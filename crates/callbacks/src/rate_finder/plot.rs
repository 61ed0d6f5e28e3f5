//! Draws a sweep as SVG.

use fulmen_plot::{Axis, Chart, Curve, Point};

use super::SweepPoint;

pub(super) fn draw(points: &[SweepPoint], suggestion: Option<&SweepPoint>) -> String {
    let title = match (points, suggestion) {
        ([], _) => "No step had a finite loss".to_owned(),
        (_, None) => "No suggestion: the loss does not fall".to_owned(),
        (_, Some(point)) => format!("Suggested learning rate: {:.1e}", point.rate),
    };
    let mut curves = Vec::new();
    if !points.is_empty() {
        curves.push(curve("each step", 0x8ab4de, points.iter().map(|point| (point.rate, point.loss))));
        curves.push(curve("smoothed", 0x1f5fa8, points.iter().map(|point| (point.rate, point.smoothed))));
    }
    if let Some(point) = suggestion {
        let down_to_axis = [(point.rate, point.smoothed), (point.rate, f64::NEG_INFINITY)];
        curves.push(Curve { has_dots: true, ..curve("suggestion", 0xd1495b, down_to_axis) });
    }
    let [first, last] = [points.first(), points.last()].map(|point| point.map_or(1.0, |point| point.rate));
    let (x, y) = ((Axis::logarithmic(first, last), "learning rate"), (loss_axis(points), "loss"));
    fulmen_plot::to_svg(&title, &[Chart { title: title.clone(), x, y, curves }], (720, 420))
}

fn curve(label: &str, colour: u32, points: impl IntoIterator<Item = (f64, f64)>) -> Curve {
    let points = points.into_iter().map(|(x, y)| Some(Point { x, y, band: [y; 2] })).collect();
    Curve { label: label.to_owned(), colour, points, ..Curve::default() }
}

/// The axis stops short of a loss that diverges, which would flatten the part of the curve that matters.
fn loss_axis(points: &[SweepPoint]) -> Axis {
    let lowest = points.iter().map(|point| point.loss).fold(f64::INFINITY, f64::min);
    let highest = points.iter().map(|point| point.smoothed).fold(f64::NEG_INFINITY, f64::max);
    let start = points[..points.len().div_ceil(4)].iter().map(|point| point.loss).fold(lowest, f64::max);
    let top = if start > lowest { highest.max(start).min(start + (start - lowest) / 2.0) } else { highest };
    Axis::linear(lowest, top)
}
