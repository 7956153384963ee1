//! The rows that the host makes: embeddings, which take no VRAM, and what a batch feeds.

use super::GpuBackend;
use crate::Address;
use crate::lower::HostRows;
use std::ops::Range;
use std::sync::Mutex;
use strata_gguf::Tensor;
use strata_ops::{Batch, Result};

impl GpuBackend {
    /// Writes some of a batch's rows to pinned RAM.
    pub(super) fn fill(&mut self, source: &HostRows, batch: &Batch, rows: Range<usize>, to: Address) -> Result<()> {
        match source {
            HostRows::Embed { table, scale, replaceable } => {
                self.embed(table, *scale, &Batch { feed: batch.feed.filter(|_| *replaceable), ..*batch }, rows, to)
            }
            HostRows::Feed { buffer, .. } => {
                let out = self.host.slice(to, rows.len() * source.stride());
                batch.feed.expect("the batch was checked").fill(*buffer, rows, source.stride(), out)?;
            }
        }
        Ok(())
    }

    fn embed(&mut self, table: &Tensor, scale: f32, batch: &Batch, rows: Range<usize>, to: Address) {
        const ROWS_IN_TASK: usize = 32;
        let (width, row_bytes) = (table.columns(), table.ty.row_bytes(table.columns()));
        let (stride, tokens) = (width.next_multiple_of(16), &batch.tokens[rows.clone()]);
        let out = self.host.slice::<f32>(to, tokens.len() * stride);
        let tasks: Vec<_> =
            out.chunks_mut(ROWS_IN_TASK * stride).zip(tokens.chunks(ROWS_IN_TASK)).map(Mutex::new).collect();
        let run = |task: usize| {
            let (out, tokens) = &mut *tasks[task].lock().expect("each task is taken once");
            for ((row, &token), index) in out.chunks_mut(stride).zip(*tokens).zip(rows.start + task * ROWS_IN_TASK..) {
                let (row, stored) = (&mut row[..width], &table.data()[token as usize * row_bytes..][..row_bytes]);
                match batch.feed.and_then(|feed| feed.embedding(index)) {
                    Some(own) => row.copy_from_slice(own),
                    None => {
                        strata_gguf::dequantize(table.ty, stored, row);
                        row.iter_mut().for_each(|value| *value *= scale);
                    }
                }
            }
        };
        if tasks.len() == 1 { run(0) } else { self.runner.cores().spread(tasks.len(), &run) }
    }
}
