//! How fast the threads can read RAM.

use crate::Cores;
use crate::math::lines;
use crate::memory::{Parts, Region};
use crate::prefetch::{Lookahead, evict};
use crate::simd::{Floats, Simd, WIDTH, with_simd};
use std::time::Instant;
use strata_ops::Result;

/// Values in a task: 1 MiB.
const PIECE: usize = 1 << 18;

const PIECES: usize = 512;

const PASSES: usize = 4;

/// The bytes a second of the fastest of a few passes.
pub fn measure(cores: &Cores) -> Result<f64> {
    let mut region = Region::<f32>::new(PIECES * PIECE)?;
    // Pages that were never written would all be one page of zeros.
    let parts = Parts::new(&mut region);
    // SAFETY: each task has its own piece.
    cores.pool.run(PIECES, &|piece| unsafe { parts.take(piece * PIECE, PIECE) }.fill(1.0));
    let lookahead = Lookahead::of_this_processor();
    let read = |piece: usize| {
        with_simd!(cores.isa, |s| {
            let mut sum = s.splat(0.0);
            // Two streams, as in a product.
            let (first, second) = lines(&region[piece * PIECE..][..PIECE]).split_at(PIECE / WIDTH / 2);
            for (first, second) in first.iter().zip(second) {
                lookahead.fetch(first.as_ptr().cast::<u8>().wrapping_add(lookahead.distance), 1);
                lookahead.fetch(second.as_ptr().cast::<u8>().wrapping_add(lookahead.distance), 1);
                sum = sum + (s.load(first) + s.load(second));
            }
            std::hint::black_box(sum.sum());
        });
    };
    let pass = |_| {
        // A large last cache would hold much of it, and so seem faster than RAM.
        cores.pool.run(PIECES, &|piece| evict(&region[piece * PIECE..][..PIECE]));
        let start = Instant::now();
        cores.pool.run(PIECES, &read);
        size_of_val(&*region) as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..PASSES).map(pass).fold(0.0, f64::max))
}
