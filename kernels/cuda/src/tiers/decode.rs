//! Answers a running decode graph. Nothing here calls the driver, which may be waiting for that very graph.

use super::Tiers;
use super::mailbox::{Mailbox, Order};
use crate::driver::PinnedMemory;
use std::time::Instant;
use strata_cpu::{ExpertJob, ExpertRunner};
use strata_experts::{Action, Miss};
use strata_ops::experts::ExpertId;
use strata_ops::{Activation, Result};

impl Tiers {
    /// Settles each of a step's layers as the device reaches it. Each comes with how many experts a row uses.
    pub fn serve(
        &mut self,
        layers: &[(usize, usize, Activation)],
        rows: usize,
        mailbox: &Mailbox,
        host: &mut PinnedMemory,
        runner: &mut ExpertRunner,
    ) -> Result<()> {
        self.last_rows = rows;
        let mut outcome = Ok(());
        for &(layer, used, activation) in layers {
            let experts = mailbox.receive(host, layer, rows * used)?;
            if let (copied @ 1.., time) = mailbox.take_bus_time(host) {
                self.split.record_bus(copied, time);
            }
            // After a failure the step is void, but the device must still be seen to its end.
            let mut misses = Vec::new();
            if outcome.is_ok() {
                outcome = self.store.settle(layer, &experts, &mut self.split).map(|settled| misses = settled);
            }
            // The device does not wait after a layer of hits.
            let id = |index| ExpertId { layer, index };
            if misses.is_empty() && experts.iter().all(|&index| self.store.vram_slot(id(index)).is_some()) {
                continue;
            }
            let orders: Vec<_> = misses.iter().map(|miss| self.order(id(miss.index), miss)).collect();
            mailbox.answer(host, layer, &orders);

            misses.retain(|miss| miss.action == Action::Cpu);
            self.misses = (self.misses.0 + misses.len(), self.misses.1 + orders.len() - misses.len());
            if !misses.is_empty() {
                let start = Instant::now();
                let pairs_of = |miss: &Miss| {
                    (0..experts.len())
                        .filter(|&pair| experts[pair] == miss.index)
                        .map(|pair| (pair / used, pair))
                        .collect()
                };
                let pairs: Vec<Vec<_>> = misses.iter().map(pairs_of).collect();
                let jobs: Vec<_> = std::iter::zip(&misses, &pairs)
                    .map(|(miss, rows)| ExpertJob { weights: self.host_bytes(miss.host_offset, id(miss.index)), rows })
                    .collect();
                let shape = &self.table.layers[layer];
                let width = shape.stacks[0].tensor.columns();
                let input = host.slice::<f32>(mailbox.input, rows * width).to_vec();
                runner.run(shape, activation, &input, &jobs, host.slice(mailbox.results, experts.len() * width));
                mailbox.computed(host, layer);
                self.split.record_cpu(misses.len(), start.elapsed());
                self.cpu_time += start.elapsed();
            }
        }
        outcome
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
