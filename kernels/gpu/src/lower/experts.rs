//! Routed experts and the shared one.

use super::matmul::{Block, Jobs, Matmul};
use super::matvec::Matvec;
use super::shapes::{Groups, Write};
use super::{DecodeShape, Lowering, Rows, Step, Target};
use crate::kernel::args::{
    self, DownPart, ExpertDown, ExpertSum, ExpertUp, Fetch, PromptJobs, PromptRoute, Route, Turn,
};
use crate::kernel::{Constants, Launch, Traffic};
use crate::layout::scratch::Mixture;
use crate::layout::{Layout, View};
use crate::mailbox::{orders_ticket, results_ticket};
use crate::{Address, StepForm};
use strata_ops::exact::GROUP;
use strata_ops::{Activation, Experts, MAX_WINDOW, Matrix, Router, Scoring};

/// The blocks of `fetch`: with 16 KiB of reads each, enough to fill PCIe.
const FETCH_BLOCKS: usize = 32;

/// A layer of experts in a batch.
#[derive(Clone, Copy, Debug)]
pub struct Routed {
    pub layer: usize,
    /// How many experts a row takes.
    pub used: usize,
    pub activation: Activation,
}

/// The same in a chunk of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct RoutedChunk {
    pub routed: Routed,
    pub rows: usize,
    pub input: View,
    /// For each expert, `rows` places for its pairs.
    pub lists: Address,
    /// A row for each pair.
    pub out: View,
}

/// The matrices of a routed or a shared expert.
#[derive(Clone, Copy)]
struct Network<'a> {
    gate: &'a Matrix,
    up: Option<&'a Matrix>,
    down: &'a Matrix,
}

impl<'a> Network<'a> {
    fn new(matrices: impl IntoIterator<Item = &'a Matrix>) -> Self {
        let all: Vec<_> = matrices.into_iter().collect();
        Self { gate: all[0], up: (all.len() == 3).then_some(all[1]), down: all[all.len() - 1] }
    }

    /// Those that read the input.
    fn inward(self) -> impl Iterator<Item = &'a Matrix> {
        std::iter::once(self.gate).chain(self.up)
    }
}

/// Carries out the copies in the layout's `resolved`, for experts of one layer.
pub fn fetch(layout: &Layout, layer: usize) -> Launch {
    let args = Fetch {
        resolved: layout.resolved,
        answer: layout.host.mailbox.answer,
        bytes: layout.experts.layers[layer].bytes,
    };
    Launch::new(args, Constants::new(), [FETCH_BLOCKS, 1, 1], 256)
}

/// Carries out the orders in the mailbox, which are for this operation.
pub fn take_orders(target: Target, op: &Experts, shape: DecodeShape) -> [Launch; 2] {
    let lowering = target.lowering(&target.layout.decode, Rows::Decode(shape));
    let scratch = Mixture::take(&mut lowering.scratch(), op, lowering.sizes());
    [lowering.route(op, &scratch, Turn::Misses), fetch(target.layout, target.layout.experts.layer_of(op))]
}

impl Lowering<'_> {
    /// Computes the experts, and gives what the kernel needs that adds their results to the stream.
    pub(super) fn experts(&mut self, op: &Experts) -> (ExpertSum, Constants) {
        let (layout, scratch) = (self.target.layout, Mixture::take(&mut self.scratch(), op, self.sizes()));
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
        let form = match self.rows {
            Rows::Decode(shape) => {
                let form = self.target.tiered.then_some(shape.form);
                self.decode_experts(op, &scratch, form);
                form
            }
            Rows::Chunk(_) => {
                self.prompt_experts(op, layer, &scratch);
                None
            }
        };

        let sum = ExpertSum {
            weights: scratch.weights,
            routed: scratch.routed.out.address,
            shared: scratch.shared.as_ref().map(|shared| shared.out.address).unwrap_or_default(),
            shared_logits: scratch.shared_logits.address,
            scale: op.scale,
            ticket: if form == Some(StepForm::Whole) { results_ticket(layer) } else { 0 },
            answer: layout.host.mailbox.answer,
            resolved: layout.resolved,
            host_results: layout.host.mailbox.results,
        };
        let constants = Constants::new()
            .with("USED", op.router.used)
            .with("OVERWRITE", op.overwrite)
            .with("SHARED", usize::from(op.shared.is_some()) + usize::from(weight.is_some()))
            .with("TIERED", form.is_some());
        (sum, constants)
    }

    fn router(&self, router: &Router) -> (args::Router, Constants) {
        let (scoring, sharpness) = match router.scoring {
            Scoring::Softmax { sharpness } => ("SOFTMAX", sharpness),
            Scoring::Sigmoid => ("SIGMOID", 1.0),
            Scoring::RootSoftplus => ("ROOT_SOFTPLUS", 1.0),
        };
        let constants = Constants::new()
            .with("EXPERTS", router.matrix.rows.len())
            .with("USED", router.used)
            .with("SCORING", scoring)
            .with("SHARPNESS", sharpness)
            .with("SCALE", router.scale)
            .with("BIASED", router.bias.is_some())
            .with("CHOSEN", router.chosen.is_some())
            .with("RENORMALIZED", router.renormalized)
            .with("EXPERT_GROUPS", router.groups.map_or(1, |groups| groups.count))
            .with("USED_GROUPS", router.groups.map_or(1, |groups| groups.used));
        (args::Router { bias: self.vector(&router.bias), chosen: self.address(router.chosen) }, constants)
    }

    /// There is no `form` where no expert can be missing.
    fn decode_experts(&mut self, op: &Experts, scratch: &Mixture, form: Option<StepForm>) {
        let fetch = fetch(self.target.layout, self.target.layout.experts.layer_of(op));
        let turn = if form == Some(StepForm::Cut) { Turn::Hits } else { Turn::Whole };
        self.push(self.route(op, scratch, turn));
        if form == Some(StepForm::Whole) {
            self.push(fetch.clone());
        }
        self.networks(op, scratch, true).into_iter().for_each(|launch| self.push(launch));
        // The hits keep the GPU busy while the host reads the report, and queues what comes next.
        if turn == Turn::Hits {
            let networks =
                self.networks(op, scratch, false).map(|launch| launch.named("expert_misses").moving(Traffic::Fixed(0)));
            let misses = [self.route(op, scratch, Turn::Misses), fetch].into_iter().chain(networks).collect();
            self.steps.push(Step::Cut { misses });
        }
    }

    fn route(&self, op: &Experts, scratch: &Mixture, turn: Turn) -> Launch {
        let (layout, input, (router, constants)) = (self.target.layout, self.view(op.input), self.router(&op.router));
        let (mailbox, layer) = (&layout.host.mailbox, layout.experts.layer_of(op));
        let args = Route {
            logits: scratch.logits.address,
            table: layout.expert_slots + 8 * layer * op.count(),
            weights: scratch.weights,
            jobs: scratch.jobs,
            rows: self.count(),
            ticket: orders_ticket(layer),
            turn,
            input: input.address,
            host_input: mailbox.input,
            report: mailbox.report(layer),
            answer: mailbox.answer,
            resolved: layout.resolved,
            router,
        };
        Launch::new(args, constants.with("WIDTH", input.width).with("TIERED", self.target.tiered), [1; 3], 256)
    }

    /// The two products of the jobs, and `with_shared` of the shared expert. The traffic counts every pair, though rows
    /// that share an expert read it once.
    fn networks(&self, op: &Experts, scratch: &Mixture, with_shared: bool) -> [Launch; 2] {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let first: Vec<_> = op.stacks().map(|stack| stack.matrix(0)).collect();
        let (routed, shared) = (Network::new(&first), op.shared.as_ref().map(|shared| Network::new(shared.matrices())));
        let kinds = || std::iter::once(routed).chain(shared);
        let (offsets, jobs) = (&layout.experts.layers[layout.experts.layer_of(op)].offsets, scratch.jobs);
        let address = |matrix: Option<&Matrix>| matrix.map(|matrix| layout.weights.matrix(matrix)).unwrap_or_default();
        let shared_rows = if with_shared && shared.is_some() { rows } else { 0 };
        let grid =
            |across: Option<usize>| [across.unwrap_or(0), shared_rows.div_ceil(MAX_WINDOW) + scratch.max_jobs, 1];
        let traffic =
            |bytes: fn(Network) -> usize| Traffic::Fixed(scratch.max_jobs * bytes(routed) + shared.map_or(0, bytes));
        let constants = Constants::new()
            .with("WIDTH", input.width)
            .with("HIDDEN", routed.gate.rows.len())
            .with_some("SHARED_HIDDEN", shared.map(|shared| shared.gate.rows.len()));
        let of_shared = scratch.shared.as_ref().unwrap_or(&scratch.routed);
        let (hidden, shared_hidden) = (scratch.routed.hidden.output(), of_shared.hidden.output());

        let [shared_gate, shared_up] = [shared.map(|shared| shared.gate), shared.and_then(|shared| shared.up)];
        let of_up = constants
            .clone()
            .with("GATE", routed.gate)
            .with_some("UP", routed.up)
            .with_some("SHARED_GATE", shared_gate)
            .with_some("SHARED_UP", shared_up)
            .with("USED", op.router.used)
            .with("UP_OFFSET", offsets[1])
            .with_activation(op.activation);
        let args = ExpertUp {
            jobs,
            input: input.output(),
            routed: hidden,
            shared: shared_hidden,
            shared_weights: [shared_gate, shared_up].map(address),
            shared_rows,
        };
        let across = kinds().map(|network| network.gate.rows.len() / GROUP).max();
        let bytes = |network: Network| {
            let turn = MAX_WINDOW / if network.inward().any(|matrix| matrix.tensor.ty.is_float()) { 2 } else { 1 };
            network.inward().map(|matrix| Matvec::whole(matrix, 2).shared_bytes(rows.min(turn))).sum()
        };
        let up = Launch::new(args, of_up, grid(across), routed.inward().count() * Matvec::THREADS)
            .with_shared(kinds().map(bytes).max().unwrap_or(0))
            .moving(traffic(|network| network.inward().map(Matrix::tiled_bytes).sum()));

        let shared_down = shared.map(|shared| shared.down);
        let of_down = constants
            .with("DOWN", routed.down)
            .with_some("SHARED_DOWN", shared_down)
            .with("DOWN_OFFSET", offsets[offsets.len() - 1]);
        let args = ExpertDown {
            jobs,
            routed: DownPart { hidden, out: scratch.routed.out.address },
            shared: DownPart { hidden: shared_hidden, out: of_shared.out.address },
            shared_weights: address(shared_down),
            shared_rows,
        };
        let downs = || kinds().map(|network| Matvec::whole(network.down, 1));
        let down = Launch::new(args, of_down, grid(downs().map(Matvec::blocks).max()), Matvec::THREADS)
            .with_shared(downs().map(|product| product.shared_bytes(rows)).max().unwrap_or(0))
            .moving(traffic(|network| network.down.tiled_bytes()));
        [up, down]
    }

    fn prompt_experts(&mut self, op: &Experts, layer: usize, scratch: &Mixture) {
        let (layout, input, rows) = (self.target.layout, self.view(op.input), self.count());
        let ((router, constants), counts, pairs) = (self.router(&op.router), layout.counts, scratch.lists);
        let args =
            PromptRoute { logits: scratch.logits.address, weights: scratch.weights, counts, pairs, rows, router };
        self.push(Launch::new(args, constants, [rows.div_ceil(8), 1, 1], 256).named("route"));
        let (experts, used, jobs) = (op.count(), op.router.used, scratch.jobs);
        let block = Block::routed(rows * used / experts);
        let (host_counts, job_rows) = (layout.host.counts + 4 * layer * experts, block.rows);
        let max_jobs = scratch.max_jobs.min(rows * used / job_rows + experts);
        let args = PromptJobs { counts, host_counts, jobs, experts, rows, job_rows, max_jobs };
        self.push(Launch::new(args, Constants::new(), [1; 3], 1024).named("route"));

        let activation = (op.activation, 1.0);
        if let Some((shared, network)) = op.shared.as_ref().zip(scratch.shared.as_ref()) {
            let [gate, up] = network.halves;
            let parts: Vec<_> = Network::new(shared.matrices()).inward().zip(network.halves).collect();
            self.products("shared_expert", input, &parts, Groups::whole(input), Write::PLAIN);
            self.activate(activation, rows, gate, op.up.is_some().then_some(up), network.hidden);
            let (hidden, parts) = (network.hidden, [(&shared.down, network.out)]);
            self.products("shared_expert", hidden, &parts, Groups::whole(hidden), Write::PLAIN);
        }
        let routed = Routed { layer, used, activation: op.activation };
        let chunk = RoutedChunk { routed, rows, input, lists: pairs, out: scratch.routed.out };
        self.steps.push(Step::Routed(chunk));
        let table = if self.target.tiered { layout.staged_slots } else { layout.expert_slots };
        let jobs = Jobs { count: max_jobs, jobs, pairs, experts: table + 8 * layer * experts };
        let (offsets, touched, gpu) =
            (&layout.experts.layers[layer].offsets, experts.min(rows * used), self.target.gpu);
        let launch = |input, parts: &[_], offsets, pairs_per_row| {
            let product = Matmul { input, parts, groups: Groups::whole(input), write: Write::PLAIN };
            let time = gpu.time_to_multiply(rows * used * product.work());
            let block = product.repeating(block, (rows * used).max(touched * block.rows), gpu.cores);
            product.routed(block, offsets, pairs_per_row, jobs, touched).taking(time)
        };
        let (first, network): (Vec<_>, _) = (op.stacks().map(|stack| stack.matrix(0)).collect(), &scratch.routed);
        let (matrices, [gate, up]) = (Network::new(&first), network.halves);
        let parts: Vec<_> = matrices.inward().zip(network.halves).collect();
        let (inward, outward) = offsets.split_at(parts.len());
        self.push(launch(input, &parts, inward, used).named("expert_up"));
        self.activate(activation, rows * used, gate, op.up.is_some().then_some(up), network.hidden);
        self.push(launch(network.hidden, &[(matrices.down, network.out)], outward, 1).named("expert_down"));
        self.steps.push(Step::Shared(chunk));
    }
}
