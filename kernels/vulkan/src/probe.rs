//! Whether a card's arithmetic has the CPU's bits. Vulkan promises neither a fused FMA nor small f16 values.

use crate::compiler::compile;
use crate::driver::{Buffer, Context, Dispatch, Pipeline, Queue};
use crate::sources::{Target, probe_text};
use std::sync::Arc;
use strata_gpu::{KernelCache, Queue as _};
use strata_ops::Result;
use xxhash_rust::xxh3::xxh3_128;

const THREADS: usize = 64;
const CASES: usize = 256 * THREADS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// As in `strata_ops::exact`.
    Exact,
    /// An FMA rounds once, but something else differs.
    Fused,
    Unfused,
}

/// Three numbers of any sign between 2⁻¹⁶ and 2¹⁶, and the bits of a finite f16.
fn case(index: usize) -> [f32; 4] {
    let hash = xxh3_128(&index.to_le_bytes());
    let [a, b, c, half] = [0, 1, 2, 3].map(|word| (hash >> (32 * word)) as u32);
    let number = |bits: u32| f32::from_bits((bits & 0x8fff_ffff) + (111 << 23));
    [number(a), number(b), number(c), f32::from_bits(half & 0xfbff | 0x3f80_0000)]
}

pub fn probe(context: &Arc<Context>, queue: &Queue, cache: KernelCache) -> Result<Arithmetic> {
    let text = probe_text(THREADS, Target { abilities: &context.abilities, fused: true });
    let pipeline = Pipeline::new(context, &compile("probe", &text, cache)?)?.into();
    let cases: Vec<_> = (0..CASES).map(case).collect();
    let mut bytes: Vec<_> = cases.iter().map(|case| case.map(f32::to_le_bytes)).collect();
    let (all, values) = (bytes.as_flattened_mut().as_flattened_mut(), Buffer::vram(context, size_of_val(&cases[..]))?);
    queue.upload(values.address(), all)?;
    let (arguments, grid) = (&values.address().0.to_le_bytes(), [CASES / THREADS, 1, 1]);
    queue.dispatch(Dispatch { pipeline: &pipeline, arguments, grid, beside: false, reports: false })?;
    queue.download(all, values.address())?;
    let expected = |[a, b, c, half]: [f32; 4]| {
        [a.mul_add(b, c), a / b, a.abs().sqrt(), half::f16::from_bits(half.to_bits() as u16).to_f32()]
    };
    let wrong = [0, 1, 2, 3]
        .map(|at| cases.iter().zip(&bytes).filter(|&(&case, got)| expected(case)[at].to_le_bytes() != got[at]).count());
    tracing::debug!("of {CASES} FMAs, quotients, roots and f16 values, {wrong:?} differ from the CPU's");
    Ok(match wrong {
        [0, 0, 0, 0] => Arithmetic::Exact,
        [0, ..] => Arithmetic::Fused,
        _ => Arithmetic::Unfused,
    })
}
