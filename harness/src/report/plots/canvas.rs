//! What every chart has: its colours, its type, and a white sheet with two lines of title.

use crate::format::plain;
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(153, 153, 153),
];

pub const GREY: RGBColor = RGBColor(90, 90, 90);
pub const GRID: RGBColor = RGBColor(225, 225, 225);
pub const FONT: &str = "sans-serif";

/// About the width of a letter of a label, in pixels.
pub const LETTER: u32 = 7;

/// The pixels at the top that the titles take.
pub const TITLES: u32 = 62;

pub type Sheet<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The colour of the series with this number.
pub fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

/// Text that is centred on its line, and has this side at its place.
pub fn text(size: u32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size).into_font()).pos(Pos::new(side, VPos::Center))
}

/// The SVG of a sheet with a title, a subtitle and whatever `paint` adds.
pub fn draw(size: (u32, u32), titles: [String; 2], paint: impl FnOnce(&Sheet) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    let sheet = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    sheet.fill(&WHITE)?;
    sheet.draw_text(&plain(&titles[0]), &text(21, HPos::Left), (12, 20))?;
    sheet.draw_text(&plain(&titles[1]), &text(14, HPos::Left).color(&GREY), (12, 42))?;
    paint(&sheet)?;
    sheet.present()?;
    drop(sheet);
    Ok(svg)
}
