//! One series as SVG: its points with their intervals, its levels, and a line at each change point.

use super::series::Series;
use crate::format::{change, number, plain};
use crate::metric::Better;
use crate::report::plots::canvas::{self, FONT, GREY, GRID, TITLES, colour, text};
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

const SIZE: (u32, u32) = (640, 300);

/// The most commits that the axis names.
const LABELS: usize = 7;

pub fn draw(Series { metric, points, steps }: &Series) -> Result<String> {
    let values = || points.iter().map(|point| point.value);
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
    let room = (0.3 * (most - least)).max(0.03 * most.abs()).max(1e-9);
    let (bottom, top) = ((least - room).max(least.min(0.0)), most + room);
    let better = if metric.better() == Better::Higher { "higher is better" } else { "lower is better" };
    canvas::draw(SIZE, [metric.title().to_owned(), format!("{}, {better}", metric.name())], |sheet| {
        let mut chart = ChartBuilder::on(sheet)
            .margin_top(TITLES + 10)
            .margin_right(24)
            .margin_bottom(30)
            .y_label_area_size(70)
            .build_cartesian_2d(-0.5..points.len() as f64 - 0.5, bottom..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).bold_line_style(GRID).y_labels(6).label_style((FONT, 15));
        mesh.y_label_formatter(&|value| number(crate::stats::tidy(*value))).draw()?;
        let places = || points.iter().zip(0..).map(|(point, at)| (f64::from(at), point));
        let whisker = |(x, point): (f64, &super::series::Point)| {
            PathElement::new(point.range.map(|end| (x, end.clamp(bottom, top))), colour(4))
        };
        chart.draw_series(places().map(whisker))?;
        chart.draw_series(LineSeries::new(places().map(|(x, point)| (x, point.value)), colour(0)))?;
        chart.draw_series(places().map(|(x, point)| Circle::new((x, point.value), 3, colour(0).filled())))?;
        for (x, point) in places().step_by(points.len().div_ceil(LABELS)) {
            let (x, y) = chart.backend_coord(&(x, bottom));
            sheet.draw_text(&plain(&point.label), &text(14, HPos::Center).color(&GREY), (x, y + 14))?;
        }
        for (step, row) in steps.iter().zip([0, 1].into_iter().cycle()) {
            let (x, colour) = (step.at as f64 - 0.5, colour(if step.is_better(*metric) { 2 } else { 5 }));
            chart.draw_series(DashedLineSeries::new([(x, bottom), (x, top)], 5, 4, colour.stroke_width(2)))?;
            let (x, y) = chart.backend_coord(&(x, top));
            let words = format!("{} {}", plain(&points[step.at].label), step.ratio().map(change).unwrap_or_default());
            let side = if x > SIZE.0 as i32 - 70 { HPos::Right } else { HPos::Center };
            sheet.draw_text(&words, &text(15, side).color(&colour), (x, y - 8 - 13 * row))?;
        }
        Ok(())
    })
}
