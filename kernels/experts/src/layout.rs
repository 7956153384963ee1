//! The numbering of experts, and the sizes and offsets of slots.

use strata_ops::experts::{ExpertId, ExpertTable};
use strata_ops::{Error, Result};

/// The largest page size of any system. What is pinned apart starts and ends at a multiple of it.
pub(crate) const PAGE: usize = 64 << 10;

/// An expert's number among all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(u32);

impl Key {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// An [`ExpertTable`]'s geometry, with every answer in constant time.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) per_layer: usize,
    /// The number of different sizes. Slots and experts of one size form a pool.
    pub(crate) pools: usize,
    pool_of_layer: Vec<usize>,
    /// The offsets of the first slots, one for each layer and one more.
    starts: Vec<usize>,
}

impl Layout {
    pub(crate) fn new(table: &ExpertTable) -> Self {
        let mut sizes: Vec<usize> = table.layers.iter().map(|layer| layer.bytes).collect();
        sizes.sort_unstable();
        sizes.dedup();
        Self {
            per_layer: table.per_layer,
            pools: sizes.len(),
            pool_of_layer: table.layers.iter().map(|layer| sizes.partition_point(|&size| size < layer.bytes)).collect(),
            starts: (0..=table.layers.len()).map(|slots| table.bytes_of(slots)).collect(),
        }
    }

    pub(crate) fn layers(&self) -> usize {
        self.pool_of_layer.len()
    }

    pub(crate) fn total(&self) -> usize {
        self.layers() * self.per_layer
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> + use<> {
        (0..self.total() as u32).map(Key)
    }

    pub(crate) fn key(&self, id: ExpertId) -> Result<Key> {
        let ExpertId { layer, index } = id;
        if layer >= self.layers() || index >= self.per_layer {
            let (layers, per_layer) = (self.layers(), self.per_layer);
            return Err(Error::Refused(format!(
                "there is no expert {index} in layer {layer}: the model has {layers} layers of {per_layer}"
            )));
        }
        Ok(Key((layer * self.per_layer + index) as u32))
    }

    /// The keys of some experts of a layer, each once, in rising order.
    pub(crate) fn distinct(&self, layer: usize, experts: &[usize]) -> Result<Vec<Key>> {
        let mut keys = Vec::with_capacity(experts.len());
        for &index in experts {
            keys.push(self.key(ExpertId { layer, index })?);
        }
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    pub(crate) fn id(&self, key: Key) -> ExpertId {
        ExpertId { layer: key.index() / self.per_layer, index: key.index() % self.per_layer }
    }

    pub(crate) fn pool_of(&self, key: Key) -> usize {
        self.pool_of_layer[self.id(key).layer]
    }

    pub(crate) fn pool_of_slot(&self, slot: usize) -> usize {
        self.pool_of_layer[slot % self.layers()]
    }

    /// The number of experts that belong to a pool.
    pub(crate) fn experts_in(&self, pool: usize) -> usize {
        self.pool_of_layer.iter().filter(|&&other| other == pool).count() * self.per_layer
    }

    pub(crate) fn bytes(&self, key: Key) -> usize {
        let layer = self.id(key).layer;
        self.starts[layer + 1] - self.starts[layer]
    }

    /// What follows each round of slots in RAM, one for each layer, so that the next starts a page.
    pub(crate) fn padding(&self) -> usize {
        self.starts[self.layers()].next_multiple_of(PAGE) - self.starts[self.layers()]
    }

    /// Where a slot lies in RAM.
    pub(crate) fn offset(&self, slot: usize) -> usize {
        let Some(round) = slot.checked_div(self.layers()) else { return 0 };
        round * (self.starts[self.layers()] + self.padding()) + self.starts[slot % self.layers()]
    }
}
