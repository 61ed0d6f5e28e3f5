//! Arranges the metrics into charts.

use std::collections::BTreeMap;

use fulmen_plot::{Axis, Chart, Curve, format_number};

use super::series::{Point, Series};

pub(super) const TITLE: &str = "Learning curves";
/// The stages that share a chart, in colours that stay apart for colour-blind readers.
const STAGES: [(&str, u32); 4] = [("train", 0x0072b2), ("val", 0xd55e00), ("test", 0x009e73), ("", 0x555555)];
/// A curve with no more points than this has a dot on each.
const FEW_POINTS: usize = 30;

pub(super) fn draw(metrics: &BTreeMap<String, Series>) -> String {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, series) in metrics {
        let (stage, title) = split_stage(name);
        // The key sorts the charts of losses first.
        groups.entry((!title.contains("loss"), title)).or_default().push((stage, series));
    }
    if groups.is_empty() {
        groups.insert((false, "No metrics were logged."), Vec::new());
    }
    let last_step = metrics.values().flat_map(Series::points).map(|point| point.last_step).max();
    let steps = Axis::steps(last_step.unwrap_or(0));
    let charts: Vec<_> = groups.into_iter().map(|((_, title), group)| chart(title, group, steps)).collect();
    fulmen_plot::to_svg(TITLE, &charts, (480, 310))
}

/// An index into [`STAGES`], and the name without that stage's prefix.
fn split_stage(name: &str) -> (usize, &str) {
    let unstaged = STAGES.len() - 1;
    let staged = STAGES[..unstaged]
        .iter()
        .enumerate()
        .find_map(|(index, (stage, _))| Some((index, name.strip_prefix(stage)?.strip_prefix(['_', '/'])?)));
    staged.unwrap_or((unstaged, name))
}

fn chart(title: &str, mut group: Vec<(usize, &Series)>, steps: Axis) -> Chart {
    group.sort_by_key(|(stage, _)| *stage);
    let spreads = || group.iter().flat_map(|(_, series)| series.points()).filter_map(|point| point.finite);
    let min = spreads().map(|spread| spread.min).fold(f64::INFINITY, f64::min);
    let max = spreads().map(|spread| spread.max).fold(f64::NEG_INFINITY, f64::max);
    // A linear axis would flatten most of a curve that spans such a range.
    let (values, note) = if min > 0.0 && max / min > 100.0 {
        (Axis::logarithmic(min, max), " (log scale)")
    } else {
        (Axis::linear(min, max), "")
    };
    let curves = group.iter().map(|&(stage, series)| curve(STAGES[stage], series)).collect();
    Chart { title: shortened(title) + note, x: (steps, "step"), y: (values, ""), curves }
}

fn curve((stage, colour): (&str, u32), series: &Series) -> Curve {
    let latest = series.latest().map(|value| format_number(value, 4)).unwrap_or_default();
    let plotted = |point: &Point| {
        let spread = point.finite?;
        Some(fulmen_plot::Point { x: point.middle_step(), y: spread.mean, band: [spread.min, spread.max] })
    };
    let points = series.points();
    Curve {
        label: format!("{stage} {latest}"),
        colour,
        points: points.iter().map(plotted).collect(),
        has_dots: points.len() <= FEW_POINTS,
        not_finite: points.iter().filter(|point| !point.is_all_finite()).map(Point::middle_step).collect(),
    }
}

/// Cuts the middle out of a title that would not fit, since long names tend to differ at their ends.
fn shortened(title: &str) -> String {
    const MOST_LETTERS: usize = 36;
    let mut letters: Vec<_> = title.chars().collect();
    if letters.len() > MOST_LETTERS {
        letters.splice(MOST_LETTERS / 2..=letters.len() - MOST_LETTERS / 2, ['…']);
    }
    letters.into_iter().collect()
}
