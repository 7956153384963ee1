//! The error of every operation, by layer, on a logarithmic scale.

use super::Measured;
use crate::report::plots::canvas::{self, FONT, GREY, GRID, LETTER, TITLES, colour};
use anyhow::Result;
use plotters::prelude::*;

/// The decades that are shown at most. What lies beyond is drawn at the edge.
const REACH: [f64; 2] = [-8.0, 6.0];

/// With `bounded`, a height is a share of an allowance, and 1 is the limit.
pub fn by_layer(operations: &[Measured], bounded: bool, model: &str) -> Result<String> {
    let decade = |operation: &Measured| operation.height.log10().clamp(REACH[0], REACH[1]);
    let erring = || operations.iter().filter(|operation| operation.height > 0.0);
    let bottom = erring().map(decade).fold(-2.0, f64::min).floor();
    let top = erring().map(decade).fold(if bounded { 1.0 } else { 0.0 }, f64::max).ceil();
    let layers = operations.iter().map(|operation| operation.place.layer).max().unwrap_or(0);
    let (title, axis) = match bounded {
        true => ("Each operation against the truth", "error, as a multiple of what is allowed"),
        false => ("Each operation that differs between the settings", "difference, as a share of the result's size"),
    };
    canvas::draw((860, 460), [title.to_owned(), model.to_owned()], |sheet| {
        let (left, right) = (-0.6, layers as f64 + 0.6);
        let mut chart = ChartBuilder::on(sheet)
            .margin(12)
            .margin_top(TITLES + 10)
            .x_label_area_size(50)
            .y_label_area_size(60 + LETTER * bottom.abs().max(top) as u32)
            .build_cartesian_2d(left..right, bottom..top)?;
        let whole =
            |value: f64, shown: String| if (value - value.round()).abs() < 1e-6 { shown } else { String::new() };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .x_labels(layers.min(20) + 2)
            .y_labels((top - bottom) as usize + 1)
            .x_label_formatter(&|layer| whole(*layer, format!("{:.0}", layer.abs())))
            .y_label_formatter(&|power| {
                whole(*power, format!("{:.*}", (-power.round()).max(0.0) as usize, 10f64.powf(*power)))
            })
            .label_style((FONT, 15))
            .x_desc("block (the last is the head)")
            .y_desc(axis)
            .draw()?;
        if bounded {
            chart.draw_series(DashedLineSeries::new([(left, 0.0), (right, 0.0)], 6, 4, GREY.into()))?;
        }
        for (series, (name, shift)) in [("prompt kernels", -0.12), ("decode kernels", 0.12)].into_iter().enumerate() {
            let point = |operation: &Measured| {
                let size = if bounded && operation.is_wrong { 6 } else { 3 };
                Circle::new((operation.place.layer as f64 + shift, decade(operation)), size, colour(series).filled())
            };
            let points = erring().filter(|operation| usize::from(operation.place.decode) == series).map(point);
            chart.draw_series(points)?.label(name).legend(move |at| Circle::new(at, 4, colour(series).filled()));
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8))
            .draw()?)
    })
}
