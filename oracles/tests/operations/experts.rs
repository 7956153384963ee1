//! Experts, in every tier.

use crate::bounds::SAME_INT8;
use crate::model::Model;
use crate::pass::{Pass, awkward_counts, row_counts};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::weights::TOKENS;
use crate::{Outcome, Suite, at, ensure};
use strata_gguf::Rng;
use strata_gguf::WeightType::{self, *};
use strata_gpu::StepForm;
use strata_ops::*;
use strata_oracles::identical;

#[derive(Clone, Copy, PartialEq)]
pub enum Shared {
    Absent,
    Plain,
    Weighed,
}

/// What a router has besides its matrix.
#[derive(Clone, Copy, PartialEq)]
pub enum Routing {
    Plain,
    Biased,
    /// A table names each token's experts.
    Chosen,
    /// An input of its own.
    Apart,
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
    pub scoring: Scoring,
    pub routing: Routing,
    /// The router's scale.
    pub scale: f32,
    pub groups: Option<ExpertGroups>,
    pub renormalized: bool,
    /// Whether its matrices have scales and biases.
    pub affine: bool,
    /// With a squared ReLU there is no up matrix.
    pub activation: Activation,
    pub overwrite: bool,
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
    scoring: Scoring::Softmax { sharpness: 1.0 },
    routing: Routing::Plain,
    scale: 1.0,
    groups: None,
    renormalized: true,
    affine: false,
    activation: Activation::Silu,
    overwrite: false,
};

pub const SIGMOID: Shape = Shape { scoring: Scoring::Sigmoid, routing: Routing::Biased, ..SMALL };

pub const GELU: Shape = Shape {
    scoring: Scoring::Softmax { sharpness: 1.7 },
    routing: Routing::Apart,
    activation: Activation::Gelu,
    affine: true,
    fused: true,
    overwrite: true,
    ..SMALL
};

/// The limit is so low that many values reach it.
pub const CLAMPED: Shape = Shape {
    scoring: Scoring::RootSoftplus,
    scale: 1.5,
    activation: Activation::ClampedSilu { limit: 1.2 },
    shared: Shared::Plain,
    overwrite: true,
    ..SIGMOID
};

const QUICK_GELU: Shape = Shape { activation: Activation::ClampedQuickGelu { limit: 1.2 }, affine: true, ..SMALL };

const SQUARED: Shape = Shape { activation: Activation::SquaredRelu, shared: Shared::Plain, ..SIGMOID };

pub fn add(suite: &mut Suite) {
    suite.add("experts::after_a_norm", after_a_norm);
    for ty in [Q8_0, F16] {
        suite.both(format!("experts::faint::{ty}"), move |target, kind| faint(target, kind, ty));
    }
    let types = [Q4_K, Q4_K, Q6_K];
    let real =
        Shape { width: 2048, hidden: 512, count: 12, period: 12, used: 8, types, shared: Shared::Weighed, ..SMALL };
    suite.both("experts::real", move |target, kind| briefly(target, kind, real));
    // There are few of them, since the number of experts and their size do not meet in any kernel's work.
    let sized = |width, hidden, used, types, shape| Shape {
        width,
        hidden,
        count: used + 2,
        period: used + 2,
        used,
        types,
        ..shape
    };
    let families = [
        ("qwen4exp", sized(2560, 640, 10, [Q4_K, Q4_K, Q5_0], Shape { overwrite: true, ..real })),
        ("lfm2moe", sized(2048, 1792, 4, types, SIGMOID)),
        ("gemma4", sized(2816, 704, 8, [Q4_K, Q4_K, Q5_1], GELU)),
        ("deepseek4", sized(4096, 2048, 6, [MXFP4; 3], CLAMPED)),
        ("gpt_oss", sized(2880, 2880, 4, [MXFP4; 3], QUICK_GELU)),
        ("nemotron", sized(2688, 1856, 6, [Q5_0; 3], SQUARED)),
    ];
    for (name, shape) in families {
        suite.heavy().both(format!("experts::real::{name}"), move |target, kind| briefly(target, kind, shape));
    }
    let narrowed =
        |count, used, shape| Shape { width: 64, hidden: 32, types: [Q8_0; 3], count, period: count, used, ..shape };
    let narrow = narrowed(6, 2, SMALL);
    let grouped = |count, used| Shape { groups: Some(ExpertGroups { count, used }), ..SIGMOID };
    let awkward = [
        ("256_of_them", Shape { count: 256, period: 256, used: 8, shared: Shared::Weighed, ..narrow }),
        ("ties", Shape { count: 40, period: 13, used: 5, ..narrow }),
        ("all_used", Shape { used: 6, ..narrow }),
        ("576", Shape { width: 576, hidden: 96, used: 3, fused: true, shared: Shared::Plain, ..narrow }),
        ("mixed", Shape { types: [Q2_K, F16, Q5_K], router: Q8_0, used: 1, shared: Shared::Weighed, ..SMALL }),
        ("512_of_them", Shape { overwrite: true, ..narrowed(512, 10, SMALL) }),
        ("sigmoid", narrowed(288, 8, Shape { scoring: Scoring::Sigmoid, scale: 2.5, overwrite: false, ..CLAMPED })),
        ("sigmoid_ties", Shape { period: 13, ..narrowed(40, 5, SIGMOID) }),
        ("sigmoid_unbiased", Shape { routing: Routing::Plain, ..narrowed(40, 5, SIGMOID) }),
        ("root_softplus", Shape { width: 576, ..narrowed(9, 3, CLAMPED) }),
        ("chosen", Shape { routing: Routing::Chosen, ..narrowed(40, 6, CLAMPED) }),
        ("gelu", Shape { width: 576, ..narrowed(9, 3, GELU) }),
        ("gelu_f16", Shape { types: [F16; 3], router: Q8_0, shared: Shared::Weighed, ..narrowed(9, 3, GELU) }),
        ("quick_gelu", Shape { width: 576, shared: Shared::Weighed, ..narrowed(9, 3, QUICK_GELU) }),
        ("squared", Shape { width: 576, hidden: 96, ..narrowed(9, 3, SQUARED) }),
        ("squared_f16", Shape { types: [F16; 3], affine: true, ..narrowed(9, 3, SQUARED) }),
        ("groups", Shape { renormalized: false, ..narrowed(256, 8, grouped(8, 4)) }),
        ("groups_ties", Shape { period: 12, ..narrowed(42, 5, grouped(7, 2)) }),
        ("whole_softmax", Shape { renormalized: false, scale: 4.0, ..narrowed(43, 6, SMALL) }),
    ];
    for (name, shape) in awkward {
        suite.both(format!("experts::{name}"), move |target, kind| check(target, shape, &awkward_counts(kind)));
    }
    for &ty in WeightType::ALL {
        let shape = Shape { types: [ty; 3], ..SMALL };
        suite.both(format!("experts::{ty}"), move |target, kind| {
            let passes = if kind == BatchKind::Prompt {
                vec![Pass::prompt(0, 0, if target == Target::PORTABLE { 11 } else { 53 })]
            } else {
                row_counts(kind)
            };
            check(target, shape, &passes)
        });
    }
}

impl Shape {
    fn router(&self, sketch: &mut Sketch, input: Buffer) -> Router {
        let Self { width, count, used, period, scoring, routing, scale, .. } = *self;
        let weights = &sketch.weights;
        let periodic = |index: usize, period: usize| Rng::new((index % period) as u64).normal();
        let matrix = match self.router {
            // f16 holds these weights, so that no kernel's rounding can change a route.
            F32 => {
                weights.values(&[width, count], |index, _| (periodic(index, width * period) * 64.0).round() / 2048.0)
            }
            ty => weights.random(&[width, count], ty),
        };
        let bias =
            (routing == Routing::Biased).then(|| weights.values(&[count], |expert, _| 0.1 * periodic(expert, period)));
        let offset = self
            .affine
            .then(|| weights.values(&[count], |expert, _| (periodic(expert, period) * 64.0).round() / 256.0));
        let matrix = Matrix { affine: Affine { scale: None, bias: offset }, ..matrix.into() };
        let input = match (routing, sketch.source) {
            (Routing::Apart, None) => sketch.input(sketch.weights.lattice(width)),
            (Routing::Apart, Some(_)) => sketch.normed(input, 1),
            _ => input,
        };
        let chosen = (routing == Routing::Chosen).then(|| {
            let mut order: Vec<usize> = (0..count).collect();
            let table = sketch.weights.typed(&[used, TOKENS + 1], I32, &mut |index, rng| {
                let place = index % used;
                order.swap(place, place + rng.below(count - place));
                order[place] as f32
            });
            sketch.embed(table, 1.0, Lifetime::Stream)
        });
        Router {
            input,
            matrix,
            scoring,
            used,
            bias,
            chosen,
            groups: self.groups,
            renormalized: self.renormalized,
            scale,
        }
    }

    pub fn push(&self, sketch: &mut Sketch, input: Buffer, stream: Buffer) {
        let Self { width, hidden, count, types, fused, activation, overwrite, .. } = *self;
        let (router, weights) = (self.router(sketch, input), &sketch.weights);
        let affine = |tensor: &_| if self.affine { weights.affine(tensor) } else { Affine::default() };
        let stack = |columns, rows, ty| {
            let stack = weights.stack([columns, rows, count], ty);
            Stack { affine: affine(&stack.tensor), ..stack }
        };
        let matrix = |shape| {
            let matrix = weights.matrix(shape, Q8_0);
            Matrix { affine: affine(&matrix.tensor), ..matrix }
        };
        let gate = Stack { rows: 0..hidden, ..stack(width, hidden * (1 + usize::from(fused)), types[0]) };
        let up = (activation != Activation::SquaredRelu).then(|| match fused {
            true => Stack { rows: hidden..2 * hidden, ..gate.clone() },
            false => stack(width, hidden, types[1]),
        });
        let down = stack(hidden, width, types[2]);
        // As in real files, the shared expert has a type and a size of its own.
        let shared = (self.shared != Shared::Absent).then(|| SharedExpert {
            gate: matrix([width, 160]),
            up: up.is_some().then(|| matrix([width, 160])),
            down: matrix([160, width]),
            weight: (self.shared == Shared::Weighed).then(|| weights.random(&[width], F32).into()),
        });
        let op = Experts { input, stream, overwrite, scale: 0.6, router, activation, gate, up, down, shared };
        sketch.push(Op::Experts(Box::new(op)));
    }
}

/// In decode, a GPU's router may work out the norm before it. That changes no bit.
fn after_a_norm(target: Target) -> Outcome {
    let (mut sketch, width) = (Sketch::new(), 2304);
    let stream = sketch.stream(width, 1.0);
    let normed = sketch.normed(stream, 1);
    Shape { width, hidden: 32, types: [Q8_0; 3], count: 20, period: 20, shared: Shared::Weighed, ..SMALL }.push(
        &mut sketch,
        normed,
        stream,
    );
    let model = sketch.finish(&[stream], None);
    let backend = &mut *target.open(&model.program, &Setup::default())?;
    let decoded = model.run(backend, &[Pass::decode(&[(0, 0, 1)]), Pass::decode(&[(0, 1, 5)])])?;
    Ok(identical(&decoded, &model.run(backend, &[Pass::prompt(0, 0, 6)])?, width)?)
}

/// Each token's input is fainter than the last, down to where hidden values would be subnormal. The results never are, so
/// a GPU that flushes such numbers has the CPU's bits.
fn faint(target: Target, kind: BatchKind, ty: WeightType) -> Outcome {
    let (mut sketch, width) = (Sketch::new(), 64);
    let size = |token: usize| 0.5f32.powi(20 + (token % 50) as i32);
    let input = sketch.input(sketch.weights.values(&[width, TOKENS], |at, rng| size(at / width) * rng.normal()));
    let stream = sketch.stream(width, f32::NAN);
    Shape { width, hidden: 32, types: [ty; 3], overwrite: true, ..SMALL }.push(&mut sketch, input, stream);
    let (model, passes) = (sketch.finish(&[stream], None), awkward_counts(kind));
    let rows = model.run(&mut *target.open(&model.program, &Setup::default())?, &passes)?;
    ensure(rows.iter().all(|&x| x == 0.0 || x.is_normal()), || "a result is subnormal".into())?;
    ensure(rows.contains(&0.0) && rows.iter().any(|&x| x != 0.0), || "the inputs miss the limit".into())?;
    model.like_the_cpu(target, &passes, &rows)
}

fn briefly(target: Target, kind: BatchKind, shape: Shape) -> Outcome {
    let passes = if kind == BatchKind::Prompt { vec![Pass::prompt(0, 0, 19)] } else { row_counts(kind)[..2].into() };
    check(target, shape, &passes)
}

/// The result is near the interpreter's, and the same in every tier. It is also that of the fastest CPU kernels, and
/// so of every backend.
fn check(target: Target, shape: Shape, passes: &[Pass]) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.lattice(shape.width));
    let stream = sketch.stream(shape.width, if shape.overwrite { f32::NAN } else { 0.1 });
    shape.push(&mut sketch, input, stream);
    let model = sketch.finish(&[stream], None);

    let rows = model.checked_run(target, passes, SAME_INT8)?;
    model.like_the_cpu(target, passes, &rows)?;
    in_every_tier(target, &model, passes, &rows)
}

/// Demands the same bits wherever the experts are, and checks by the counters that they really were there.
pub fn in_every_tier(target: Target, model: &Model, passes: &[Pass], expected: &[f32]) -> Outcome {
    let table = strata_ops::experts::ExpertTable::new(&model.program);
    let (all, some, one_a_layer) = (table.total(), table.total() / 2, table.layers.len());
    let decodes = passes.iter().any(|pass| pass.kind == BatchKind::Decode);
    let is_short = passes.iter().all(|pass| pass.tokens.len() < 20);
    let tiers: &[(usize, usize, f32)] = match target {
        Target::Cpu(_) => &[(0, one_a_layer, 1.0)],
        _ if !decodes => &[(some, all, 0.5), (0, all, 1.0), (0, one_a_layer, 0.0)],
        _ => &[
            (all, all, 0.5),
            (some, all, 0.0),
            (some, all, 0.5),
            (some, one_a_layer, 1.0),
            (0, all, 1.0),
            (0, one_a_layer, 0.0),
            (0, one_a_layer, 0.5),
        ],
    };
    let forms: &[_] =
        if target.may_wait() && decodes { &[Some(StepForm::Whole), Some(StepForm::Cut)] } else { &[None] };
    let cases = tiers.iter().flat_map(|&tier| forms.iter().map(move |&form| (tier, form)));
    for ((vram_slots, ram_slots, cpu_share), step_form) in cases {
        let place = format!("{vram_slots} slots in VRAM, {ram_slots} in RAM, CPU share {cpu_share}, {step_form:?}");
        let setup = Setup {
            vram_slots: Some(vram_slots),
            ram_slots: Some(ram_slots),
            cpu_share,
            step_form,
            ..Setup::default()
        };
        let mut backend = at(&place, target.open(&model.program, &setup))?;
        let rows = at(&place, model.run(&mut *backend, passes))?;
        at(&place, identical(&rows, expected, model.width()))?;

        let counters = backend.counters();
        let misses = counters.lookups - counters.hits;
        let cpu_share = if target.has_cpu_bits()? { cpu_share } else { 0.0 };
        let on_cpu = match target {
            _ if target.is_gpu() && (cpu_share == 0.0 || vram_slots == all) => counters.cpu_experts == 0,
            _ if target.is_gpu() && cpu_share == 1.0 && vram_slots == 0 => counters.cpu_experts == misses,
            _ => counters.cpu_experts <= misses,
        };
        // The CPU takes a prompt's experts too, from pinned RAM.
        let shares_all = target.is_gpu() && cpu_share == 1.0 && ram_slots == all && !decodes && is_short;
        ensure(!shares_all || counters.pcie_bytes == 0, || format!("{place}: {counters:?}"))?;
        let from_disk = vram_slots > 0 || ram_slots == all || counters.disk_bytes > 0;
        ensure(on_cpu && from_disk && (counters.lookups > 0) == decodes, || format!("{place}: {counters:?}"))?;
    }
    Ok(())
}
