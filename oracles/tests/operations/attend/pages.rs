//! The bytes that Attend stores.

use super::{PLAIN, REAL, Shape};
use crate::pass::conversations;
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::weights::coarse;
use crate::{Outcome, at};
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;
use strata_oracles::Interpreter;
use strata_oracles::pages::{Codec, Side};

/// Where nothing is normed or turned, every byte of a cell is fixed by the contract. Two caches share the pages, and
/// one token's keys and values are zeros.
pub fn check(target: Target, kind: BatchKind, kv: KvFormat) -> Outcome {
    let passes = conversations(kind);
    let zeros = passes[0].tokens[0] as usize;
    let (mut sketch, mut caches) = (Sketch::new(), Vec::new());
    for shape in [Shape { normed: false, ..REAL }, PLAIN] {
        let width = shape.cache.heads * shape.cache.width;
        // Adding zero turns −0 into +0, whose sign a rotation by nothing keeps.
        let value = |index: usize, rng: &mut _| if index / width == zeros { 0.0 } else { coarse(rng) + 0.0 };
        let [k, v] = [(); 2].map(|()| sketch.operand_of(width, value));
        let mut op = Attend { k, v, out: None, ..shape.op(&mut sketch, None) };
        op.rope.frequencies.fill(0.0);
        caches.push(op.cache);
        sketch.push(Op::Attend(Box::new(op)));
    }
    let model = sketch.finish(&[], None);
    let mut backend = target.open(&model.program, &Setup::with_kv(kv))?;
    let (mut interpreter, codec) =
        (Interpreter::following(&model.program, kv, &*backend), Codec::new(&model.program, kv));
    let mut page = codec.blank();
    for pass in &passes {
        at(pass, backend.run(model.stage, &pass.batch()))?;
        interpreter.run(model.stage, &pass.batch());
        for &Segment { slot, position: first, rows, .. } in &pass.segments {
            for position in first..first + rows {
                if position == first || position % PAGE_CELLS == 0 {
                    backend.save_pages(slot, position / PAGE_CELLS, &mut page)?;
                }
                for (cache, side) in caches.iter().flat_map(|&cache| Side::BOTH.map(|side| (cache, side))) {
                    let [got, expected] =
                        [&page, interpreter.page(slot, position)].map(|page| codec.bytes(page, cache, side, position));
                    if let Some(byte) = (0..got.len()).find(|&byte| got[byte] != expected[byte]) {
                        let place = format!("{pass:?}: {cache:?}, slot {slot}, the {side:?} of position {position}");
                        return Err(
                            format!("{place}: byte {byte} is {:#x}, not {:#x}", got[byte], expected[byte]).into()
                        );
                    }
                }
            }
        }
    }
    Ok(())
}
