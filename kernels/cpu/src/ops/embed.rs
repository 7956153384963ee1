//! Embeddings, read from the model's file.

use super::Pass;
use strata_gguf::{Tensor, dequantize};
use strata_ops::{Buffer, Feed, Op, Program};

/// Rows that are read before the table's pages are dropped again.
const RESIDENT_ROWS: usize = 256;

/// What Linux usually maps around a page that is touched.
const BYTES_AROUND_ROW: usize = 64 << 10;

#[derive(Default)]
pub struct Embedder {
    rows_read: usize,
}

impl Embedder {
    pub fn bytes(program: &Program) -> usize {
        let table = |op: &Op| if let Op::Embed { table, .. } = op { table.info().bytes() } else { 0 };
        program.ops().map(table).max().unwrap_or(0).min(RESIDENT_ROWS * BYTES_AROUND_ROW)
    }

    pub fn run(&mut self, pass: &Pass, table: &Tensor, scale: f32, feed: Option<&dyn Feed>, out: Buffer) -> usize {
        let (width, columns) = (pass.buffers.width(out), table.columns());
        let row_bytes = table.ty.row_bytes(columns);
        let firsts = pass.rows.clone().step_by(RESIDENT_ROWS);
        let runs = pass.tokens.chunks(RESIDENT_ROWS).zip(firsts);
        for ((tokens, first_row), out) in runs.zip(pass.write(out).chunks_mut(RESIDENT_ROWS * width)) {
            self.rows_read += tokens.len();
            if self.rows_read > RESIDENT_ROWS {
                table.drop_pages(0..table.bytes());
                self.rows_read = tokens.len();
            }
            pass.cores.for_rows(out, width, |row, out| {
                let (first, copies) = out.split_at_mut(columns);
                match feed.and_then(|feed| feed.embedding(first_row + row)) {
                    Some(own) => first.copy_from_slice(own),
                    None => {
                        dequantize(table.ty, &table.data()[tokens[row] as usize * row_bytes..][..row_bytes], first);
                        first.iter_mut().for_each(|value| *value *= scale);
                    }
                }
                copies.chunks_mut(columns).for_each(|copy| copy.copy_from_slice(first));
            });
        }
        pass.tokens.len() * row_bytes
    }
}
