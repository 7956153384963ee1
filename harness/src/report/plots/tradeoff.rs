//! Quality against memory, and against speed: a point for each arm, with its intervals.
//!
//! The divergence spans decades, so its scale is logarithmic. An arm that has none, as the one that the others answer
//! to, is a dashed line at its cost.

use super::canvas::{self, FONT, GREY, GRID, LETTER, Sheet, TITLES, colour, text};
use crate::experiment::Arm;
use crate::format::plain;
use crate::metric::Metric;
use crate::report::Report;
use crate::stats::{Estimate, tidy};
use crate::table::{Table, shown};
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use std::collections::HashSet;

const SIZE: (u32, u32) = (860, 520);

/// With more points than this, names would hide them.
const MOST_NAMED: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Cost {
    Memory,
    Speed,
}

impl Cost {
    pub fn name(self) -> &'static str {
        ["quality_vs_memory", "quality_vs_speed"][self as usize]
    }

    pub fn title(self) -> &'static str {
        ["quality against memory", "quality against speed"][self as usize]
    }
}

struct Point {
    name: String,
    /// The number of its setup among those that are shown.
    series: usize,
    cost: Estimate,
    kl: Estimate,
}

fn ends(figure: &Estimate) -> [f64; 2] {
    figure.interval.map_or([figure.value; 2], |interval| [interval.low, interval.high])
}

pub fn drawn(report: &Report) -> impl Iterator<Item = Cost> {
    [Cost::Memory, Cost::Speed].into_iter().filter(|&cost| points(report, cost).0.len() > 1)
}

/// The points, and what their axis of cost shows.
fn points(report: &Report, cost: Cost) -> (Vec<Point>, &'static str) {
    let scored = || report.assessment.results.iter().filter(|result| result.figures.contains_key(&Metric::KlMean));
    let varies = |metric| {
        let mut values = scored().filter_map(|result| result.figures.get(&metric));
        values.next().is_some_and(|first| values.any(|other| other != first))
    };
    let (metrics, axis): (&[_], _) = match (cost, varies(Metric::ModelSize), varies(Metric::Kv)) {
        (Cost::Speed, ..) => (&[Metric::Decode], "decode tok/s (higher is better; median and interval)"),
        (_, false, true) => (&[Metric::Kv], "KV MiB (lower is better)"),
        (_, true, false) => (&[Metric::ModelSize], "model MiB (lower is better)"),
        _ => (&[Metric::ModelSize, Metric::Kv], "model and KV MiB (lower is better)"),
    };
    let (mut points, mut setups, mut seen) = (Vec::new(), std::collections::HashMap::new(), HashSet::new());
    for result in scored() {
        let parts: Option<Vec<_>> = metrics.iter().map(|metric| result.figures.get(metric).copied()).collect();
        let Some((arm, parts)) = report.experiment.arm(&result.arm).zip(parts) else { continue };
        let name = if cost == Cost::Memory { without_workload(arm) } else { arm.name.clone() };
        let cost = if let [only] = parts[..] { only } else { Estimate::point(parts.iter().map(|x| x.value).sum()) };
        let next = setups.len();
        let series = *setups.entry(arm.setup).or_insert(next);
        if seen.insert(name.clone()) {
            points.push(Point { name, series, cost, kl: result.figures[&Metric::KlMean] });
        }
    }
    shorten(&mut points);
    (points, axis)
}

/// Arms that differ only in their workload take the same memory, and are one point.
fn without_workload(arm: &Arm) -> String {
    let is_loaded = |settings: &Table, key: &String| key == "model" || settings.contains_key(key);
    let words = arm.settings.iter().filter(|(key, _)| !is_loaded(&arm.engine, key) && *key != "build");
    let name =
        words.fold(arm.name.clone(), |name, (key, value)| name.replacen(&format!("{key}={}", shown(value)), "", 1));
    if name.trim().is_empty() { arm.name.clone() } else { name.split_whitespace().collect::<Vec<_>>().join(" ") }
}

/// Drops the folder or the repository that every name starts with.
fn shorten(points: &mut [Point]) {
    let Some(first) = points.first().map(|point| point.name.clone()) else { return };
    let mut starts = first.rmatch_indices(['/', '\\', ':']).map(|(at, _)| &first[..=at]);
    if let Some(start) = starts.find(|start| points.iter().all(|point| point.name.starts_with(start))) {
        points.iter_mut().for_each(|point| drop(point.name.drain(..start.len())));
    }
}

pub fn draw(report: &Report, cost: Cost, titles: [String; 2]) -> Result<String> {
    let (points, axis) = points(report, cost);
    let (placed, lossless): (Vec<_>, Vec<_>) = points.iter().partition(|point| point.kl.value > 0.0);
    let most = points.iter().map(|point| ends(&point.cost)[1]).fold(1e-9, f64::max);
    // A wide interval may stretch the scale by a decade, and no more.
    let reach =
        placed.iter().flat_map(|Point { kl, .. }| ends(kl).map(|end| end.clamp(kl.value / 10.0, kl.value * 10.0)));
    let decades: Vec<f64> = reach.map(|end| tidy(end.log10())).collect();
    let bottom = decades.iter().copied().reduce(f64::min).unwrap_or(-3.0).floor();
    let top = decades.iter().copied().fold(bottom + 1.0, f64::max).ceil();
    let height = |kl: f64| tidy(kl.log10()).clamp(bottom, top);

    canvas::draw(SIZE, titles, |sheet| {
        let mut chart = ChartBuilder::on(sheet)
            .margin_top(TITLES + 10)
            .margin_left(12)
            .margin_right(30)
            .margin_bottom(12)
            .x_label_area_size(50)
            .y_label_area_size(60 + LETTER * bottom.abs() as u32)
            .build_cartesian_2d(0.0..most * 1.15, bottom..top)?;
        let decade = |power: &f64| {
            let is_whole = (power - power.round()).abs() < 1e-6;
            if is_whole { tidy(10f64.powi(power.round() as i32)).to_string() } else { String::new() }
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels(8)
            .y_labels((top - bottom) as usize + 1)
            .x_label_formatter(&|value| tidy(*value).to_string())
            .y_label_formatter(&decade)
            .label_style((FONT, 15))
            .x_desc(axis)
            .y_desc("mean KL in nats (lower is better; 95% interval)")
            .draw()?;
        let mut labels = Vec::new();
        for point in &lossless {
            let x = point.cost.value;
            chart.draw_series(DashedLineSeries::new([(x, bottom), (x, top)], 5, 4, GREY.into()))?;
            let (x, y) = chart.backend_coord(&(x, top));
            labels.push((format!("{:.50} (KL 0)", plain(&point.name)), (x, y + 22), GREY));
        }
        for point in &placed {
            let (x, y, colour) = (point.cost.value, height(point.kl.value), colour(point.series));
            let whiskers = [ends(&point.kl).map(|kl| (x, height(kl))), ends(&point.cost).map(|x| (x, y))];
            chart.draw_series(whiskers.map(|whisker| PathElement::new(whisker, colour)))?;
            chart.draw_series([Circle::new((x, y), 5, colour.filled())])?;
            labels.push((format!("{:.50}", plain(&point.name)), chart.backend_coord(&(x, y)), colour));
        }
        if labels.len() <= MOST_NAMED { name_points(sheet, &labels) } else { Ok(()) }
    })
}

/// Writes each name at the nearest place beside its point where it covers no other name or point.
fn name_points(sheet: &Sheet, labels: &[(String, (i32, i32), RGBColor)]) -> Result<()> {
    // Each is a left and a right edge, and the middle of a line.
    let mut taken: Vec<_> = labels.iter().map(|&(_, (x, y), _)| (x - 6, x + 6, y)).collect();
    for (name, (x, y), colour) in labels {
        let width = (LETTER * name.chars().count() as u32) as i32;
        let rises = (0..12).map(|step| if step % 2 == 0 { -13 - 8 * step } else { 5 + 8 * step });
        let mut places = rises.flat_map(|rise| [(x + 8, x + 8 + width, y + rise), (x - 8 - width, x - 8, y + rise)]);
        let is_free = |&(left, right, line): &(i32, i32, i32)| {
            let is_clear = |other: &(i32, i32, i32)| right < other.0 || other.1 < left || (line - other.2).abs() >= 13;
            left > 90 && right < SIZE.0 as i32 && line > TITLES as i32 && taken.iter().all(is_clear)
        };
        let place @ (left, right, line) = places.find(is_free).unwrap_or((x + 8, x + 8 + width, *y));
        let (side, edge) = if left > *x { (HPos::Left, left) } else { (HPos::Right, right) };
        if (line - y).abs() > 13 {
            sheet.draw(&PathElement::new([(*x, *y), (edge, line)], colour.mix(0.4)))?;
        }
        sheet.draw_text(name, &text(15, side), (edge, line))?;
        taken.push(place);
    }
    Ok(())
}
