//! Resolves the misses of a decode step, a layer at a time.

use super::Tiers;
use crate::lower::Routed;
use crate::mailbox::{Mailbox, Order};
use crate::memory::Pinned;
use std::time::Instant;
use strata_cpu::{ExpertJob, ExpertRunner};
use strata_experts::{Action, Miss};
use strata_ops::Result;
use strata_ops::experts::ExpertId;

/// Who computes a layer's misses.
pub struct Shares {
    on_gpu: usize,
    on_cpu: Vec<Miss>,
}

impl Shares {
    pub fn any_on_gpu(&self) -> bool {
        self.on_gpu > 0
    }
}

impl Tiers {
    /// Takes the expert of each of a layer's pairs, and answers with orders if any is missing. The device must then
    /// carry them out.
    pub fn answer(&mut self, routed: Routed, experts: &[usize], mailbox: &Mailbox, host: &Pinned) -> Result<Shares> {
        let Routed { layer, used, .. } = routed;
        self.last_rows = experts.len() / used;
        if let (copied @ 1.., time) = mailbox.take_pcie_time(host) {
            self.split.record_pcie(copied, time);
        }
        let mut misses = self.store.resolve_misses(layer, experts, &mut self.split)?;
        let orders: Vec<_> =
            misses.iter().map(|miss| self.order(ExpertId { layer, index: miss.index }, miss)).collect();
        if !orders.is_empty() {
            mailbox.answer(host, layer, &orders);
        }
        misses.retain(|miss| miss.action == Action::Cpu);
        let on_gpu = orders.len() - misses.len();
        self.misses = (self.misses.0 + misses.len(), self.misses.1 + on_gpu);
        Ok(Shares { on_gpu, on_cpu: misses })
    }

    /// Computes the CPU's share of the layer that was answered last.
    pub fn compute(
        &mut self,
        Routed { layer, used, activation }: Routed,
        experts: &[usize],
        Shares { on_cpu, .. }: &Shares,
        (mailbox, host): (&Mailbox, &mut Pinned),
        runner: &mut ExpertRunner,
    ) {
        if on_cpu.is_empty() {
            return;
        }
        let start = Instant::now();
        let pairs_of = |miss: &Miss| {
            (0..experts.len()).filter(|&pair| experts[pair] == miss.index).map(|pair| (pair / used, pair)).collect()
        };
        let pairs: Vec<Vec<_>> = on_cpu.iter().map(pairs_of).collect();
        let weights = |miss: &Miss| self.host_bytes(miss.host_offset, ExpertId { layer, index: miss.index });
        let jobs: Vec<_> =
            on_cpu.iter().zip(&pairs).map(|(miss, rows)| ExpertJob { weights: weights(miss), rows }).collect();
        let shape = &self.table.layers[layer];
        let width = shape.stacks[0].tensor.columns();
        let input = host.slice::<f32>(mailbox.input, experts.len() / used * width).to_vec();
        runner.run(shape, activation, &input, &jobs, host.slice(mailbox.results, experts.len() * width));
        mailbox.computed(host, layer);
        self.split.record_cpu(on_cpu.len(), start.elapsed());
        self.cpu_time += start.elapsed();
    }

    fn order(&mut self, id: ExpertId, miss: &Miss) -> Order {
        let order = Order { expert: id.index as u32, ..Order::default() };
        match miss.action {
            Action::Cpu => order,
            Action::InPlace => Order { host: self.pinned(miss.host_offset), ..order },
            Action::Admit { slot, evicted, swap } => {
                evicted.into_iter().for_each(|evicted| self.enter(evicted, None));
                self.enter(id, Some(slot));
                let evicted = evicted.map(|evicted| self.device_table + self.entry_offset(evicted)).unwrap_or_default();
                Order {
                    host: self.pinned(miss.host_offset),
                    slot: self.slot(slot),
                    evicted,
                    swap: swap.into(),
                    ..order
                }
            }
        }
    }
}
