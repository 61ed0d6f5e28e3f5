//! Draws a grid of charts with plotters.
//!
//! plotters rounds coordinates to whole units, so the sizes here are in half pixels, to keep lines smooth.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Axis;

const COLUMNS: usize = 2;
const INK: RGBColor = RGBColor(0x33, 0x33, 0x33);
/// The left edge of the title, the legend and the plot.
const LEFT: i32 = 160;

/// A plot with a title, and a name for each axis. With no curves, only its title is drawn.
pub struct Chart {
    pub title: String,
    pub x: (Axis, &'static str),
    pub y: (Axis, &'static str),
    /// At most four fit in the legend.
    pub curves: Vec<Curve>,
}

/// A line, and its entry in the legend.
#[derive(Default)]
pub struct Curve {
    pub label: String,
    /// `0xRRGGBB`.
    pub colour: u32,
    /// The line breaks at each `None`.
    pub points: Vec<Option<Point>>,
    /// Whether each point has a dot. A point that no line reaches always has one.
    pub has_dots: bool,
    /// The `x` of each value that was NaN or infinite, to mark with a cross.
    pub not_finite: Vec<f64>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The bottom and top of the shaded band around the line.
    pub band: [f64; 2],
}

/// An SVG document with `charts` in two columns, each chart of `width` by `height` pixels.
pub fn to_svg(title: &str, charts: &[Chart], (width, height): (usize, usize)) -> String {
    let (rows, columns) = (charts.len().div_ceil(COLUMNS).max(1), charts.len().clamp(1, COLUMNS));
    let (width, height) = (width * columns, height * rows);
    let (view_width, view_height, mut svg) = (2 * width as u32, 2 * height as u32, String::new());
    let page = SVGBackend::with_string(&mut svg, (view_width, view_height)).into_drawing_area();
    for (chart, area) in charts.iter().zip(page.split_evenly((rows, columns))) {
        chart.draw(&area).expect("drawing into a string cannot fail");
    }
    drop(page);
    // plotters' opening tag is replaced, since it has no way to scale a document or to give it a title.
    let body = svg.split_once('\n').unwrap_or_default().1;
    let size = format!(r#"width="{width}" height="{height}" viewBox="0 0 {view_width} {view_height}""#);
    format!("<svg xmlns=\"http://www.w3.org/2000/svg\" {size}>\n{}\n{body}", second_line(title))
}

/// Whether [`to_svg`] wrote the document that has this `start`, with this `title`.
pub fn has_title(start: &[u8], title: &str) -> bool {
    String::from_utf8_lossy(start).lines().nth(1) == Some(&second_line(title))
}

/// This line must not change, or a run would no longer recognize the picture that an earlier release drew.
fn second_line(title: &str) -> String {
    let title = title.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<title>{title}</title><rect width="100%" height="100%" fill="white"/>"#)
}

impl Chart {
    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<(), Box<dyn Error>> {
        // plotters escapes markup, but not the characters that XML forbids.
        let is_forbidden = |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}');
        let (font, bold) = (("sans-serif", 27).into_font(), ("sans-serif", 32, FontStyle::Bold).into_font());
        area.draw_text(&self.title.replace(is_forbidden, " "), &bold.color(&INK), (LEFT, 36))?;
        if self.curves.is_empty() {
            return Ok(());
        }
        let mut builder = ChartBuilder::on(area);
        builder.margin_top(124).margin_right(50).margin_bottom(16).margin_left(10);
        builder.x_label_area_size(80).y_label_area_size(LEFT - 10);
        let mut plot = builder.build_cartesian_2d(self.x.0, self.y.0)?;
        let mut mesh = plot.configure_mesh();
        mesh.disable_x_mesh().light_line_style(TRANSPARENT).bold_line_style(INK.mix(0.13).stroke_width(2));
        mesh.axis_style(INK.mix(0.6))
            .label_style(font.color(&INK))
            .x_desc(self.x.1)
            .y_desc(self.y.1)
            .draw()?;

        let (width, height) = (area.dim_in_pixel().0 as i32, area.dim_in_pixel().1 as i32);
        let is_shown = |point: &Point| (0.0..=1.0).contains(&self.y.0.fraction(point.y));
        for (index, curve) in (0..).zip(&self.curves) {
            let [_, red, green, blue] = curve.colour.to_be_bytes();
            let colour = RGBColor(red, green, blue);
            let legend_x = LEFT + (width - LEFT - 50) * index / self.curves.len().max(3) as i32;
            area.draw_text(&format!("● {}", curve.label), &font.color(&colour), (legend_x, 80))?;
            // Points beyond the axis are drawn at its end, so joining two would show a false plateau.
            let are_joined = |a: &Option<Point>, b: &Option<Point>| {
                a.zip(*b).is_some_and(|(a, b)| is_shown(&a) || is_shown(&b))
            };
            for stretch in curve.points.chunk_by(are_joined) {
                let points: Vec<Point> = stretch.iter().flatten().copied().collect();
                let edge = |side: usize| points.iter().map(move |point| (point.x, point.band[side]));
                if !edge(0).eq(edge(1)) {
                    let outline: Vec<_> = edge(0).chain(edge(1).rev()).collect();
                    plot.draw_series([Polygon::new(outline, colour.mix(0.2))])?;
                }
                let line = points.iter().map(|point| (point.x, point.y));
                plot.draw_series(LineSeries::new(line, colour.stroke_width(3)))?;
                let dots =
                    points.iter().filter(|point| is_shown(point) && (curve.has_dots || points.len() == 1));
                plot.draw_series(dots.map(|point| Circle::new((point.x, point.y), 5, colour.filled())))?;
            }
            let cross = |&x: &f64| Cross::new((x, f64::INFINITY), 6, colour.stroke_width(2));
            plot.draw_series(curve.not_finite.iter().map(cross))?;
        }
        if self.curves.iter().any(|curve| !curve.not_finite.is_empty()) {
            let style = font.color(&INK).pos(Pos::new(HPos::Right, VPos::Bottom));
            area.draw_text("× NaN or infinite", &style, (width - 50, height - 16))?;
        }
        Ok(())
    }
}
