//! A bar chart for each main metric.

use super::canvas::{self, FONT, GRID, LETTER, TITLES, text};
use crate::assess::ArmResult;
use crate::format::{estimate, number, plain};
use crate::metric::{Better, Fold, Metric};
use crate::report::Report;
use crate::stats::Estimate;
use crate::table::shown;
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use std::collections::HashMap;

const METRICS: [Metric; 7] =
    [Metric::Decode, Metric::Prefill, Metric::Ttft, Metric::Total, Metric::HitRate, Metric::Kv, Metric::VramPeak];

const ROW: u32 = 24;

/// The metrics that are worth a chart: a speed that was measured, or anything else in which arms differ.
pub fn drawn(report: &Report) -> impl Iterator<Item = Metric> {
    METRICS.into_iter().filter(|&metric| report.shows(metric)).filter(|metric| {
        let mut values = report.assessment.results.iter().filter_map(|result| result.figures.get(metric));
        values.next().is_some_and(|first| metric.fold() == Fold::Timed || values.any(|other| other != first))
    })
}

struct Bar<'a> {
    result: &'a ArmResult,
    /// Counts the different names of arms, without the setting that the colour shows.
    group: usize,
    series: String,
}

/// Colour goes to the setting under test: the program, or else the first swept option.
fn bars(report: &Report) -> Vec<Bar<'_>> {
    let (experiment, keys) = (&report.experiment, report.experiment.keys());
    let is_in_names = |key: &&str| experiment.arms.iter().all(|arm| arm.name.contains(&format!("{key}=")));
    let is_option = |key: &&str| experiment.arms.iter().any(|arm| arm.engine.contains_key(*key));
    let key = ["build", "peer"]
        .into_iter()
        .chain(keys.iter().copied().filter(is_option))
        .chain(keys.clone())
        .find(is_in_names);
    let (mut bars, mut groups) = (Vec::new(), HashMap::new());
    for result in &report.assessment.results {
        let value =
            key.and_then(|key| Some(format!("{key}={}", shown(experiment.arm(&result.arm)?.settings.get(key)?))));
        let series = value.unwrap_or_default();
        let group = if series.is_empty() { String::new() } else { result.arm.replacen(&series, "", 1) };
        let next = groups.len();
        bars.push(Bar { result, group: *groups.entry(group).or_insert(next), series });
    }
    bars.sort_by_key(|bar| bar.group);
    bars
}

pub fn draw(report: &Report, metric: Metric, titles: [String; 2]) -> Result<String> {
    let bars = bars(report);
    let (mut series, mut numbers) = (Vec::new(), HashMap::new());
    for bar in bars.iter().filter(|bar| !bar.series.is_empty()) {
        numbers.entry(&*bar.series).or_insert_with(|| {
            series.push(&*bar.series);
            series.len() - 1
        });
    }
    // Groups are half a row apart.
    let depth = |at: usize| at as f64 + 0.7 + 0.5 * bars[at].group as f64;
    let rows = depth(bars.len() - 1) + 0.7;
    let label = |bar: &Bar| format!("{:.80}", plain(&bar.result.arm));
    let left = 24 + LETTER * bars.iter().map(|bar| label(bar).chars().count() as u32).max().unwrap_or(0);
    let right = 50 + LETTER * series.iter().map(|name| name.chars().count().min(60) as u32).max().unwrap_or(0);
    let top = |figure: &Estimate| figure.interval.map_or(figure.value, |interval| interval.high);
    let most = bars.iter().filter_map(|bar| bar.result.figures.get(&metric)).map(top).fold(1e-9, f64::max);

    // The figures stand to the right of their bars.
    let room = if metric.fold() == Fold::Timed { 1.4 } else { 1.14 };

    let size = ((left + 560 + right).max(860), 124 + (rows * f64::from(ROW)) as u32);
    canvas::draw(size, titles, |root| {
        let mut chart = ChartBuilder::on(root)
            .margin_top(TITLES)
            .margin_left(left)
            .margin_right(right)
            .margin_bottom(12)
            .x_label_area_size(50)
            .build_cartesian_2d(0.0..most * room, -rows..0.0)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels(8)
            .x_label_formatter(&|value| crate::stats::tidy(*value).to_string())
            .label_style((FONT, 15))
            .x_desc(axis(metric))
            .draw()?;

        let colour = |name: &str| canvas::colour(*numbers.get(name).unwrap_or(&0)).filled();
        for (at, bar) in bars.iter().enumerate() {
            let (y, figure) = (-depth(at), bar.result.figures.get(&metric));
            let beside = |x: f64, shift: i32| {
                let (x, y) = chart.backend_coord(&(x, y));
                (x + shift, y)
            };
            root.draw_text(&label(bar), &text(15, HPos::Right), beside(0.0, -8))?;
            let absent = if bar.result.stop.is_some() { bar.result.status() } else { "not measured" };
            let value = figure.map_or(absent.to_owned(), |figure| estimate(figure, number));
            root.draw_text(&value, &text(15, HPos::Left), beside(figure.map_or(0.0, top), 6))?;
            let Some(figure) = figure else { continue };
            chart.draw_series([Rectangle::new([(0.0, y + 0.4), (figure.value, y - 0.4)], colour(&bar.series))])?;
            let whisker = |interval: crate::stats::Interval| {
                let end = |x| [(x, y), (x, y + 0.2), (x, y - 0.2), (x, y)];
                PathElement::new([end(interval.low), end(interval.high)].concat(), BLACK)
            };
            chart.draw_series(figure.interval.map(whisker))?;
        }
        for (name, row) in series.iter().zip(0..) {
            let (x, y) = ((size.0 - right) as i32 + 12, 78 + 22 * row);
            root.draw(&Rectangle::new([(x, y - 7), (x + 14, y + 7)], colour(name)))?;
            root.draw_text(&format!("{:.60}", plain(name)), &text(15, HPos::Left), (x + 20, y))?;
        }
        Ok(())
    })
}

fn axis(metric: Metric) -> String {
    let better = if metric.better() == Better::Higher { "higher" } else { "lower" };
    let kind = if metric.fold() == Fold::Timed { "; median and interval" } else { "" };
    format!("{} ({better} is better{kind})", metric.title())
}
