//! The host's side of `mailbox.cuh`.

use crate::driver::{Address, PinnedMemory};
use crate::layout::Bump;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use strata_ops::experts::ExpertTable;
use strata_ops::{Error, Limits, MAX_DECODE_ROWS, Result};

const MAX_PAIRS: usize = MAX_DECODE_ROWS * 16;

/// The size of `Settled`.
pub const SETTLED_BYTES: usize = 16 + MAX_PAIRS * (size_of::<Order>() + 1);

/// Longer than the device's own patience, so that it gives up first.
const PATIENCE: Duration = Duration::from_secs(60);

#[repr(C, align(64))]
struct Line<T>(T);

#[repr(C, align(64))]
struct Report {
    ticket: AtomicU32,
    experts: [u16; MAX_PAIRS],
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Order {
    pub host: Address,
    pub slot: Address,
    pub evicted: Address,
    pub expert: u32,
    pub swap: u32,
}

/// The start of a `Settled` that asks for these copies, as `(to, from)`.
pub fn copy_orders(copies: &[(Address, Address)]) -> Vec<u64> {
    let orders = copies.iter().flat_map(|&(slot, host)| [host.0, slot.0, 0, 0]);
    [(copies.len() as u64) << 32, 0].into_iter().chain(orders).collect()
}

#[repr(C)]
struct Flags {
    ticket_and_count: Line<[AtomicU32; 2]>,
    computed: Line<AtomicU32>,
    timed_out: Line<AtomicU32>,
    bus_time_and_experts: Line<[AtomicU64; 2]>,
}

/// Where the mailbox lies in pinned RAM.
#[derive(Clone)]
pub struct Mailbox {
    reports: Address,
    layers: usize,
    pub answer: Address,
    /// The rows that are being routed, and the CPU's result for each pair.
    pub input: Address,
    pub results: Address,
}

fn ticket(layer: usize) -> u32 {
    layer as u32 + 1
}

impl Mailbox {
    pub fn take(bump: &mut Bump, limits: &Limits, experts: &ExpertTable) -> Self {
        let width = experts.layers.iter().map(|layer| layer.stacks[0].tensor.columns()).max().unwrap_or(0);
        Self {
            reports: bump.take(experts.layers.len() * size_of::<Report>()),
            layers: experts.layers.len(),
            answer: bump.take(size_of::<Flags>() + MAX_PAIRS * size_of::<Order>()),
            input: bump.take(4 * limits.decode_rows * width),
            results: bump.take(4 * limits.decode_rows * experts.used * width),
        }
    }

    pub fn report(&self, layer: usize) -> Address {
        self.reports + layer * size_of::<Report>()
    }

    fn flags<'a>(&self, host: &'a PinnedMemory) -> &'a Flags {
        // SAFETY: the memory is live and aligned, and holds only atomics.
        unsafe { &*host.pointer(self.answer) }
    }

    fn report_ticket<'a>(&self, host: &'a PinnedMemory, layer: usize) -> &'a AtomicU32 {
        // SAFETY: as above.
        unsafe { &(*host.pointer::<Report>(self.report(layer))).ticket }
    }

    /// Clears every flag, between steps.
    pub fn clear(&self, host: &PinnedMemory) {
        let flags = self.flags(host);
        let reports = (0..self.layers).map(|layer| self.report_ticket(host, layer));
        reports
            .chain([&flags.ticket_and_count.0[0], &flags.computed.0])
            .for_each(|flag| flag.store(0, Ordering::Release));
    }

    /// Whether the device has given up waiting for the host, which voids the step.
    pub fn timed_out(&self, host: &PinnedMemory) -> bool {
        self.flags(host).timed_out.0.load(Ordering::Acquire) != 0
    }

    /// Waits for a layer's routing, and gives the expert of each pair.
    pub fn receive(&self, host: &PinnedMemory, layer: usize, pairs: usize) -> Result<Vec<usize>> {
        let (flag, start) = (self.report_ticket(host, layer), Instant::now());
        while flag.load(Ordering::Acquire) != ticket(layer) {
            match start.elapsed() {
                waited if waited > PATIENCE => return Err(Error::Device("the GPU has stopped in a step".into())),
                waited if waited > Duration::from_millis(2) => std::thread::yield_now(),
                _ => std::hint::spin_loop(),
            }
        }
        // SAFETY: the device wrote the experts before the ticket, and leaves them alone until the next step.
        let experts = unsafe { &(*host.pointer::<Report>(self.report(layer))).experts };
        Ok(experts[..pairs].iter().map(|&expert| expert.into()).collect())
    }

    /// Answers a report that has misses. One that is given no order is skipped.
    pub fn answer(&self, host: &PinnedMemory, layer: usize, orders: &[Order]) {
        let to = host.pointer::<[Order; MAX_PAIRS]>(self.answer + size_of::<Flags>());
        // SAFETY: the device has read the last orders, and reads these only after the ticket.
        unsafe { (&mut *to)[..orders.len()].copy_from_slice(orders) };
        let [flag, count] = &self.flags(host).ticket_and_count.0;
        count.store(orders.len() as u32, Ordering::Relaxed);
        flag.store(ticket(layer), Ordering::Release);
    }

    /// Says that the CPU's results for a layer are written.
    pub fn computed(&self, host: &PinnedMemory, layer: usize) {
        self.flags(host).computed.0.store(ticket(layer), Ordering::Release);
    }

    /// How many experts the last copies moved, and how long they took. Call it before answering a report.
    pub fn take_bus_time(&self, host: &PinnedMemory) -> (usize, Duration) {
        let [time, experts] = &self.flags(host).bus_time_and_experts.0;
        (experts.swap(0, Ordering::Relaxed) as usize, Duration::from_nanos(time.load(Ordering::Relaxed)))
    }
}
