//! A small model with every operation in it, whose results must not depend on how they were reached.

use crate::bounds::{HALF, INT8, SINGLE, times};
use crate::experts::{self, Shared, in_every_tier};
use crate::model::{Model, Sketch};
use crate::pass::Pass;
use crate::target::{Setup, Target};
use crate::weights::Draft;
use crate::{Outcome, Suite, at, attend, delta_rule};
use strata_gguf::WeightType::{self, *};
use strata_ops::kv::{KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::*;
use strata_oracles::identical;

const WIDTH: usize = 256;

/// The rows of the prompt that most tests start with: a window after it crosses into the next page.
const PROMPT: usize = 59;

pub fn add(suite: &mut Suite) {
    suite.both("model", near_the_interpreter);
    type Test = fn(&Rig) -> Outcome;
    let mut tests: Vec<(&str, Test, &[KvFormat])> = vec![
        ("chunk", chunk, &[KvFormat::F16, KvFormat::K8V4]),
        ("window", window, &[KvFormat::F16, KvFormat::K8V4]),
        ("restored", restored, &KvFormat::ALL),
        ("taken_back", taken_back, &[KvFormat::F16]),
        ("mates", mates, &[KvFormat::F16]),
        ("threads", threads, &[KvFormat::F16]),
        ("released", released, &[KvFormat::F16]),
        ("tiers", tiers, &[KvFormat::F16]),
    ];
    if suite.target == Target::Cuda {
        tests.push(("kv_residence", kv_residence, &[KvFormat::F16, KvFormat::K8V4]));
    }
    if suite.target == Target::PORTABLE {
        // The other tests are of bookkeeping, which all instruction sets share.
        tests.retain(|(name, ..)| *name == "window");
    }
    for (name, test, formats) in tests {
        for &kv in formats {
            suite.add(format!("invariance::{name}::{kv}"), move |target| test(&Rig::new(target, kv)?));
        }
    }
}

/// A delta-rule layer and an attention layer, each with experts, and then a dense layer that reads the row before.
fn model(types: [WeightType; 2], used: usize) -> Outcome<Model> {
    let (delta, attention) = (delta_rule::SMALL, attend::SMALL);
    let [ty, other] = types;
    let shape = |types| experts::Shape { width: WIDTH, used, types, ..experts::SMALL };
    let shared = if ty.is_float() { Shared::Absent } else { Shared::Weighed };
    let mixtures = [experts::Shape { shared, ..shape([ty; 3]) }, shape([ty, ty, other])];
    let ([q, k, v], heads) = (attention.widths(), delta.value_heads);

    let mut draft = Draft::default();
    draft.inputs("table", WIDTH);
    draft.norm("norm", WIDTH);
    delta_rule::draft(&mut draft, delta);
    attention.draft(&mut draft);
    mixtures[0].draft(&mut draft, "first");
    mixtures[1].draft(&mut draft, "second");
    let tall = [("qkv", delta.channels()), ("z", heads * DELTA_HEAD), ("q", q), ("k", k), ("v", v), ("head", 1003)];
    for (name, rows) in tall.into_iter().chain([("alpha", heads), ("beta", heads), ("gate", 256), ("up", 256)]) {
        draft.matrix(name, &[WIDTH, rows], ty);
    }
    for (name, columns) in [("delta_out", heads * DELTA_HEAD), ("out", q / 2), ("join", 2 * WIDTH), ("down", 256)] {
        draft.matrix(name, &[columns, WIDTH], ty);
    }

    let mut sketch = Sketch::new(draft.write()?);
    let (stream, normed) = (sketch.embed("table", 1.0, Lifetime::Stream), sketch.program.local(WIDTH));
    let norm = sketch.weights.norm("norm");
    let normalise = |input, out, column| Op::Norm { input, norm: norm.clone(), out, column };
    let add = |sketch: &mut Sketch, input, name| {
        sketch.push(Op::ProjectAdd { input, matrix: sketch.weights.matrix(name), scale: 0.8, stream });
        sketch.push(normalise(stream, normed, 0));
    };
    sketch.push(normalise(stream, normed, 0));
    let inputs = project(&mut sketch, normed, ["qkv", "z", "alpha", "beta"]);
    let out = delta_rule::push(&mut sketch, delta, inputs);
    add(&mut sketch, out, "delta_out");
    mixtures[0].push(&mut sketch, "first", normed, stream);

    sketch.next_layer();
    sketch.push(normalise(stream, normed, 0));
    let inputs = project(&mut sketch, normed, ["q", "k", "v"]);
    let op = attention.op(&mut sketch, inputs);
    let out = op.out.expect("the operation has a result");
    sketch.push(Op::Attend(Box::new(op)));
    add(&mut sketch, out, "out");
    mixtures[1].push(&mut sketch, "second", normed, stream);

    sketch.next_layer();
    let program = &mut sketch.program;
    let (ring, before, last) = (program.add_ring(WIDTH), program.stream(WIDTH), program.stream(WIDTH));
    let (joined, hidden) = (program.local(2 * WIDTH), program.local(256));
    sketch.push(Op::Previous { ring, batch: Some(stream), out: before });
    sketch.push(Op::Keep { input: stream, ring, last_only: false });
    sketch.push(normalise(stream, joined, 0));
    sketch.push(normalise(before, joined, WIDTH));
    sketch.push(Op::Project { input: joined, parts: vec![(sketch.weights.matrix("join"), last)] });
    sketch.push(normalise(last, normed, 0));
    let [gate, up] = project(&mut sketch, normed, ["gate", "up"]);
    sketch.push(Op::Swiglu { gate, up, out: hidden });
    sketch.push(Op::ProjectAdd { input: hidden, matrix: sketch.weights.matrix("down"), scale: 1.0, stream: last });
    let head = Head { input: last, norm: norm.clone(), matrix: sketch.weights.matrix("head"), scale: 1.0 };
    Ok(sketch.finish(&[last], Some(head)))
}

fn project<const N: usize>(sketch: &mut Sketch, input: Buffer, names: [&str; N]) -> [Buffer; N] {
    let parts = names.map(|name| sketch.weights.matrix(name)).map(|matrix| {
        let out = sketch.program.local(matrix.rows.len());
        (matrix, out)
    });
    let outs = parts.each_ref().map(|(_, out)| *out);
    sketch.push(Op::Project { input, parts: parts.into() });
    outs
}

/// Operations that are right alone are right together, over several chunks. Every expert is used, since a route on an
/// edge may go either way.
fn near_the_interpreter(target: Target, kind: BatchKind) -> Outcome {
    let passes = match kind {
        BatchKind::Prompt => vec![Pass::prompt(0, 0, 3), Pass::prompt(0, 3, 135), Pass::decode(&[(0, 138, 2)])],
        BatchKind::Decode => vec![Pass::decode(&[(0, 0, 1)]), Pass::decode(&[(1, 0, 3), (0, 1, 8)])],
    };
    // Even in f32, a cell that rounds to the other f16 moves the rows that attend to it.
    let floats = if target == Target::Cuda { times(4.0, HALF) } else { times(50.0, SINGLE) };
    for (types, bound) in [([F16, F32], floats), ([Q4_K, Q6_K], times(6.0, INT8))] {
        at(types, model(types, experts::SMALL.count)?.check(target, &passes, bound))?;
    }
    Ok(())
}

pub struct Rig {
    pub target: Target,
    pub model: Model,
    pub setup: Setup,
}

impl Rig {
    pub fn new(target: Target, kv: KvFormat) -> Outcome<Self> {
        Ok(Self { target, model: model([Q4_K, Q6_K], 2)?, setup: Setup::with_kv(kv) })
    }

    pub fn open(&self, change: impl FnOnce(&mut Setup)) -> Outcome<Box<dyn Backend>> {
        let mut setup = self.setup.clone();
        change(&mut setup);
        self.target.open(&self.model.program, &setup)
    }

    /// Runs passes on a new backend, and gives their rows and then the logits of the very last.
    fn run(&self, change: impl FnOnce(&mut Setup), passes: &[Pass]) -> Outcome<Vec<f32>> {
        let mut backend = self.open(change)?;
        let mut values = self.model.run(&mut *backend, passes)?;
        let rows = passes[passes.len() - 1].tokens.len();
        backend.head(0..rows.min(MAX_DECODE_ROWS))?;
        values.extend(backend.logits(rows - 1)?);
        Ok(values)
    }

    /// Demands that passes give the same values under every change of the setup.
    fn unchanged_by(&self, changes: &[fn(&mut Setup)], passes: &[Pass]) -> Outcome {
        let expected = self.run(|_| (), passes)?;
        for (index, change) in changes.iter().enumerate() {
            at(format!("change {index}"), self.run(change, passes).and_then(|values| same(&values, &expected)))?;
        }
        Ok(())
    }
}

fn same(actual: &[f32], expected: &[f32]) -> Outcome {
    Ok(identical(actual, expected, WIDTH)?)
}

/// A prompt, and windows of the given sizes after it.
fn windows(sizes: &[usize]) -> Vec<Pass> {
    let starts = (0..sizes.len()).map(|index| PROMPT + sizes[..index].iter().sum::<usize>());
    let decodes = starts.zip(sizes).map(|(start, &rows)| Pass::decode(&[(0, start, rows)]));
    [Pass::prompt(0, 0, PROMPT)].into_iter().chain(decodes).collect()
}

fn chunk(rig: &Rig) -> Outcome {
    let run = |chunk, span, cuts: &[usize]| {
        let prompts = cuts.windows(2).map(|cut| Pass::prompt(0, cut[0], cut[1] - cut[0]));
        let passes: Vec<Pass> = prompts.chain([Pass::decode(&[(0, 195, 1)])]).collect();
        rig.run(|setup| (setup.limits.chunk, setup.limits.span) = (chunk, span), &passes)
    };
    let expected = run(256, 256, &[0, 195])?;
    at("chunks of 64 in one span", same(&run(64, 256, &[0, 195])?, &expected))?;
    at("three batches", same(&run(128, 128, &[0, 64, 192, 195])?, &expected))
}

fn window(rig: &Rig) -> Outcome {
    same(&rig.run(|_| (), &windows(&[8, 3, 2, 5]))?, &rig.run(|_| (), &windows(&[1; 18]))?)
}

/// Rows that were taken back leave no trace, whether a window or a prompt follows them.
fn taken_back(rig: &Rig) -> Outcome {
    let steps = [(8, 1), (4, 4), (8, 5), (2, 1), (8, 8), (1, 1), (5, 3)];
    let mut passes = windows(&steps.map(|(_, accepted)| accepted));
    passes.push(Pass::prompt(0, PROMPT + steps.iter().map(|(_, accepted)| accepted).sum::<usize>(), 5));
    let expected = rig.model.run(&mut *rig.open(|_| ())?, &passes)?;

    let mut backend = rig.open(|_| ())?;
    let mut rows = rig.model.run(&mut *backend, &passes[..1])?;
    for (pass, (drafted, accepted)) in passes[1..].iter().zip(steps) {
        let pass = Pass::decode(&[(0, pass.segments[0].position, drafted)]).drafted().wrong_from(accepted);
        rows.extend(&rig.model.run(&mut *backend, &[pass])?[..accepted * WIDTH]);
    }
    rows.extend(rig.model.run(&mut *backend, &passes[1 + steps.len()..])?);
    same(&rows, &expected)
}

fn mates(rig: &Rig) -> Outcome {
    let expected = rig.model.run(&mut *rig.open(|_| ())?, &windows(&[1, 4, 8]))?;
    let mut backend = rig.open(|_| ())?;
    let crowd: Vec<_> = [(2, 0, 8), (3, 0, 8), (4, 0, 8), (0, PROMPT + 5, 8), (5, 0, 8), (6, 0, 8), (7, 0, 8)].into();
    let passes = [
        (Pass::prompt(1, 0, 66), 0..0),
        (Pass::prompt(0, 0, PROMPT), 0..PROMPT),
        (Pass::decode(&[(1, 66, 3), (0, PROMPT, 1)]).drafted(), 3..4),
        (Pass::decode(&[(0, PROMPT + 1, 4), (2, 0, 1), (1, 68, 8)]), 0..4),
        (Pass::decode(&crowd), 24..32),
    ];
    let mut rows = Vec::new();
    for (pass, own) in passes {
        rows.extend(&rig.model.run(&mut *backend, &[pass])?[own.start * WIDTH..own.end * WIDTH]);
    }
    same(&rows, &expected)
}

fn threads(rig: &Rig) -> Outcome {
    // With a GPU, the threads have work only when experts are missing from it.
    let changes: [fn(&mut Setup); 2] = [
        |setup| (setup.threads, setup.vram_slots, setup.cpu_share) = (2, Some(0), 1.0),
        |setup| (setup.threads, setup.vram_slots, setup.cpu_share) = (5, Some(0), 1.0),
    ];
    rig.unchanged_by(&changes, &windows(&[1, 8]))
}

fn tiers(rig: &Rig) -> Outcome {
    let mut passes = windows(&[1, 8, 1]);
    passes.extend([Pass::prompt(1, 0, 131), Pass::decode(&[(1, 131, 2), (0, PROMPT + 10, 1)])]);
    let expected = rig.model.run(&mut *rig.open(|_| ())?, &passes)?;
    in_every_tier(rig.target, &rig.model, &passes, &expected)
}

fn kv_residence(rig: &Rig) -> Outcome {
    let changes: [fn(&mut Setup); 3] = [
        |setup| setup.kv_whole = true,
        |setup| setup.kv_vram_pages = Some(2),
        |setup| (setup.kv_vram_pages, setup.vram_slots) = (Some(1), Some(5)),
    ];
    let passes = [Pass::prompt(1, 0, 62), Pass::prompt(0, 0, 190), Pass::decode(&[(0, 190, 4), (1, 62, 4)])];
    rig.unchanged_by(&changes, &passes)
}

/// A sequence saved with drafts pending goes on in a used slot of another backend.
fn restored(rig: &Rig) -> Outcome {
    let mut first = rig.open(|_| ())?;
    let drafts = Pass::decode(&[(0, PROMPT, 8)]).drafted().wrong_from(6);
    rig.model.run(&mut *first, &[Pass::prompt(0, 0, PROMPT), drafts])?;
    let state = first.save_state(0)?;
    let page = PageLayout::new(&rig.model.program, rig.setup.limits.kv).bytes;
    let mut pages = vec![0; (PROMPT + 8).div_ceil(PAGE_CELLS) * page];
    first.save_pages(0, 0, &mut pages)?;
    let rest = [Pass::decode(&[(0, PROMPT + 6, 2)]), Pass::prompt(0, PROMPT + 8, 3)];
    let expected = rig.model.run(&mut *first, &rest)?;
    drop(first);

    let mut second = rig.open(|_| ())?;
    rig.model.run(&mut *second, &[Pass::decode(&[(1, 0, 2), (5, 0, 4)]).drafted()])?;
    second.load_state(5, &state)?;
    second.load_pages(5, 0, &pages[..page])?;
    second.load_pages(5, 1, &pages[page..])?;
    same(&rig.model.run(&mut *second, &rest.map(|pass| pass.moved_to(5)))?, &expected)
}

/// With no page to spare, one sequence takes the pages that another gives up, and disturbs none that it keeps.
fn released(rig: &Rig) -> Outcome {
    let expected = rig.model.run(&mut *rig.open(|_| ())?, &windows(&[1, 8]))?;
    let mut backend = rig.open(|setup| (setup.limits.context, setup.limits.kv_pages) = (3 * PAGE_CELLS, 3))?;
    rig.model.run(&mut *backend, &[Pass::prompt(1, 0, 130)])?;
    backend.release(1, 0)?;
    let mut rows = rig.model.run(&mut *backend, &windows(&[]))?;
    rig.model.run(&mut *backend, &[Pass::prompt(2, 0, 65)])?;
    backend.release(0, PROMPT)?;
    backend.release(2, PAGE_CELLS)?;
    rows.extend(rig.model.run(&mut *backend, &windows(&[1, 8])[1..])?);
    same(&rows, &expected)
}
