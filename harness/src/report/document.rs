//! A document of a few kinds of block, as Markdown or for a terminal. All escaping is done here.

use crate::console::{note, say};
use crate::format::{self, plain};

pub enum Block {
    Title(String),
    Heading(String),
    Text(String),
    /// Says how to read what stands above it.
    Note(String),
    List(Vec<String>),
    /// The first row names the columns. Columns with nothing under the name are left out.
    Table(Vec<Vec<String>>),
    /// Its description and its file.
    Image(String, String),
}

/// The cells of the columns that have any, each column with whether it holds figures.
fn columns(rows: &[Vec<String>], escape: fn(&str) -> String) -> Vec<(Vec<String>, bool)> {
    let column = |at: usize| rows.iter().map(|row| row.get(at).map(|cell| escape(cell)).unwrap_or_default()).collect();
    let is_figure = |cell: &String| cell.chars().all(|c| c.is_ascii_digit() || " .,[]%+-".contains(c));
    let are_figures = |cells: &[String]| {
        let filled = || cells.iter().filter(|cell| !cell.is_empty());
        2 * filled().filter(|cell| is_figure(cell)).count() > filled().count()
    };
    let all = (0..rows.first().map_or(0, Vec::len)).map(column);
    let filled = all.filter(|cells: &Vec<String>| cells[1..].iter().any(|cell| !cell.is_empty()));
    filled.map(|cells| (cells.clone(), are_figures(&cells[1..]))).collect()
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n") + "\n"
}

fn list(items: &[String], escape: fn(&str) -> String) -> String {
    items.iter().map(|item| format!("- {}", escape(item))).collect::<Vec<_>>().join("\n")
}

pub fn markdown(blocks: &[Block]) -> String {
    joined(blocks.iter().map(|block| match block {
        Block::Title(text) => format!("# {}", format::markdown(text)),
        Block::Heading(text) => format!("## {}", format::markdown(text)),
        Block::Text(text) | Block::Note(text) => format::markdown(text),
        Block::List(items) => list(items, format::markdown),
        Block::Image(text, file) => format!("![{text}]({file})"),
        Block::Table(rows) => {
            let mut columns = columns(rows, format::markdown);
            columns
                .iter_mut()
                .for_each(|(cells, figures)| cells.insert(1, if *figures { "--:" } else { "---" }.to_owned()));
            let line = |at: usize| {
                format!("| {} |", columns.iter().map(|(cells, _)| &*cells[at]).collect::<Vec<_>>().join(" | "))
            };
            (0..columns.first().map_or(0, |(cells, _)| cells.len())).map(line).collect::<Vec<_>>().join("\n")
        }
    }))
}

/// Writes to standard output.
pub fn print(blocks: &[Block]) {
    let text = joined(blocks.iter().map(|block| match block {
        Block::Title(text) | Block::Heading(text) | Block::Text(text) | Block::Note(text) => plain(text),
        Block::List(items) => list(items, plain),
        Block::Image(..) => String::new(),
        Block::Table(rows) => {
            let mut lines = vec![String::new(); rows.len()];
            for (cells, figures) in columns(rows, plain) {
                let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
                for (line, cell) in lines.iter_mut().zip(cells) {
                    *line += &if figures { format!("{cell:>width$}  ") } else { format!("{cell:width$}  ") };
                }
            }
            lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n").trim_end().to_owned()
        }
    }));
    note!("");
    say!("{}", text.trim_end());
}
