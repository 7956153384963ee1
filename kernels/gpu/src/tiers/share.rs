//! The CPU's share of a short prompt: the missing experts with the fewest rows, while the others cross PCIe.

use super::Tiers;
use crate::executor::Executor;
use crate::layout::{Layout, Sharing};
use crate::lower::{Routed, RoutedChunk, scatter};
use crate::memory::Pinned;
use std::time::Instant;
use strata_cpu::{ExpertJob, ExpertRunner};
use strata_ops::experts::ExpertId;
use strata_ops::{BatchKind, Result};

/// Reading an expert takes the CPU about as long as this many rows do.
const ROWS_FOR_A_READ: usize = 4;

fn work(share: &[(ExpertId, usize)]) -> usize {
    share.iter().map(|(_, rows)| ROWS_FOR_A_READ + rows).sum()
}

impl Tiers {
    /// Queues copies to the host of what the CPU would need, and says whether it may take a share.
    pub(super) fn offer_share(&self, chunk: &RoutedChunk, layout: &Layout, executor: &Executor) -> Result<bool> {
        let (places, offered) = (layout.host.sharing, chunk.rows <= Sharing::MOST_ROWS && self.prompt_split.uses_cpu());
        if offered {
            executor.queue.copy(places.input, chunk.input.address, chunk.rows * chunk.input.row_bytes())?;
            executor.queue.copy(places.lists, chunk.lists, 4 * chunk.rows * self.table.per_layer)?;
        }
        Ok(offered)
    }

    /// Takes the CPU's experts out of a layer's counts.
    pub(super) fn choose_share(&mut self, layer: usize, counts: &mut [u32], layout: &Layout) {
        let used = (0..counts.len()).map(|index| (ExpertId { layer, index }, counts[index] as usize));
        let mut missing: Vec<_> = used.filter(|&(id, rows)| rows > 0 && self.store.vram_slot(id).is_none()).collect();
        let misses = missing.len();
        missing.retain(|&(id, _)| self.store.host_offset(id).is_some());
        missing.sort_by_key(|&(_, rows)| rows);
        let (mut pairs, mut loads) = (0, vec![0]);
        for expert @ (_, rows) in missing.iter().copied() {
            pairs += rows;
            if pairs <= layout.host.sharing.most_pairs {
                loads.push(loads[loads.len() - 1] + work(&[expert]));
            }
        }
        missing.truncate(self.prompt_split.cpu_count_of(misses, loads.len() - 1, |count| loads[count]));
        missing.iter().for_each(|(id, _)| counts[id.index] = 0);
        self.share = missing;
    }

    /// Computes the share that was chosen last, and queues its way to the device.
    pub fn compute_share(
        &mut self,
        chunk: &RoutedChunk,
        (layout, host): (&Layout, &mut Pinned),
        executor: &mut Executor,
        runner: &mut ExpertRunner,
    ) -> Result<()> {
        let (share, places, width) = (std::mem::take(&mut self.share), layout.host.sharing, chunk.input.width);
        if share.is_empty() {
            return Ok(());
        }
        executor.flush()?;
        let (start, mut pairs, Routed { layer, used, activation }) = (Instant::now(), Vec::new(), chunk.routed);
        for &(id, rows) in &share {
            pairs.extend_from_slice(host.slice::<u32>(places.lists + 4 * id.index * chunk.rows, rows));
        }
        let rows: Vec<_> = pairs.iter().enumerate().map(|(place, &pair)| (pair as usize / used, place)).collect();
        let mut rest = &rows[..];
        let job = |&(id, count): &(ExpertId, usize)| ExpertJob {
            weights: self.host_bytes(self.store.host_offset(id).expect("only those in RAM are chosen"), id),
            rows: rest.split_off(..count).expect("each expert has its rows"),
        };
        let jobs: Vec<_> = share.iter().map(job).collect();
        let [input, results] =
            host.two_slices([(places.input, chunk.rows * width), (places.results, pairs.len() * width)]);
        runner.run(&self.table.layers[layer], activation, input, &jobs, results);
        host.slice(places.pairs, pairs.len()).copy_from_slice(&pairs);
        self.prompt_split.record_cpu(work(&share), start.elapsed());
        executor.launch(&scatter(places.results, places.pairs, pairs.len(), chunk.out), BatchKind::Prompt, 0)
    }
}
