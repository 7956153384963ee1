//! Routers, and the device's side of the mailbox.

use super::call::Call;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use strata_gpu::Address;
use strata_gpu::kernel::args::{Fetch, PromptJobs, PromptRoute, Route, Router, Turn};
use strata_gpu::mailbox::{Answer, Order, Report, Resolved};
use strata_ops::exact;

/// The bytes a second that cross PCIe.
const PCIE: f64 = 46e9 / 5.0;

/// The expert of each pair of some rows. It writes their weights.
fn pick(call: &Call, router: Router, logits: Address, rows: usize, weights: Address) -> Vec<usize> {
    let (memory, experts, used, scoring) =
        (call.memory, call.int("EXPERTS"), call.int("USED"), call.get::<&str>("SCORING"));
    let bias = memory.vector(router.bias, experts);
    let of_row = |row| {
        let score = |logit| match scoring {
            "SIGMOID" => exact::sigmoid(logit),
            "ROOT_SOFTPLUS" => exact::softplus(logit).sqrt(),
            _ => logit,
        };
        let scores: Vec<_> = memory.row(logits, row, experts).into_iter().map(score).collect();
        let rank = |expert: usize| scores[expert] + bias.as_ref().map_or(0.0, |bias| bias[expert]);
        let mut picks: Vec<_> = (0..experts).collect();
        picks.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
        picks.truncate(used);
        if call.get("CHOSEN") {
            picks = memory.row(router.chosen, row, used).into_iter().map(|id| id as usize).collect();
        }
        let softened = |score: f32| exact::exp((score - scores[picks[0]]) * call.get::<f32>("SHARPNESS"));
        let p: Vec<_> = picks
            .iter()
            .map(|&expert| if scoring == "SOFTMAX" { softened(scores[expert]) } else { scores[expert] })
            .collect();
        let (sum, scale): (f32, f32) = (p.iter().sum(), call.get("SCALE"));
        let weight = |p: &f32| p / sum * scale;
        memory.write(weights + 4 * row * used, &p.iter().map(weight).collect::<Vec<_>>());
        picks
    };
    (0..rows).flat_map(of_row).collect()
}

/// A job is the address of a pair's expert, or null where the GPU does not compute it in this turn.
pub fn route(call: &Call, args: &Route) {
    let experts = pick(call, args.router, args.logits, args.rows, args.weights);
    let mut sources: Vec<Address> = call.memory.read(args.table, call.int("EXPERTS"));
    if call.get("TIERED") {
        resolve(call, args, &experts, &mut sources);
    }
    call.memory.write(args.jobs, &experts.iter().map(|&expert| sources[expert]).collect::<Vec<_>>());
}

fn resolve(call: &Call, args: &Route, experts: &[usize], sources: &mut [Address]) {
    let (memory, answer) = (call.memory, call.memory.atomics::<Answer>(args.answer));
    let [ticket, count] = &answer.ticket_and_count.0;
    let missing = experts.iter().any(|&expert| sources[expert] == Address::NULL);
    let report = || {
        memory.write(
            args.report + offset_of!(Report, experts),
            &experts.iter().map(|&expert| expert as u16).collect::<Vec<_>>(),
        );
        if missing {
            memory.write(args.host_input, &memory.read::<f32>(args.input, args.rows * call.int("WIDTH")));
        }
        memory.atomics::<AtomicU32>(args.report).store(args.ticket as u32, Ordering::Release);
    };
    let has_orders = match args.turn {
        Turn::Whole if missing => call.await_host([args.answer, args.resolved], ticket, args.ticket, report),
        Turn::Whole | Turn::Hits => {
            report();
            false
        }
        Turn::Misses => {
            assert_eq!(ticket.load(Ordering::Acquire) as usize, args.ticket, "the orders are another layer's");
            sources.fill(Address::NULL);
            true
        }
    };
    let count = if has_orders { count.load(Ordering::Relaxed) as usize } else { 0 };
    let orders: Vec<Order> = memory.read(args.answer + size_of::<Answer>(), count);
    for order in &orders {
        sources[order.expert as usize] = if order.slot == Address::NULL { order.host } else { order.slot };
        if order.evicted != Address::NULL {
            memory.write(order.evicted, &[Address::NULL]);
        }
        if order.slot != Address::NULL {
            memory.write(args.table + 8 * order.expert as usize, &[order.slot]);
        }
    }
    for (pair, elsewhere) in experts.iter().map(|&expert| sources[expert] == Address::NULL).enumerate() {
        if args.turn != Turn::Misses || !elsewhere {
            memory.write(args.resolved + offset_of!(Resolved, on_cpu) + pair, &[u8::from(elsewhere)]);
        }
    }
    let on_cpu = (args.turn == Turn::Hits && missing) || orders.iter().any(|order| order.host == Address::NULL);
    let copies: Vec<_> = orders.into_iter().filter(|order| order.slot != Address::NULL).collect();
    memory.write(args.resolved + offset_of!(Resolved, copies), &[copies.len() as u32, on_cpu.into()]);
    memory.write(args.resolved + offset_of!(Resolved, orders), &copies);
}

pub fn fetch(call: &Call, args: &Fetch) {
    let (memory, count) = (call.memory, call.memory.get::<u32>(args.resolved + offset_of!(Resolved, copies)) as usize);
    for order in memory.read::<Order>(args.resolved + offset_of!(Resolved, orders), count) {
        let [incoming, outgoing] = [order.host, order.slot].map(|at| memory.read::<u8>(at, args.bytes));
        memory.write(order.slot, &incoming);
        if order.swap != 0 {
            memory.write(order.host, &outgoing);
        }
    }
    if count > 0 {
        call.waited.set(Duration::from_secs_f64((count * args.bytes) as f64 / PCIE));
        let [time, experts] = &memory.atomics::<Answer>(args.answer).pcie_time_and_experts.0;
        time.store(call.waited.get().as_nanos() as u64, Ordering::Relaxed);
        experts.store(count as u64, Ordering::Relaxed);
    }
}

pub fn prompt_route(call: &Call, args: &PromptRoute) {
    for (pair, expert) in pick(call, args.router, args.logits, args.rows, args.weights).into_iter().enumerate() {
        let count: u32 = call.memory.get(args.counts + 4 * expert);
        call.memory.write(args.pairs + 4 * (expert * args.rows + count as usize), &[pair as u32]);
        call.memory.write(args.counts + 4 * expert, &[count + 1]);
    }
}

/// A job is an expert, the place of its first pair, and their number.
pub fn prompt_jobs(call: &Call, args: &PromptJobs) {
    let (counts, mut jobs) = (call.memory.read::<u32>(args.counts, args.experts), Vec::new());
    call.memory.write(args.host_counts, &counts);
    call.memory.write(args.counts, &vec![0u32; args.experts]);
    for (expert, count) in counts.into_iter().map(|count| count as usize).enumerate() {
        let job =
            |done| [expert, expert * args.rows + done, args.job_rows.min(count - done), 0].map(|word| word as u32);
        jobs.extend((0..count).step_by(args.job_rows).map(job));
    }
    assert!(jobs.len() <= args.max_jobs, "{} jobs do not fit", jobs.len());
    jobs.resize(args.max_jobs, [0; 4]);
    call.memory.write(args.jobs, &jobs);
}
