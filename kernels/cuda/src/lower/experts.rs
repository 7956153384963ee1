//! Routed experts and the shared one.

use super::groups::Groups;
use super::matmul::{Jobs, Matmul, MatmulBlock};
use super::pending::{Pending, Work};
use super::products::{Matvec, Write};
use super::{Lowering, Rows, Step};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, Source, Traffic, args};
use crate::layout::{Bump, Element, Layout, View};
use strata_ops::exact::GROUP;
use strata_ops::{BatchKind, Experts, MAX_WINDOW, Matrix, Router, Scoring};

/// The blocks of `fetch.cu`: with 16 KiB of reads each, enough to fill the bus.
const FETCH_BLOCKS: usize = 32;

/// Carries out the orders in the layout's `settled`, for experts of one layer.
pub fn fetch(layout: &Layout, layer: usize) -> Launch {
    let args = args![layout.settled, layout.host.mailbox.answer, layout.experts.layers[layer].bytes];
    Source::Fetch.kernel().launch([FETCH_BLOCKS, 1, 1], 256, args)
}

/// The activations of a feed-forward network.
struct Hidden {
    hidden: View,
    out: View,
}

impl Hidden {
    fn take(bump: &mut Bump, kind: BatchKind, rows: usize, hidden: usize, width: usize) -> Self {
        Self { hidden: View::local(bump, rows, hidden, kind), out: View::take(bump, rows, width, Element::local(kind)) }
    }
}

pub struct Scratch {
    logits: View,
    shared_logits: View,
    weights: Address,
    jobs: Address,
    max_jobs: usize,
    lists: Address,
    routed: Hidden,
    shared: Hidden,
}

impl Scratch {
    pub fn take(bump: &mut Bump, op: &Experts, kind: BatchKind, rows: usize) -> Self {
        let (pairs, width) = (rows * op.router.used, op.router.matrix.tensor.columns());
        let (max_jobs, lists) = match kind {
            BatchKind::Decode => (pairs, 0),
            BatchKind::Prompt => (pairs.min(pairs / MatmulBlock::SMALL.tokens + op.count()), op.count() * rows),
        };
        let (shared_rows, shared_hidden) = op.shared.as_ref().map_or((0, 0), |shared| (rows, shared.gate.rows.len()));
        Self {
            logits: View::take(bump, rows, op.count(), Element::F32),
            shared_logits: View::take(bump, shared_rows, 1, Element::F32),
            weights: bump.take(4 * pairs),
            jobs: bump.take(32 * max_jobs),
            max_jobs,
            lists: bump.take(4 * lists),
            routed: Hidden::take(bump, kind, pairs, op.gate.rows.len(), width),
            shared: Hidden::take(bump, kind, shared_rows, shared_hidden, width),
        }
    }
}

impl Lowering<'_> {
    pub(super) fn experts(&mut self, op: &Experts) {
        let (layout, decode) = (self.target.layout, matches!(self.rows, Rows::Decode(_)));
        let scratch = Scratch::take(&mut self.scratch(), op, self.frame.kind, self.count());
        let layer = layout.experts.layer_of(op);
        let weight = op.shared.as_ref().and_then(|shared| shared.weight.as_ref());
        let mut parts = vec![(&op.router.matrix, scratch.logits)];
        if let Some(part) = weight.map(|weight| (weight, scratch.shared_logits)) {
            if op.router.input == op.input {
                parts.push(part);
            } else {
                self.project("router", self.view(op.input), &[part], Write::PLAIN);
            }
        }
        self.quantize(self.view(op.input));
        self.project("router", self.view(op.router.input), &parts, Write::PLAIN);
        if decode {
            self.route(op, layer, &scratch);
            self.decode_experts(op, layer, &scratch);
        } else {
            self.prompt_experts(op, layer, &scratch);
        }

        let (stream, mailbox) = (self.view(op.stream), &layout.host.mailbox);
        let kernel = Source::Norm
            .kernel()
            .with("USED", op.router.used)
            .with("Result", self.local())
            .with("OVERWRITE", op.overwrite)
            .with("SHARED", usize::from(op.shared.is_some()) + usize::from(weight.is_some()))
            .with("TIERED", decode && self.target.tiered);
        let results = args![scratch.routed.out.address, scratch.shared.out.address, scratch.shared_logits.address];
        let host = args![mailbox.answer, layout.settled, mailbox.results];
        let args = args![stream.address, scratch.weights, &results, op.scale, layer + 1, &host];
        self.pending = Some(Pending { work: Work::ExpertSum, results: vec![stream], kernel, args });
    }

    /// A kernel with the macros of `router.cuh`, and its `Router`.
    fn router(&self, source: Source, router: &Router) -> (Kernel, Args) {
        let (scoring, sharpness) = match router.scoring {
            Scoring::Softmax { sharpness } => ("SOFTMAX", sharpness),
            Scoring::Sigmoid => ("SIGMOID", 1.0),
            Scoring::RootSoftplus => ("ROOT_SOFTPLUS", 1.0),
        };
        let kernel = source
            .kernel()
            .with("EXPERTS", router.matrix.rows.len())
            .with("USED", router.used)
            .with("SCORING", scoring)
            .with_float("SHARPNESS", sharpness)
            .with_float("SCALE", router.scale)
            .with("BIASED", router.bias.is_some())
            .with("CHOSEN", router.chosen.is_some())
            .with("GAINED", router.gains.is_some());
        let chosen = router.chosen.map(|chosen| self.view(chosen).address).unwrap_or_default();
        (kernel, args![self.vector(router.bias.as_ref()), chosen, self.vector(router.gains.as_ref())])
    }

    fn route(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input) = (self.target.layout, self.view(op.input));
        let (mailbox, tiered) = (&layout.host.mailbox, self.target.tiered);
        let (kernel, router) = self.router(Source::Route, &op.router);
        let table = layout.expert_slots + 8 * layer * op.count();
        let host = args![input.address, mailbox.input, mailbox.report(layer), mailbox.answer, layout.settled];
        let args = args![
            scratch.logits.address,
            table,
            scratch.weights,
            scratch.jobs,
            self.count(),
            layer + 1,
            &host,
            &router
        ];
        self.push(kernel.with("WIDTH", input.width).with("TIERED", tiered).launch([1, 1, 1], 256, args));
        if tiered {
            self.push(fetch(layout, layer));
        }
    }

    /// The traffic counts every pair, though rows that share an expert read it once.
    fn decode_experts(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let routed = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0));
        let shared = op.shared.as_ref().map(|shared| [&shared.gate, &shared.up, &shared.down]);
        let kinds: Vec<[&Matrix; 3]> = std::iter::once(routed.each_ref()).chain(shared).collect();
        let (offsets, jobs) = (layout.experts.layers[layer].offsets, scratch.max_jobs);
        let (weights, shared_rows) =
            shared.map(|all| (all.map(|one| layout.weights.matrix(one)), rows)).unwrap_or_default();
        let grid = |across: Option<usize>| [across.unwrap_or(0), shared_rows.div_ceil(MAX_WINDOW) + jobs, 1];
        let traffic = |part: usize| jobs * routed[part].tiled_bytes() + shared.map_or(0, |all| all[part].tiled_bytes());
        let kernel = |source: Source, parts: &[(&str, usize)]| {
            let mut kernel = source.kernel().with("WIDTH", input.width);
            for (prefix, matrices) in ["", "SHARED_"].iter().zip(&kinds) {
                kernel = kernel.with(&format!("{prefix}HIDDEN"), matrices[0].rows.len());
                for &(name, part) in parts {
                    kernel = kernel.with(&format!("{prefix}{name}"), matrices[part].tensor.ty);
                }
            }
            kernel
        };

        let up = kernel(Source::ExpertUp, &[("GATE", 0), ("UP", 1)])
            .with("USED", op.router.used)
            .with("UP_OFFSET", offsets[1]);
        let (hidden, shared_hidden) = (scratch.routed.hidden, scratch.shared.hidden);
        let args = args![scratch.jobs, input, hidden, shared_hidden, weights[0], weights[1], shared_rows];
        let across = kinds.iter().map(|[gate, ..]| gate.rows.len() / GROUP).max();
        let bytes = |&[gate, up, _]: &[&Matrix; 3]| {
            let turn = if gate.tensor.ty.is_float() || up.tensor.ty.is_float() { MAX_WINDOW / 2 } else { MAX_WINDOW };
            [gate, up].into_iter().map(|matrix| Matvec::whole(matrix, 2).shared_bytes(rows.min(turn))).sum()
        };
        let launch = up.with_activation(op.activation).launch(grid(across), 2 * Matvec::THREADS, args);
        let shared_bytes = kinds.iter().map(bytes).max().unwrap_or(0);
        self.push(launch.with_shared(shared_bytes).moving(Traffic::Fixed(traffic(0) + traffic(1))));

        let downs = || kinds.iter().map(|&[.., matrix]| Matvec::whole(matrix, 1));
        let (out, shared_out) = (scratch.routed.out.address, scratch.shared.out.address);
        let args = args![scratch.jobs, hidden, out, shared_hidden, shared_out, weights[2], shared_rows];
        let down = kernel(Source::ExpertDown, &[("DOWN", 2)]).with("DOWN_OFFSET", offsets[2]);
        let launch = down.launch(grid(downs().map(Matvec::blocks).max()), Matvec::THREADS, args);
        let shared_bytes = downs().map(|product| product.shared_bytes(rows)).max().unwrap_or(0);
        self.push(launch.with_shared(shared_bytes).moving(Traffic::Fixed(traffic(2))));
    }

    fn prompt_experts(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let (kernel, router) = self.router(Source::PromptRoute, &op.router);
        let args = args![scratch.logits.address, scratch.weights, layout.counts, scratch.lists, rows, &router];
        self.push(kernel.launch([rows.div_ceil(8), 1, 1], 256, args).named("route"));
        let block = MatmulBlock::routed(rows * op.router.used / op.count());
        let (host_counts, job_rows) = (layout.host.counts + 4 * layer * op.count(), block.tokens);
        let count = scratch.max_jobs.min(rows * op.router.used / job_rows + op.count());
        let args = args![layout.counts, host_counts, scratch.jobs, op.count(), rows, job_rows, count];
        self.push(Source::PromptJobs.kernel().launch([1, 1, 1], 1024, args).named("route"));

        let product = |input, matrix, up, out| Matmul {
            input,
            matrix,
            up,
            groups: Groups::whole(input),
            out,
            write: Write::PLAIN,
        };
        let halves = |[gate, up, down]: [_; 3], hidden: &Hidden| {
            let first = product(input, gate, Some((up, op.activation)), hidden.hidden);
            [first, product(hidden.hidden, down, None, hidden.out)]
        };
        if let Some(shared) = &op.shared {
            let products = halves([&shared.gate, &shared.up, &shared.down], &scratch.shared);
            products.into_iter().for_each(|product| self.matmuls("shared_expert", vec![product]));
        }
        self.steps.push(Step::Routed { layer });
        let table = if self.target.tiered { layout.staged_slots } else { layout.expert_slots };
        let jobs = Jobs { count, args: args![scratch.jobs, scratch.lists, table + 8 * layer * op.count()] };
        let ([gate, up, down], experts) = (layout.experts.layers[layer].offsets, op.count().min(rows * op.router.used));
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0));
        let [first, second] = halves(matrices.each_ref(), &scratch.routed);
        self.push(first.routed(block, [gate, up], op.router.used, &jobs, experts).named("expert_up"));
        self.push(second.routed(block, [down, down], 1, &jobs, experts).named("expert_down"));
    }
}
