//! How a decode step resolves its misses with the host, through pinned RAM. The kernels have the same structs.
//!
//! Each layer of experts reports its routing. If an expert is missing, the host answers with orders, and then says when
//! the CPU's share is computed. In a whole step a kernel waits for each of the two, and may give up.

use crate::address::{Address, Bump};
use crate::memory::Pinned;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;
use strata_ops::experts::ExpertTable;
use strata_ops::{Limits, MAX_DECODE_ROWS};

/// The most choices of experts that one layer makes in a decode batch.
pub const MAX_PAIRS: usize = MAX_DECODE_ROWS * 16;

/// How long a kernel waits for the host.
pub const PATIENCE: Duration = Duration::from_millis(50);

/// A value with a cache line of its own.
#[repr(C, align(64))]
pub struct Line<T>(pub T);

/// One layer's routing.
#[repr(C, align(64))]
pub struct Report {
    /// The layer's ticket for orders, once the experts are written.
    pub ticket: AtomicU32,
    /// The expert of each pair.
    pub experts: [u16; MAX_PAIRS],
}

/// What to do about one missing expert.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub struct Order {
    /// Its bytes in pinned RAM, or null if the CPU computes it.
    pub host: Address,
    /// Where to copy them, or null to read them in place.
    pub slot: Address,
    /// The table's entry for the slot's old expert, if any.
    pub evicted: Address,
    /// Its place in the layer.
    pub expert: u32,
    /// Whether the slot's old bytes take the place of the new ones in RAM.
    pub swap: u32,
}

/// The flags of the exchange, for one layer at a time. Its orders follow them.
#[repr(C)]
pub struct Answer {
    /// The ticket of the orders, and their number.
    pub ticket_and_count: Line<[AtomicU32; 2]>,
    /// The ticket of the results that the CPU has written.
    pub computed: Line<AtomicU32>,
    /// The ticket that a kernel gave up waiting for, which voids the step.
    pub gave_up: Line<AtomicU32>,
    /// The nanoseconds that the last copies took, and how many experts they moved.
    pub pcie_time_and_experts: Line<[AtomicU64; 2]>,
}

/// The orders in VRAM, for the kernels that follow the router.
#[repr(C)]
pub struct Resolved {
    /// Set once a wait has run out, so that no later one waits.
    pub failed: u32,
    /// How many of `orders` there are.
    pub copies: u32,
    /// Whether any of `on_cpu` is set.
    pub cpu_experts: u32,
    /// Those that ask for a copy.
    pub orders: [Order; MAX_PAIRS],
    /// For each pair, whether the CPU computes it.
    pub on_cpu: [u8; MAX_PAIRS],
}

/// The start of a [`Resolved`] that asks for these copies, as `(to, from)`.
pub(crate) fn copy_orders(copies: &[(Address, Address)]) -> Vec<u64> {
    let orders = copies.iter().flat_map(|&(slot, host)| [host.0, slot.0, 0, 0]);
    [(copies.len() as u64) << 32, 0].into_iter().chain(orders).collect()
}

/// What a layer's report and its orders are marked with.
pub(crate) fn orders_ticket(layer: usize) -> usize {
    2 * layer + 1
}

/// What the CPU's results for a layer are marked with.
pub(crate) fn results_ticket(layer: usize) -> usize {
    2 * layer + 2
}

/// Where the mailbox lies in pinned RAM.
#[derive(Clone)]
pub(crate) struct Mailbox {
    reports: Address,
    layers: usize,
    pub answer: Address,
    /// The rows that are being routed, and the CPU's result for each pair.
    pub input: Address,
    pub results: Address,
}

impl Mailbox {
    pub fn take(bump: &mut Bump, limits: &Limits, experts: &ExpertTable) -> Self {
        let width = experts.layers.iter().map(|layer| layer.stacks[0].tensor.columns()).max().unwrap_or(0);
        Self {
            reports: bump.take(experts.layers.len() * size_of::<Report>()),
            layers: experts.layers.len(),
            answer: bump.take(size_of::<Answer>() + MAX_PAIRS * size_of::<Order>()),
            input: bump.take(4 * limits.decode_rows * width),
            results: bump.take(4 * limits.decode_rows * experts.used * width),
        }
    }

    pub fn report(&self, layer: usize) -> Address {
        self.reports + layer * size_of::<Report>()
    }

    fn flags<'a>(&self, host: &'a Pinned) -> &'a Answer {
        // SAFETY: the memory is live and aligned, and holds only atomics.
        unsafe { &*host.pointer(self.answer) }
    }

    fn report_ticket<'a>(&self, host: &'a Pinned, layer: usize) -> &'a AtomicU32 {
        // SAFETY: as above.
        unsafe { &(*host.pointer::<Report>(self.report(layer))).ticket }
    }

    /// Clears every flag, between steps.
    pub fn clear(&self, host: &Pinned) {
        let flags = self.flags(host);
        let reports = (0..self.layers).map(|layer| self.report_ticket(host, layer));
        let own = [&flags.ticket_and_count.0[0], &flags.computed.0, &flags.gave_up.0];
        reports.chain(own).for_each(|flag| flag.store(0, Ordering::Release));
    }

    /// The ticket that the device has given up waiting for, if any. All that it reports from then on is void.
    pub fn gave_up(&self, host: &Pinned) -> Option<usize> {
        Some(self.flags(host).gave_up.0.load(Ordering::Acquire) as usize).filter(|&ticket| ticket != 0)
    }

    /// The expert of each of a layer's pairs, once the device has reported them.
    pub fn routing(&self, host: &Pinned, layer: usize, pairs: usize) -> Option<Vec<usize>> {
        (self.report_ticket(host, layer).load(Ordering::Acquire) as usize == orders_ticket(layer)).then(|| {
            // SAFETY: the device wrote the experts before the ticket, and leaves them alone until the next step.
            let experts = unsafe { &(*host.pointer::<Report>(self.report(layer))).experts };
            experts[..pairs].iter().map(|&expert| expert.into()).collect()
        })
    }

    /// Answers a report that has misses.
    pub fn answer(&self, host: &Pinned, layer: usize, orders: &[Order]) {
        let to = host.pointer::<[Order; MAX_PAIRS]>(self.answer + size_of::<Answer>());
        // SAFETY: the device has read the last orders, and reads these only after the ticket.
        unsafe { (&mut *to)[..orders.len()].copy_from_slice(orders) };
        let [flag, count] = &self.flags(host).ticket_and_count.0;
        count.store(orders.len() as u32, Ordering::Relaxed);
        flag.store(orders_ticket(layer) as u32, Ordering::Release);
    }

    /// The ticket of the step's last orders, or 0.
    pub fn answered(&self, host: &Pinned) -> usize {
        self.flags(host).ticket_and_count.0[0].load(Ordering::Relaxed) as usize
    }

    /// Says that the CPU's results for a layer are written.
    pub fn computed(&self, host: &Pinned, layer: usize) {
        self.flags(host).computed.0.store(results_ticket(layer) as u32, Ordering::Release);
    }

    /// How many experts the last copies moved, and how long they took. Call it before answering a report.
    pub fn take_pcie_time(&self, host: &Pinned) -> (usize, Duration) {
        let [time, experts] = &self.flags(host).pcie_time_and_experts.0;
        (experts.swap(0, Ordering::Relaxed) as usize, Duration::from_nanos(time.load(Ordering::Relaxed)))
    }
}
