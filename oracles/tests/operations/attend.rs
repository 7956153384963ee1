//! Attend, and the pages that it stores.

use crate::bounds::{HALF, SAME_INT8, SINGLE, judge, times};
use crate::model::{Model, Sketch};
use crate::pass::{Pass, conversations};
use crate::target::{Setup, Target};
use crate::weights::{Draft, TOKENS, coarse};
use crate::{Outcome, Suite, at, ensure};
use std::sync::Arc;
use strata_gguf::Rng;
use strata_ops::kv::{Encoding, KvFormat, PAGE_CELLS};
use strata_ops::*;
use strata_oracles::pages::{Codec, Page, Side};
use strata_oracles::{Bound, Errors, Interpreter, identical};

#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    pub cache: CacheSpec,
    pub gated: bool,
    pub normed: bool,
    pub pairing: Pairing,
    pub pairs: usize,
}

const REAL: Shape = Shape {
    heads: 16,
    cache: CacheSpec { heads: 2, width: 256 },
    gated: true,
    normed: true,
    pairing: Pairing::Halves,
    pairs: 32,
};

const PLAIN: Shape = Shape {
    heads: 9,
    cache: CacheSpec { heads: 3, width: 64 },
    gated: false,
    normed: false,
    pairing: Pairing::Adjacent,
    pairs: 32,
};

pub const SMALL: Shape = Shape { heads: 4, cache: CacheSpec { heads: 2, width: 128 }, pairs: 64, ..REAL };

pub fn add(suite: &mut Suite) {
    for kv in KvFormat::ALL {
        // The slower instruction sets differ from the fastest in nothing that grows with the length.
        if suite.target == Target::Cuda || suite.target == Target::fastest_cpu() {
            suite.add(format!("attend::real::262144_keys::{kv}"), move |target| longest(target, kv));
        }
        if suite.target != Target::PORTABLE {
            suite.add(format!("attend::8192_keys::{kv}"), move |target| long(target, kv));
        }
        for (name, shape) in [("real", REAL), ("9_3_64", PLAIN), ("4_2_128", SMALL)] {
            suite.both(format!("attend::{name}::{kv}"), move |target, kind| short(target, kind, shape, kv));
        }
        suite.both(format!("attend::pages::{kv}"), move |target, kind| pages(target, kind, kv));
    }
    let others = [
        ("real::24_4_256", Shape { heads: 24, cache: CacheSpec { heads: 4, width: 256 }, ..REAL }),
        ("2_2_64", Shape { heads: 2, cache: CacheSpec { heads: 2, width: 64 }, pairs: 8, normed: true, ..PLAIN }),
    ];
    for (name, shape) in others {
        suite.both(format!("attend::{name}::f16"), move |target, kind| short(target, kind, shape, KvFormat::F16));
    }
}

impl Shape {
    /// The widths of queries, keys and values.
    pub fn widths(&self) -> [usize; 3] {
        let kv = self.cache.heads * self.cache.width;
        [self.heads * self.cache.width * (1 + usize::from(self.gated)), kv, kv]
    }

    /// Adds the weights of the operation.
    pub fn draft(&self, draft: &mut Draft) {
        draft.norm("q_norm", self.cache.width);
        draft.norm("k_norm", self.cache.width);
    }

    /// The operation. Its scores have a deviation of about 2, so that a few keys stand out in each row.
    pub fn op(&self, sketch: &mut Sketch, [q, k, v]: [Buffer; 3]) -> Attend {
        let Self { heads, gated, pairing, pairs, .. } = *self;
        let [q_norm, k_norm] = ["q_norm", "k_norm"].map(|name| self.normed.then(|| sketch.weights.norm(name)));
        let rope = Rope { pairing, frequencies: (0..pairs).map(|i| 1e7f64.powf(-(i as f64) / pairs as f64)).collect() };
        let (out, cache) = (Some(sketch.program.local(heads * self.cache.width)), sketch.program.add_cache(self.cache));
        let scale = 2.0 / (self.cache.width as f32).sqrt();
        Attend { q, k, v, out, cache, heads, gated, q_norm, k_norm, rope, scale }
    }

    fn model(&self) -> Outcome<(Model, Cache)> {
        let mut draft = Draft::default();
        self.draft(&mut draft);
        ["q", "k", "v"].into_iter().zip(self.widths()).for_each(|(name, width)| draft.inputs(name, width));
        let mut sketch = Sketch::new(draft.write()?);
        let inputs = ["q", "k", "v"].map(|name| sketch.input(name));
        let op = self.op(&mut sketch, inputs);
        let (results, cache) = (Vec::from_iter(op.out), op.cache);
        sketch.push(Op::Attend(Box::new(op)));
        Ok((sketch.finish(&results, None), cache))
    }
}

/// A backend and the interpreter, side by side. The interpreter attends over the backend's own pages, and the cells
/// that each of them stores are compared apart.
struct Pair<'a> {
    model: &'a Model,
    cache: Cache,
    codec: Codec,
    backend: Box<dyn Backend>,
    interpreter: Interpreter<'a>,
    pages: Vec<Vec<Page>>,
    results: Errors,
    stored: [Errors; 2],
}

impl<'a> Pair<'a> {
    fn open(target: Target, (model, cache): &'a (Model, Cache), setup: &Setup) -> Outcome<Self> {
        let kv = setup.limits.kv;
        // A value on an edge may take the next code, which at most doubles the format's own error.
        let one_step = |encoding| match encoding {
            Encoding::F32 => SINGLE,
            Encoding::F16 => Bound { worst: 8e-3, ..SINGLE },
            Encoding::Q8_0 | Encoding::Int8 => Bound { worst: 6e-2, ..SINGLE },
            Encoding::Q4_0 => Bound { worst: 0.1, ..SINGLE },
        };
        // The error of a sum grows with the root of its length.
        let sums = times(3.0 * (setup.limits.context as f64 / 4096.0).sqrt().max(1.0), SINGLE);
        let bound = match target {
            Target::Cuda => times(2.0, HALF),
            Target::Cpu(_) if kv == KvFormat::Q8_0 => Bound { worst: SAME_INT8.worst, ..sums },
            Target::Cpu(_) => sums,
        };
        Ok(Self {
            model,
            cache: *cache,
            codec: Codec::new(&model.program, kv),
            backend: target.open(&model.program, setup)?,
            interpreter: target.interpreter(&model.program, kv),
            pages: vec![Vec::new(); setup.limits.sequences],
            results: Errors::new(bound),
            stored: kv.encodings().map(one_step).map(Errors::new),
        })
    }

    fn load(&mut self, slot: usize, pages: Vec<Page>) -> Outcome {
        for (index, pages) in pages.chunks(64).enumerate() {
            self.backend.load_pages(
                slot,
                64 * index,
                &pages.iter().map(|page| &page[..]).collect::<Vec<_>>().concat(),
            )?;
        }
        self.pages[slot] = pages;
        Ok(())
    }

    /// Fills a slot with `count` cells of the test's own making, and poisons the rest.
    ///
    /// Most are quiet pages, each repeated over one sixteenth of the length and each with a mean value of its own, so
    /// that a lost stretch moves every result. The rest are loud: in each head, a few of their keys weigh as much as
    /// all quiet ones together.
    fn fill(&mut self, count: usize, context: usize) -> Outcome {
        let CacheSpec { heads, width } = self.model.program[self.cache];
        let mut rng = Rng::new(count as u64);
        let mut page = |loudness: f32, cells: usize| {
            let mut page = self.codec.blank();
            let mean: Vec<f32> = (0..heads * width).map(|_| rng.normal()).collect();
            for cell in 0..cells {
                let key: Vec<f64> = mean.iter().map(|_| (loudness * rng.normal()).into()).collect();
                let value: Vec<f64> = mean.iter().map(|mean| (mean + rng.normal()).into()).collect();
                self.codec.write(&mut page, self.cache, Side::Key, cell, &key);
                self.codec.write(&mut page, self.cache, Side::Value, cell, &value);
            }
            Arc::new(page)
        };
        let (whole, loud) = (count / PAGE_CELLS, (count as f32).ln() / 7.0);
        let quiet: Vec<Page> = (0..16).map(|_| page(0.4, PAGE_CELLS)).collect();
        let mut pages: Vec<Page> = (0..whole).map(|index| quiet[index * 16 / whole].clone()).collect();
        let edges = [0, 1, whole / 4, whole / 2, whole / 2 + 1, whole - 1];
        for index in edges.into_iter().chain((1..11).map(|i| i * whole / 11)) {
            pages[index] = page(loud, PAGE_CELLS);
        }
        pages.push(page(loud, count % PAGE_CELLS));
        pages.resize(context / PAGE_CELLS, page(0.0, 0));
        self.load(0, pages)
    }

    /// Runs and compares a pass, and gives the backend's result.
    fn run(&mut self, pass: &Pass) -> Outcome<Vec<f32>> {
        let rows = self.model.run(&mut *self.backend, std::slice::from_ref(pass))?;
        for &Segment { slot, position, rows, .. } in &pass.segments {
            for index in position / PAGE_CELLS..(position + rows).div_ceil(PAGE_CELLS) {
                let (old, mut new) = (&self.pages[slot][index], self.codec.blank());
                self.backend.save_pages(slot, index, &mut new)?;
                for (earlier, side) in (index * PAGE_CELLS..position).flat_map(|at| SIDES.map(|side| (at, side))) {
                    let [old, new] = [old, &new].map(|page| self.codec.bytes(page, self.cache, side, earlier));
                    ensure(old == new, || format!("{pass:?} changed the {side:?} of position {earlier}"))?;
                }
                self.pages[slot][index] = Arc::new(new);
            }
            self.interpreter.dictate(slot, self.pages[slot].clone());
        }
        self.interpreter.run(self.model.stage, &pass.batch());
        for &Segment { slot, position, rows, .. } in &pass.segments {
            for (side, errors) in SIDES.into_iter().zip(&mut self.stored) {
                let read = |page: &[u8], at| self.codec.read(page, self.cache, side, at);
                let positions = position..position + rows;
                let actual: Vec<f64> =
                    positions.clone().flat_map(|at| read(&self.pages[slot][at / PAGE_CELLS], at)).collect();
                let expected = positions.map(|at| read(self.interpreter.page(slot, at), at)).collect();
                at(format!("{pass:?}: the stored {side:?}s of slot {slot}"), errors.add(&actual, &expected))?;
            }
        }
        at(pass, self.results.add(&rows, self.interpreter.read(self.model.results[0])))?;
        Ok(rows)
    }

    fn finish(self) -> Outcome {
        SIDES.into_iter().zip(&self.stored).try_for_each(|(side, errors)| at(side, errors.finish()))?;
        judge(&self.results)
    }
}

const SIDES: [Side; 2] = [Side::Key, Side::Value];

fn short(target: Target, kind: BatchKind, shape: Shape, kv: KvFormat) -> Outcome {
    let model = shape.model()?;
    let mut pair = Pair::open(target, &model, &Setup::with_kv(kv))?;
    let poison = Arc::new(pair.codec.blank());
    for slot in 0..4 {
        pair.load(slot, vec![poison.clone(); 4])?;
    }
    conversations(kind).iter().try_for_each(|pass| pair.run(pass).map(drop))?;
    pair.finish()
}

fn with_context(kv: KvFormat, context: usize) -> Setup {
    let setup = Setup::with_kv(kv);
    Setup { limits: Limits { context, kv_pages: context / PAGE_CELLS + 1, ..setup.limits.clone() }, ..setup }
}

/// A window across a round number of keys, where a backend may start to split them differently.
fn long(target: Target, kv: KvFormat) -> Outcome {
    const START: usize = 8192 - 2;
    let (model, context) = (REAL.model()?, 8192 + PAGE_CELLS);
    let mut pair = Pair::open(target, &model, &with_context(kv, context))?;
    pair.fill(START, context)?;
    let window = pair.run(&Pass::decode(&[(0, START, 4)]))?;
    let mut singly = Vec::new();
    for row in 0..4 {
        let with_a_mate = [(0, START + row, 1), (1, 0, 3)];
        let rows = model.0.run(&mut *pair.backend, &[Pass::decode(&with_a_mate[..1 + row % 2])])?;
        singly.extend(&rows[..model.0.width()]);
    }
    at("row by row, against one window", identical(&singly, &window, model.0.width()))?;
    pair.run(&Pass::prompt(0, START, 3).wrong_from(0))?;
    pair.finish()
}

fn longest(target: Target, kv: KvFormat) -> Outcome {
    const KEYS: usize = 262_144;
    let model = REAL.model()?;
    let mut pair = Pair::open(target, &model, &with_context(kv, KEYS))?;
    pair.fill(KEYS - 3, KEYS)?;
    pair.run(&Pass::prompt(0, KEYS - 3, 2))?;
    pair.run(&Pass::decode(&[(0, KEYS - 1, 1)]))?;
    pair.finish()
}

/// Where nothing is normed or turned, every byte of a cell is fixed by the contract. Two caches share the pages, and
/// one token's keys and values are zeros.
fn pages(target: Target, kind: BatchKind, kv: KvFormat) -> Outcome {
    let (passes, shapes) = (conversations(kind), [Shape { normed: false, ..REAL }, PLAIN]);
    let zeros = passes[0].tokens[0] as usize;
    let names = |shape: &Shape| ["k", "v"].map(|part| format!("{part}{}", shape.heads));
    let mut draft = Draft::default();
    for (name, width) in shapes.iter().flat_map(|shape| names(shape).map(|name| (name, shape.widths()[1]))) {
        // Adding zero turns −0 into +0, whose sign a rotation by nothing keeps.
        draft.values(
            &name,
            &[width, TOKENS],
            |index, rng| if index / width == zeros { 0.0 } else { coarse(rng) + 0.0 },
        );
    }
    let (mut sketch, mut caches) = (Sketch::new(draft.write()?), Vec::new());
    for shape in shapes {
        let [k, v] = names(&shape);
        let inputs = [sketch.program.local(shape.widths()[0]), sketch.input(&k), sketch.input(&v)];
        let mut op = Attend { out: None, ..shape.op(&mut sketch, inputs) };
        op.rope.frequencies.fill(0.0);
        caches.push(op.cache);
        sketch.push(Op::Attend(Box::new(op)));
    }
    let model = sketch.finish(&[], None);
    let mut backend = target.open(&model.program, &Setup::with_kv(kv))?;
    let (mut interpreter, codec) = (target.interpreter(&model.program, kv), Codec::new(&model.program, kv));
    let mut page = codec.blank();
    for pass in &passes {
        at(pass, backend.run(model.stage, &pass.batch()))?;
        interpreter.run(model.stage, &pass.batch());
        for &Segment { slot, position: first, rows, .. } in &pass.segments {
            for position in first..first + rows {
                if position == first || position % PAGE_CELLS == 0 {
                    backend.save_pages(slot, position / PAGE_CELLS, &mut page)?;
                }
                for (cache, side) in caches.iter().flat_map(|&cache| SIDES.map(|side| (cache, side))) {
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
