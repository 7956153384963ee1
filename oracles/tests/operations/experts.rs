//! Experts, in every tier.

use crate::bounds::{HALF, SAME_INT8, times};
use crate::model::{Model, Sketch};
use crate::pass::{Pass, awkward_counts, row_counts};
use crate::target::{Setup, Target};
use crate::weights::Draft;
use crate::{Outcome, Suite, at, ensure};
use strata_gguf::Rng;
use strata_gguf::WeightType::{self, *};
use strata_ops::*;
use strata_oracles::identical;

#[derive(Clone, Copy, PartialEq)]
pub enum Shared {
    Absent,
    Plain,
    Weighed,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub width: usize,
    pub hidden: usize,
    pub count: usize,
    pub used: usize,
    /// Of gate, up and down.
    pub types: [WeightType; 3],
    pub router: WeightType,
    /// Experts this far apart have the same row in an F32 router, and so tie.
    pub period: usize,
    /// Whether gate and up share a tensor.
    pub fused: bool,
    pub shared: Shared,
}

pub const SMALL: Shape = Shape {
    width: 512,
    hidden: 256,
    count: 6,
    used: 2,
    types: [Q4_K; 3],
    router: F32,
    period: 6,
    fused: false,
    shared: Shared::Absent,
};

pub fn add(suite: &mut Suite) {
    let types = [Q4_K, Q4_K, Q6_K];
    let real =
        Shape { width: 2048, hidden: 512, count: 12, period: 12, used: 8, types, shared: Shared::Weighed, ..SMALL };
    suite.both("experts::real", move |target, kind| {
        let passes =
            if kind == BatchKind::Prompt { vec![Pass::prompt(0, 0, 19)] } else { row_counts(kind)[..2].into() };
        check(target, kind, real, &passes)
    });
    let narrow = Shape { width: 64, hidden: 32, types: [Q8_0; 3], ..SMALL };
    let awkward = [
        ("256_of_them", Shape { count: 256, period: 256, used: 8, shared: Shared::Weighed, ..narrow }),
        ("ties", Shape { count: 40, period: 13, used: 5, ..narrow }),
        ("all_used", Shape { used: 6, ..narrow }),
        ("576", Shape { width: 576, hidden: 96, used: 3, fused: true, shared: Shared::Plain, ..narrow }),
        ("mixed", Shape { types: [Q2_K, F16, Q5_K], router: Q8_0, used: 1, shared: Shared::Weighed, ..SMALL }),
    ];
    for (name, shape) in awkward {
        suite.both(format!("experts::{name}"), move |target, kind| check(target, kind, shape, &awkward_counts(kind)));
    }
    for &ty in WeightType::ALL {
        let shape = Shape { types: [ty; 3], ..SMALL };
        suite.both(format!("experts::{ty}"), move |target, kind| {
            let passes = if kind == BatchKind::Prompt {
                vec![Pass::prompt(0, 0, if target == Target::PORTABLE { 11 } else { 53 })]
            } else {
                row_counts(kind)
            };
            check(target, kind, shape, &passes)
        });
    }
}

impl Shape {
    /// Adds the weights of the operation, under names that start with `layer`.
    pub fn draft(&self, draft: &mut Draft, layer: &str) {
        let Self { width, hidden, count, types: [gate, up, down], .. } = *self;
        let name = |part: &str| format!("{layer}.{part}");
        if self.router == F32 {
            // f16 holds these weights, so that no kernel's rounding can change a route.
            let weight = |index: usize| (Rng::new((index % (width * self.period)) as u64).normal() * 64.0).round();
            draft.values(&name("router"), &[width, count], |index, _| weight(index) / 2048.0);
        } else {
            draft.matrix(&name("router"), &[width, count], self.router);
        }
        draft.matrix(&name("gate"), &[width, hidden * (1 + usize::from(self.fused)), count], gate);
        if !self.fused {
            draft.matrix(&name("up"), &[width, hidden, count], up);
        }
        draft.matrix(&name("down"), &[hidden, width, count], down);
        if self.shared != Shared::Absent {
            // As in real files, the shared expert has a type and a size of its own.
            draft.matrix(&name("shared_gate"), &[width, 160], Q8_0);
            draft.matrix(&name("shared_up"), &[width, 160], Q8_0);
            draft.matrix(&name("shared_down"), &[160, width], Q8_0);
            draft.matrix(&name("shared_weight"), &[width], F32);
        }
    }

    pub fn push(&self, sketch: &mut Sketch, layer: &str, input: Buffer, stream: Buffer) {
        let matrix = |part: &str| sketch.weights.matrix(&format!("{layer}.{part}"));
        let stack = |part: &str| sketch.weights.stack(&format!("{layer}.{part}"));
        let gate = Stack { rows: 0..self.hidden, ..stack("gate") };
        let up = if self.fused { Stack { rows: self.hidden..2 * self.hidden, ..stack("gate") } } else { stack("up") };
        let shared = (self.shared != Shared::Absent).then(|| SharedExpert {
            gate: matrix("shared_gate"),
            up: matrix("shared_up"),
            down: matrix("shared_down"),
            weight: (self.shared == Shared::Weighed).then(|| matrix("shared_weight")),
        });
        let (router, down) = (matrix("router"), stack("down"));
        let op = Experts { input, stream, scale: 0.6, router, used: self.used, gate, up, down, shared };
        sketch.push(Op::Experts(Box::new(op)));
    }
}

/// The result is near the interpreter's, and the same in every tier. But for the GPU's prompts, it is also that of
/// the fastest CPU kernels, and so of every backend.
fn check(target: Target, kind: BatchKind, shape: Shape, passes: &[Pass]) -> Outcome {
    let mut draft = Draft::default();
    draft.lattice("x", shape.width);
    draft.inputs("stream", shape.width);
    shape.draft(&mut draft, "experts");
    let mut sketch = Sketch::new(draft.write()?);
    let (input, stream) = (sketch.input("x"), sketch.embed("stream", 0.1, Lifetime::Stream));
    shape.push(&mut sketch, "experts", input, stream);
    let model = sketch.finish(&[stream], None);

    let (bound, standard) = match (kind, target) {
        (BatchKind::Prompt, Target::Cuda) => (times(2.0, HALF), target),
        _ => (SAME_INT8, Target::fastest_cpu()),
    };
    let rows = model.checked_run(target, passes, bound)?;
    if standard != target {
        let expected = model.run(&mut *standard.open(&model.program, &Setup::default())?, passes)?;
        at(format!("against {standard}"), identical(&rows, &expected, shape.width))?;
    }
    in_every_tier(target, &model, passes, &rows)
}

/// Demands the same bits wherever the experts are, and checks by the counters that they really were there.
pub fn in_every_tier(target: Target, model: &Model, passes: &[Pass], expected: &[f32]) -> Outcome {
    let table = strata_ops::experts::ExpertTable::new(&model.program);
    let (all, some, one_a_layer) = (table.total(), table.total() / 2, table.layers.len());
    let decodes = passes.iter().any(|pass| pass.kind == BatchKind::Decode);
    let tiers: &[(usize, usize, f32)] = match target {
        Target::Cpu(_) => &[(0, one_a_layer, 1.0)],
        Target::Cuda if !decodes => &[(some, all, 0.5), (0, all, 1.0), (0, one_a_layer, 0.0)],
        Target::Cuda => &[
            (all, all, 0.5),
            (some, all, 0.0),
            (some, all, 0.5),
            (some, one_a_layer, 1.0),
            (0, all, 1.0),
            (0, one_a_layer, 0.0),
            (0, one_a_layer, 0.5),
        ],
    };
    for &(vram_slots, ram_slots, cpu_share) in tiers {
        let place = format!("{vram_slots} slots in VRAM, {ram_slots} in RAM, CPU share {cpu_share}");
        let setup = Setup { vram_slots: Some(vram_slots), ram_slots: Some(ram_slots), cpu_share, ..Setup::default() };
        let mut backend = at(&place, target.open(&model.program, &setup))?;
        let rows = at(&place, model.run(&mut *backend, passes))?;
        at(&place, identical(&rows, expected, model.width()))?;

        let counters = backend.counters();
        let misses = counters.lookups - counters.hits;
        let on_cpu = match target {
            Target::Cuda if cpu_share == 0.0 || vram_slots == all => counters.cpu_experts == 0,
            Target::Cuda if cpu_share == 1.0 && vram_slots == 0 => counters.cpu_experts == misses,
            _ => counters.cpu_experts <= misses,
        };
        let from_disk = vram_slots > 0 || ram_slots == all || counters.disk_bytes > 0;
        ensure(on_cpu && from_disk && (counters.lookups > 0) == decodes, || format!("{place}: {counters:?}"))?;
    }
    Ok(())
}
