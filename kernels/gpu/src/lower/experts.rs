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
            .with("GAINED", router.gains.is_some());
        let (bias, gains) = (self.vector(&router.bias), self.vector(&router.gains));
        (args::Router { bias, chosen: self.address(router.chosen), gains }, constants)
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
        let routed = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0));
        let shared = op.shared.as_ref().map(|shared| [&shared.gate, &shared.up, &shared.down]);
        let kinds: Vec<[&Matrix; 3]> = std::iter::once(routed.each_ref()).chain(shared).collect();
        let (offsets, jobs) = (layout.experts.layers[layout.experts.layer_of(op)].offsets, scratch.jobs);
        let weights = shared.map(|all| all.map(|one| layout.weights.matrix(one))).unwrap_or_default();
        let shared_rows = if with_shared && shared.is_some() { rows } else { 0 };
        let grid =
            |across: Option<usize>| [across.unwrap_or(0), shared_rows.div_ceil(MAX_WINDOW) + scratch.max_jobs, 1];
        let traffic = |part: usize| {
            scratch.max_jobs * routed[part].tiled_bytes() + shared.map_or(0, |all| all[part].tiled_bytes())
        };
        let shared_type = |part: usize| shared.map(|all| all[part].tensor.ty);
        let constants = Constants::new()
            .with("WIDTH", input.width)
            .with("HIDDEN", routed[0].rows.len())
            .with_some("SHARED_HIDDEN", shared.map(|[gate, ..]| gate.rows.len()));
        let of_shared = scratch.shared.as_ref().unwrap_or(&scratch.routed);
        let (hidden, shared_hidden) = (scratch.routed.hidden.output(), of_shared.hidden.output());

        let of_up = constants
            .clone()
            .with("GATE", routed[0].tensor.ty)
            .with("UP", routed[1].tensor.ty)
            .with_some("SHARED_GATE", shared_type(0))
            .with_some("SHARED_UP", shared_type(1))
            .with("USED", op.router.used)
            .with("UP_OFFSET", offsets[1])
            .with_activation(op.activation);
        let shared_weights = [weights[0], weights[1]];
        let args = ExpertUp {
            jobs,
            input: input.output(),
            routed: hidden,
            shared: shared_hidden,
            shared_weights,
            shared_rows,
        };
        let across = kinds.iter().map(|[gate, ..]| gate.rows.len() / GROUP).max();
        let bytes = |&[gate, up, _]: &[&Matrix; 3]| {
            let turn = if gate.tensor.ty.is_float() || up.tensor.ty.is_float() { MAX_WINDOW / 2 } else { MAX_WINDOW };
            [gate, up].into_iter().map(|matrix| Matvec::whole(matrix, 2).shared_bytes(rows.min(turn))).sum()
        };
        let up = Launch::new(args, of_up, grid(across), 2 * Matvec::THREADS);
        let up =
            up.with_shared(kinds.iter().map(bytes).max().unwrap_or(0)).moving(Traffic::Fixed(traffic(0) + traffic(1)));

        let of_down = constants.with("DOWN", routed[2].tensor.ty).with_some("SHARED_DOWN", shared_type(2));
        let args = ExpertDown {
            jobs,
            routed: DownPart { hidden, out: scratch.routed.out.address },
            shared: DownPart { hidden: shared_hidden, out: of_shared.out.address },
            shared_weights: weights[2],
            shared_rows,
        };
        let downs = || kinds.iter().map(|&[.., matrix]| Matvec::whole(matrix, 1));
        let grid = grid(downs().map(Matvec::blocks).max());
        let down = Launch::new(args, of_down.with("DOWN_OFFSET", offsets[2]), grid, Matvec::THREADS);
        let shared_bytes = downs().map(|product| product.shared_bytes(rows)).max().unwrap_or(0);
        [up, down.with_shared(shared_bytes).moving(Traffic::Fixed(traffic(2)))]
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
            let parts = [(&shared.gate, gate), (&shared.up, up)];
            self.products("shared_expert", input, &parts, Groups::whole(input), Write::PLAIN);
            self.activate(activation, rows, gate, Some(up), network.hidden);
            let (hidden, parts) = (network.hidden, [(&shared.down, network.out)]);
            self.products("shared_expert", hidden, &parts, Groups::whole(hidden), Write::PLAIN);
        }
        let routed = Routed { layer, used, activation: op.activation };
        let chunk = RoutedChunk { routed, rows, input, lists: pairs, out: scratch.routed.out };
        self.steps.push(Step::Routed(chunk));
        let table = if self.target.tiered { layout.staged_slots } else { layout.expert_slots };
        let jobs = Jobs { count: max_jobs, jobs, pairs, experts: table + 8 * layer * experts };
        let (offsets, touched, gpu) = (layout.experts.layers[layer].offsets, experts.min(rows * used), self.target.gpu);
        let launch = |input, parts: &[_], offsets, pairs_per_row| {
            let product = Matmul { input, parts, groups: Groups::whole(input), write: Write::PLAIN };
            let time = gpu.time_to_multiply(rows * used * product.work());
            product.routed(block, offsets, pairs_per_row, jobs, touched).taking(time)
        };
        let ([gate, up, down], network) = ([&op.gate, &op.up, &op.down].map(|stack| stack.matrix(0)), &scratch.routed);
        let [first, second] = network.halves;
        self.push(launch(input, &[(&gate, first), (&up, second)], &offsets[..2], used).named("expert_up"));
        self.activate(activation, rows * used, first, Some(second), network.hidden);
        self.push(launch(network.hidden, &[(&down, network.out)], &offsets[2..], 1).named("expert_down"));
        self.steps.push(Step::Shared(chunk));
    }
}
