//! A backend and the interpreter side by side, for the operations that store cells.
//!
//! The interpreter reads the backend's own pages, and the cells that each of them stores are compared apart.

use crate::bounds::{SINGLE, judge};
use crate::model::Model;
use crate::pass::Pass;
use crate::target::{Setup, Target};
use crate::{Outcome, at, ensure};
use std::sync::Arc;
use strata_ops::kv::{Encoding, KvFormat, PAGE_CELLS};
use strata_ops::*;
use strata_oracles::pages::{Codec, Page, Side};
use strata_oracles::{Bound, Errors, Interpreter};

/// A value on an edge may take the next code, which at most doubles the format's own error.
pub fn one_step(encoding: Encoding) -> Bound {
    match encoding {
        Encoding::F32 => SINGLE,
        Encoding::F16 => Bound { worst: 8e-3, ..SINGLE },
        Encoding::Q8_0 | Encoding::Int8 => Bound { worst: 6e-2, ..SINGLE },
        Encoding::Q4_0 => Bound { worst: 0.1, ..SINGLE },
    }
}

pub struct Pair<'a> {
    pub model: &'a Model,
    pub backend: Box<dyn Backend>,
    pub interpreter: Interpreter<'a>,
    codec: Codec,
    pages: Vec<Vec<Page>>,
    /// The keys and the values of each cache that is in the pages.
    stored: Vec<(Cache, Side, Errors)>,
}

impl<'a> Pair<'a> {
    pub fn open(target: Target, model: &'a Model, setup: &Setup) -> Outcome<Self> {
        let (program, kv) = (&model.program, setup.limits.kv);
        let caches = program[model.stage].ops().filter_map(|op| match op {
            Op::Attend(op) if program[op.cache].cells == Cells::Every => Some(op.cache),
            Op::Pool(op) => Some(op.cache),
            _ => None,
        });
        let sides = |cache: Cache| {
            let (keys, values) = program[cache].encodings(kv);
            let rotary = program[cache].rotary_encoding(kv).map(|encoding| (Side::Rotary, encoding));
            let encodings = Side::BOTH.into_iter().zip([keys].into_iter().chain(values)).chain(rotary);
            encodings.map(move |(side, encoding)| (cache, side, Errors::new(one_step(encoding))))
        };
        let backend = target.open(program, setup)?;
        Ok(Self {
            model,
            interpreter: Interpreter::following(program, kv, &*backend),
            backend,
            codec: Codec::new(program, kv),
            pages: vec![Vec::new(); setup.limits.sequences],
            stored: caches.flat_map(sides).collect(),
        })
    }

    /// Opens a pair for short sequences, whose pages start full of NaNs.
    pub fn poisoned(target: Target, model: &'a Model, kv: KvFormat) -> Outcome<Self> {
        let mut pair = Self::open(target, model, &Setup::with_kv(kv))?;
        (0..4).try_for_each(|slot| pair.load(slot, Vec::new(), 5 * PAGE_CELLS))?;
        Ok(pair)
    }

    /// A page with the cells of its first `positions`. `value` is given a side and a place among a cell's values.
    pub fn page(&self, positions: usize, value: &mut dyn FnMut(Side, usize) -> f32) -> Page {
        let mut page = self.codec.blank();
        for &(cache, side, _) in &self.stored {
            let spec = self.model.program[cache];
            for cell in 0..positions * spec.page_cells() / PAGE_CELLS {
                let row: Vec<f64> =
                    (0..spec.heads * self.codec.width(cache, side)).map(|place| value(side, place).into()).collect();
                self.codec.write(&mut page, cache, side, cell, &row);
            }
        }
        Arc::new(page)
    }

    /// Gives a slot these pages, and then pages of NaNs until it has room for `positions`.
    pub fn load(&mut self, slot: usize, mut pages: Vec<Page>, positions: usize) -> Outcome {
        pages.resize(positions.div_ceil(PAGE_CELLS), Arc::new(self.codec.blank()));
        for (index, pages) in pages.chunks(64).enumerate() {
            let bytes = pages.iter().map(|page| &page[..]).collect::<Vec<_>>().concat();
            self.backend.load_pages(slot, 64 * index, &bytes)?;
        }
        self.pages[slot] = pages;
        Ok(())
    }

    /// Runs a pass on both, and compares the cells that it stores.
    pub fn run(&mut self, stage: StageId, pass: &Pass) -> Outcome {
        at(pass, self.model.feeding(pass, |batch| self.backend.run(stage, batch)))?;
        pass.segments.iter().try_for_each(|segment| at(pass, self.fetch(segment)))?;
        self.model.feeding(pass, |batch| self.interpreter.run(stage, batch));
        for &Segment { slot, position, rows, .. } in &pass.segments {
            for (cache, side, errors) in &mut self.stored {
                let spec = self.model.program[*cache];
                for cell in position / spec.group()..(position + rows) / spec.group() {
                    let index = spec.locate(cell).0;
                    let pages = [&self.pages[slot][index], self.interpreter.page(slot, index * PAGE_CELLS)];
                    let [actual, expected] = pages.map(|page| self.codec.read(page, *cache, *side, cell));
                    at((pass, slot, &cache, &side, format_args!("cell {cell}")), errors.add(&actual, &vec![expected]))?;
                }
            }
        }
        Ok(())
    }

    /// Dictates the pages that a segment has touched, in which earlier cells must be as they were.
    fn fetch(&mut self, &Segment { slot, position, rows, .. }: &Segment) -> Outcome {
        for index in position / PAGE_CELLS..(position + rows).div_ceil(PAGE_CELLS) {
            let (old, mut new) = (&self.pages[slot][index], self.codec.blank());
            self.backend.save_pages(slot, index, &mut new)?;
            for &(cache, side, _) in &self.stored {
                let spec = self.model.program[cache];
                let earlier = index * PAGE_CELLS / spec.group()..position / spec.group();
                for cell in earlier {
                    let [old, new] = [old, &new].map(|page| self.codec.bytes(page, cache, side, cell));
                    ensure(old == new, || format!("the {side:?} of cell {cell} in {cache:?} changed"))?;
                }
            }
            self.pages[slot][index] = Arc::new(new);
        }
        self.interpreter.dictate(slot, self.pages[slot].clone());
        Ok(())
    }

    /// Ends the comparison of the stored cells.
    pub fn finish(&self) -> Outcome {
        self.stored.iter().try_for_each(|(cache, side, errors)| at((cache, side), judge(errors)))
    }
}
