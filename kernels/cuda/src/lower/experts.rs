//! Routed experts and the shared one.

use super::products::{Jobs, Matmul, MatmulBlock, Matvec, Write};
use super::rows::Sum;
use super::{Lowering, Rows, Step};
use crate::driver::Address;
use crate::kernel::{Source, Traffic, args};
use crate::layout::{Bump, Element, View};
use crate::tune;
use strata_ops::{BatchKind, Experts, MAX_WINDOW, Matrix};

/// The blocks of `fetch.cu`: with 16 KiB of reads each, enough to fill the bus.
const FETCH_BLOCKS: usize = 32;

/// The activations of a feed-forward network. A prompt keeps the SwiGLU of gate and up in `gate`.
struct Hidden {
    gate: View,
    up: View,
    out: View,
}

impl Hidden {
    fn take(bump: &mut Bump, kind: BatchKind, rows: usize, hidden: usize, width: usize) -> Self {
        let mut view = |rows, width| View::take(bump, rows, width, Element::local(kind));
        let up_rows = if kind == BatchKind::Decode { rows } else { 0 };
        Self { gate: view(rows, hidden), up: view(up_rows, hidden), out: view(rows, width) }
    }

    /// `Part` in `expert_down.cu`.
    fn args(&self) -> crate::kernel::Args {
        args![self.gate.address, self.up.address, self.out.address]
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
        let (pairs, width) = (rows * op.used, op.router.tensor.columns());
        let (max_jobs, lists) = match kind {
            BatchKind::Decode => (pairs, 0),
            BatchKind::Prompt => (pairs.min(pairs / MatmulBlock::routed().tokens + op.count()), op.count() * rows),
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
        let mut parts = vec![(&op.router, scratch.logits)];
        parts.extend(weight.map(|weight| (weight, scratch.shared_logits)));
        if let Some(shared) = op.shared.as_ref().filter(|_| decode) {
            parts.extend([(&shared.gate, scratch.shared.gate), (&shared.up, scratch.shared.up)]);
        }
        self.project("router", self.view(op.input), &parts, Write::Set(1.0));
        if decode {
            self.route(op, layer, &scratch);
            self.decode_experts(op, layer, &scratch);
        } else {
            self.prompt_experts(op, layer, &scratch);
        }

        let (stream, mailbox) = (self.view(op.stream), &layout.host.mailbox);
        let kernel = Source::Norm
            .kernel()
            .with("USED", op.used)
            .with("Result", self.local())
            .with("SHARED", usize::from(op.shared.is_some()) + usize::from(weight.is_some()))
            .with("TIERED", decode && self.target.tiered);
        let results = args![scratch.routed.out.address, scratch.shared.out.address, scratch.shared_logits.address];
        let host = args![mailbox.answer, layout.settled, mailbox.results];
        let args = args![stream.address, scratch.weights, &results, op.scale, layer + 1, &host];
        self.pending = Some(Sum { stream, kernel, args });
    }

    fn route(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input) = (self.target.layout, self.view(op.input));
        let (mailbox, tiered) = (&layout.host.mailbox, self.target.tiered);
        let kernel = Source::Route.kernel().with("EXPERTS", op.count()).with("USED", op.used);
        let table = layout.expert_slots + 8 * layer * op.count();
        let host = args![input.address, mailbox.input, mailbox.report(layer), mailbox.answer, layout.settled];
        let args = args![scratch.logits.address, table, scratch.weights, scratch.jobs, self.count(), layer + 1, &host];
        self.push(kernel.with("WIDTH", input.width).with("TIERED", tiered).launch([1, 1, 1], 256, args));
        self.steps.push(Step::Routed { layer });
        if tiered {
            let args = args![layout.settled, mailbox.answer, layout.experts.layers[layer].bytes];
            self.push(Source::Fetch.kernel().launch([tune("FETCH", FETCH_BLOCKS), 1, 1], 256, args));
        }
    }

    /// The traffic counts every pair, though rows that share an expert read it once.
    fn decode_experts(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let [gate, up, down] = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0));
        let (offsets, jobs) = (layout.experts.layers[layer].offsets, scratch.max_jobs);
        let shape = |source: Source, depth: usize| {
            let kernel = source.kernel().with("WIDTH", input.width).with("HIDDEN", gate.rows.len());
            kernel.with("DOWN_OFFSET", offsets[2]).with("WARP_TILES", depth)
        };
        let extent = |matrices: &[&Matrix], depth: usize| {
            let products = matrices.iter().map(|&matrix| Matvec { matrix, depth });
            products.fold((0, 0), |(blocks, shared), p| (p.blocks().max(blocks), p.shared_bytes(rows).max(shared)))
        };

        let depth = tune("UP_DEPTH", 1);
        let (blocks, shared_bytes) = extent(&[&gate, &up], depth);
        let kernel = shape(Source::ExpertUp, depth).with("GATE", gate.tensor.ty).with("UP", up.tensor.ty);
        let kernel = kernel
            .with("USED", op.used)
            .with("UP_OFFSET", offsets[1])
            .with("DOWN_BYTES", down.tiled_bytes() * tune("DOWN_PREFETCH", 1));
        let args = args![scratch.jobs, input.address, scratch.routed.gate.address, scratch.routed.up.address];
        let launch = kernel.launch([2 * blocks, jobs, 1], Matvec::THREADS, args).with_shared(shared_bytes);
        self.push(launch.moving(Traffic::Fixed(jobs * (gate.tiled_bytes() + up.tiled_bytes()))));

        let depth = tune("DOWN_DEPTH", 1);
        let mut kernel = shape(Source::ExpertDown, depth).with("DOWN", down.tensor.ty);
        let shared = op.shared.as_ref().map(|shared| &shared.down);
        if let Some(Matrix { tensor, .. }) = shared {
            kernel = kernel.with("SHARED_DOWN", tensor.ty).with("SHARED_HIDDEN", tensor.columns());
        }
        let (blocks, shared_bytes) = extent(&[&down, shared.unwrap_or(&down)], depth);
        let (weights, shared_rows) = shared.map(|matrix| (layout.weights.matrix(matrix), rows)).unwrap_or_default();
        let args = args![scratch.jobs, &scratch.routed.args(), &scratch.shared.args(), weights, shared_rows];
        let launch = kernel.launch([blocks, shared_rows.div_ceil(MAX_WINDOW) + jobs, 1], Matvec::THREADS, args);
        let bytes = jobs * down.tiled_bytes() + shared.map_or(0, Matrix::tiled_bytes);
        self.push(launch.with_shared(shared_bytes).moving(Traffic::Fixed(bytes)));
    }

    fn prompt_experts(&mut self, op: &Experts, layer: usize, scratch: &Scratch) {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let kernel = Source::PromptRoute.kernel().with("EXPERTS", op.count()).with("USED", op.used);
        let args = args![scratch.logits.address, scratch.weights, layout.counts, scratch.lists, rows];
        self.push(kernel.launch([rows.div_ceil(8), 1, 1], 256, args).named("route"));
        let (host_counts, job_rows) = (layout.host.counts + 4 * layer * op.count(), MatmulBlock::routed().tokens);
        let args = args![layout.counts, host_counts, scratch.jobs, op.count(), rows, job_rows, scratch.max_jobs];
        self.push(Source::PromptJobs.kernel().launch([1, 1, 1], 1024, args).named("route"));

        let write = Write::Set(1.0);
        let halves = |[gate, up, down]: [_; 3], hidden: &Hidden| {
            let first = Matmul { input, matrix: gate, up: Some(up), out: hidden.gate, write };
            [first, Matmul { input: hidden.gate, matrix: down, up: None, out: hidden.out, write }]
        };
        if let Some(shared) = &op.shared {
            let products = halves([&shared.gate, &shared.up, &shared.down], &scratch.shared);
            products.iter().for_each(|product| self.matmul("shared_expert", product));
        }
        self.steps.push(Step::Routed { layer });
        let table = if self.target.tiered { layout.staged_slots } else { layout.expert_slots };
        let jobs =
            Jobs { count: scratch.max_jobs, args: args![scratch.jobs, scratch.lists, table + 8 * layer * op.count()] };
        let ([gate, up, down], experts) = (layout.experts.layers[layer].offsets, op.count().min(rows * op.used));
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0));
        let [first, second] = halves(matrices.each_ref(), &scratch.routed);
        self.push(first.routed([gate, up], op.used, &jobs, experts).named("expert_up"));
        self.push(second.routed([down, down], 1, &jobs, experts).named("expert_down"));
    }
}
