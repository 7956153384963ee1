//! The plan of the images' encoder. Each of its passes takes a whole tile as one chunk, in memory that it borrows.

use super::cuts::Seat;
use crate::KvFormat;
use strata_models::vision::{Pass, Vision};
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Limits, Program};

pub(crate) struct EncoderLayout {
    /// The stage whose device it runs on.
    pub(crate) stage: usize,
    /// Those of each pass.
    pub(crate) limits: Vec<Limits>,
}

/// What the encoder takes of one device.
#[derive(Clone, Copy, Default)]
pub(super) struct EncoderNeeds {
    /// The VRAM that it borrows from the arena while it runs, and that of its kernels.
    pub(super) borrowed: usize,
    pub(super) vram: usize,
    pub(super) ram: usize,
}

impl EncoderLayout {
    /// It also notes the encoder's needs in its seat.
    pub(super) fn new(vision: &Vision, seats: &mut [Seat], threads: usize, sequences: usize) -> Self {
        let stage = (0..seats.len()).max_by_key(|&stage| seats[stage].vram).expect("there is a stage");
        let limits = |pass: &Pass| {
            let rows = (pass.rows * vision.tile_tokens).next_multiple_of(PAGE_CELLS);
            let (kv, kv_pages) = (KvFormat::F16, rows / PAGE_CELLS);
            Limits { sequences: 1, context: rows, kv, kv_pages, chunk: rows, span: rows, decode_rows: 0 }
        };
        let (limits, seat): (Vec<_>, _) = (vision.passes.iter().map(limits).collect(), &mut seats[stage]);
        for (Pass { program, .. }, limits) in vision.passes.iter().zip(&limits) {
            let needs = &mut seat.encoder;
            let ram = match &seat.gpu {
                Some(gpu) => {
                    let [own, bare] = [program, &Program::default()].map(|of| strata_gpu::footprint(of, limits, gpu));
                    needs.borrowed = needs.borrowed.max(strata_gpu::guest_bytes(program, limits));
                    needs.vram = needs.vram.max(own.graphs);
                    // The driver's RAM is counted with the model.
                    own.host - bare.host
                }
                None => {
                    let own = strata_cpu::footprint(program, limits, threads);
                    own.weights + own.scratch
                }
            };
            needs.ram = needs.ram.max(ram);
        }
        // A turn has about one image's rows, and cuts through two more. Each other sequence may wait within one.
        let tokens = PAGE_CELLS.max(*vision.tokens.end());
        let between = vision.passes.iter().map(|pass| pass.rows * pass.program[pass.out].width).max().unwrap_or(0);
        seat.encoder.ram += size_of::<f32>() * tokens * (2 * between + (2 + sequences) * vision.model_width());
        Self { stage, limits }
    }
}
