//! Latency against throughput: a line through the arms that differ only in their rate of requests.

use super::canvas::{self, FONT, GRID, LETTER, TITLES, colour, text};
use crate::format::plain;
use crate::metric::Metric;
use crate::report::Report;
use crate::stats::tidy;
use crate::table::shown;
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

#[derive(Clone, Copy)]
pub struct Latency {
    metric: Metric,
    pub name: &'static str,
    pub title: &'static str,
}

const LATENCIES: [Latency; 2] = [
    Latency { metric: Metric::TtftP99, name: "ttft_vs_throughput", title: "TTFT against throughput" },
    Latency { metric: Metric::GapP99, name: "itl_vs_throughput", title: "token gaps against throughput" },
];

/// The rate, the throughput and the latency.
type Point = [f64; 3];

pub fn drawn(report: &Report) -> impl Iterator<Item = Latency> {
    LATENCIES.into_iter().filter(|latency| !lines(report, latency.metric).is_empty())
}

fn lines(report: &Report, metric: Metric) -> Vec<(String, Vec<Point>)> {
    let mut lines = Vec::<(String, Vec<Point>)>::new();
    for result in &report.assessment.results {
        let Some(arm) = report.experiment.arm(&result.arm) else { continue };
        let [total, latency] = [Metric::Total, metric].map(|metric| Some(result.figures.get(&metric)?.value));
        let (Some(rate), Some(total), Some(latency)) = (arm.workload.request_rate, total, latency) else { continue };
        let word = arm.settings.get("request_rate").map(|rate| format!("request_rate={}", shown(rate)));
        let words: Vec<_> = arm.name.split(' ').filter(|own| Some(*own) != word.as_deref()).collect();
        let name = format!("{:.60}", plain(&words.join(" ")));
        match lines.iter_mut().find(|(known, _)| *known == name) {
            Some((_, points)) => points.push([rate, total, latency]),
            None => lines.push((name, vec![[rate, total, latency]])),
        }
    }
    lines.iter_mut().for_each(|(_, points)| points.sort_by(|a, b| a[0].total_cmp(&b[0])));
    lines
}

pub fn draw(report: &Report, Latency { metric, .. }: Latency, titles: [String; 2]) -> Result<String> {
    let lines = lines(report, metric);
    let most = |axis: usize| lines.iter().flat_map(|(_, points)| points).map(|point| point[axis]).fold(1e-9, f64::max);
    let right = 50 + LETTER * lines.iter().map(|(name, _)| name.chars().count() as u32).max().unwrap_or(0);
    canvas::draw((810 + right, 520), titles, |sheet| {
        let mut chart = ChartBuilder::on(sheet)
            .margin_top(TITLES + 10)
            .margin_left(12)
            .margin_right(right)
            .margin_bottom(12)
            .x_label_area_size(50)
            .y_label_area_size(76)
            .build_cartesian_2d(0.0..most(1) * 1.1, 0.0..most(2) * 1.1)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels(8)
            .y_labels(8)
            .x_label_formatter(&|value| tidy(*value).to_string())
            .y_label_formatter(&|value| tidy(*value).to_string())
            .label_style((FONT, 15))
            .x_desc("generated tok/s of all requests (each point names its requests a second)")
            .y_desc(format!("{} (lower is better)", metric.title()))
            .draw()?;
        for (series, (name, points)) in lines.iter().enumerate() {
            let (colour, places) = (colour(series), points.iter().map(|point| (point[1], point[2])));
            chart.draw_series(LineSeries::new(places.clone(), colour.stroke_width(2)))?;
            chart.draw_series(places.map(|place| Circle::new(place, 4, colour.filled())))?;
            for &[rate, total, latency] in points {
                let (x, y) = chart.backend_coord(&(total, latency));
                sheet.draw_text(&rate.to_string(), &text(15, HPos::Right).color(&colour), (x - 5, y - 11))?;
            }
            sheet.draw_text(name, &text(15, HPos::Left).color(&colour), (822, 84 + 22 * series as i32))?;
        }
        Ok(())
    })
}
