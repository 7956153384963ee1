//! The plan of the images' encoder. It has a backend of its own, which takes a whole image as one chunk.

use super::cuts::Seat;
use crate::KvFormat;
use strata_models::vision::{MERGE, Vision};
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{Limits, Program};

pub(crate) struct EncoderLayout {
    /// The stage whose device it runs on.
    pub(crate) stage: usize,
    pub(crate) limits: Limits,
    /// With a GPU, the room for the largest image's activations.
    pub(crate) arena_bytes: usize,
    pub(super) vram_bytes: usize,
    pub(super) ram_bytes: usize,
}

impl EncoderLayout {
    pub(super) fn new(vision: &Vision, seats: &[Seat], threads: usize, sequences: usize) -> Self {
        let stage = (0..seats.len()).max_by_key(|&stage| seats[stage].vram).expect("there is a stage");
        let (program, tokens) = (&vision.program, *vision.tokens.end());
        let rows = (MERGE * MERGE * tokens).next_multiple_of(PAGE_CELLS);
        let (kv, kv_pages) = (KvFormat::F16, rows / PAGE_CELLS);
        let limits = Limits { sequences: 1, context: rows, kv, kv_pages, chunk: rows, span: rows, decode_rows: 0 };
        // A batch has about one image's rows, and cuts through two more. Each other sequence may wait within one.
        let embeddings = (2 + sequences) * tokens.max(PAGE_CELLS) * vision.model_width();
        let held = size_of::<f32>() * (embeddings + vision.table.rows() * vision.table.columns());
        let (vram_bytes, ram, arena_bytes) = match &seats[stage].gpu {
            Some(gpu) => {
                let [own, bare] = [program, &Program::default()].map(|of| strata_gpu::footprint(of, &limits, gpu));
                // It has no cache, but even an empty page takes a few bytes.
                let arena = own.workspace + kv_pages * PageLayout::new(program, kv).bytes;
                // The context and the driver's RAM are counted with the model.
                (own.weights + own.scratch + own.graphs + arena, own.host - bare.host, arena)
            }
            None => {
                let own = strata_cpu::footprint(program, &limits, threads);
                (0, own.weights + own.scratch, 0)
            }
        };
        Self { stage, limits, arena_bytes, vram_bytes, ram_bytes: ram + held }
    }
}
