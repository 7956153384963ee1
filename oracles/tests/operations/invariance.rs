//! Whole programs, whose results must not depend on how they were reached.

use crate::bounds::{HALF, INT8, SINGLE, times};
use crate::experts::in_every_tier;
use crate::model::Model;
use crate::pass::Pass;
use crate::programs::{self, Build, NAN_TOKEN, WIDTH};
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, at};
use strata_gguf::WeightType::*;
use strata_ops::kv::{KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::*;
use strata_oracles::identical;

/// The rows of the prompt that most tests start with: a window after it crosses into the next page.
const PROMPT: usize = 59;

pub fn add(suite: &mut Suite) {
    type Test = fn(&Rig) -> Outcome;
    let mut tests: Vec<(&str, Test, &[KvFormat])> = vec![
        ("window", window, &[KvFormat::F16, KvFormat::K8V4]),
        ("chunk", chunk, &[KvFormat::F16, KvFormat::K8V4]),
        ("kind", kind, &KvFormat::ALL),
        ("restored", |rig| restored(rig, |_| ()), &KvFormat::ALL),
        ("taken_back", taken_back, &[KvFormat::F16]),
        ("afresh", afresh, &[KvFormat::F16]),
        ("mates", mates, &[KvFormat::F16]),
        ("threads", threads, &[KvFormat::F16]),
        ("released", released, &[KvFormat::F16]),
        ("tiers", tiers, &[KvFormat::F16]),
    ];
    if suite.target.is_gpu() {
        tests.push(("kv_residence", kv_residence, &[KvFormat::F16, KvFormat::K8V4]));
        tests.push(("restored_in_ram", |rig| restored(rig, |setup| setup.kv_vram_pages = Some(1)), &[KvFormat::F16]));
    }
    for (program, build) in programs::ALL {
        // Other instruction sets share the bookkeeping, and have tests of each operation. They cut rows into other tiles.
        let (whole, tests) = match (suite.target, program) {
            (target, _) if target.is_foremost() => (true, &tests[..]),
            (Target::PORTABLE, "hybrid") => (true, &tests[..1]),
            (Target::PORTABLE, _) => (false, &tests[..0]),
            (_, "hybrid") => (true, &tests[..]),
            _ => (false, &tests[..3]),
        };
        if whole {
            suite.both(format!("model::{program}"), move |target, kind| near_the_interpreter(target, kind, build));
        }
        for &(name, test, formats) in tests {
            for &kv in formats {
                suite.add(format!("invariance::{program}::{name}::{kv}"), move |target| {
                    test(&Rig::new(target, build, kv))
                });
            }
        }
    }
}

/// Operations that are right alone are right together, over several chunks.
fn near_the_interpreter(target: Target, kind: BatchKind, build: Build) -> Outcome {
    let passes = match kind {
        BatchKind::Prompt => vec![Pass::prompt(0, 0, 3), Pass::prompt(0, 3, 135), Pass::decode(&[(0, 138, 2)])],
        BatchKind::Decode => vec![Pass::decode(&[(0, 0, 1)]), Pass::decode(&[(1, 0, 3), (0, 1, 8)])],
    };
    // Even in f32, a cell that rounds to the other f16 moves the rows that attend to it.
    let floats = if target.is_gpu() { times(4.0, HALF) } else { times(50.0, SINGLE) };
    for (types, bound) in [([F16, F32], floats), ([Q4_K, Q6_K], times(6.0, INT8))] {
        at(types, build(programs::Options { types, choosy: false }).check(target, &passes, bound))?;
    }
    Ok(())
}

pub struct Rig {
    pub target: Target,
    pub model: Model,
    pub setup: Setup,
}

impl Rig {
    pub fn new(target: Target, build: Build, kv: KvFormat) -> Self {
        Self {
            target,
            model: build(programs::Options { types: [Q4_K, Q6_K], choosy: true }),
            setup: Setup::with_kv(kv),
        }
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
        backend.head(rows.saturating_sub(MAX_DECODE_ROWS)..rows)?;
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
    at("cut anywhere", same(&run(128, 128, &[0, 1, 37, 150, 195])?, &expected))
}

/// A row has the same bits whether it is read or decoded.
fn kind(rig: &Rig) -> Outcome {
    const ROWS: usize = 150;
    let decodes: Vec<_> = (0..ROWS).step_by(6).map(|start| Pass::decode(&[(0, start, 6)])).collect();
    same(&rig.run(|_| (), &[Pass::prompt(0, 0, ROWS)])?, &rig.run(|_| (), &decodes)?)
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

/// A slot that starts again keeps nothing, though NaNs fill its states, rings, windows and pages.
fn afresh(rig: &Rig) -> Outcome {
    let mut poison = [Pass::prompt(0, 0, 70), Pass::decode(&[(0, 70, 8)]).drafted()];
    poison.iter_mut().for_each(|pass| pass.tokens.fill(NAN_TOKEN));
    let decodes = vec![Pass::decode(&[(0, 0, 1)]), Pass::decode(&[(0, 1, 8)])];
    let mut backend = rig.open(|_| ())?;
    for passes in [decodes, windows(&[8])] {
        let expected = rig.model.run(&mut *backend, &passes)?;
        rig.model.run(&mut *backend, &poison)?;
        same(&rig.model.run(&mut *backend, &passes)?, &expected)?;
    }
    Ok(())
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
fn restored(rig: &Rig, change: fn(&mut Setup)) -> Outcome {
    let mut first = rig.open(change)?;
    let drafts = Pass::decode(&[(0, PROMPT, 8)]).drafted().wrong_from(6);
    rig.model.run(&mut *first, &[Pass::prompt(0, 0, PROMPT), drafts])?;
    let state = first.save_state(0)?;
    let page = PageLayout::new(&rig.model.program, rig.setup.limits.kv).bytes;
    let mut pages = vec![0; (PROMPT + 8).div_ceil(PAGE_CELLS) * page];
    first.save_pages(0, 0, &mut pages)?;
    let rest = [Pass::decode(&[(0, PROMPT + 6, 2)]), Pass::prompt(0, PROMPT + 8, 3)];
    let expected = rig.model.run(&mut *first, &rest)?;
    drop(first);

    let mut second = rig.open(change)?;
    rig.model.run(&mut *second, &[Pass::decode(&[(1, 0, 2), (5, 0, 4)]).drafted()])?;
    second.load_state(5, PROMPT + 6, &state)?;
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
