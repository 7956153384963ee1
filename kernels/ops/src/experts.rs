//! The routed experts of a program, and the slots that hold them.
//!
//! An expert is one run of bytes, the same in RAM and VRAM: its gate, any up, and down matrices in [tiles](crate::tile).
//! Layers differ in type, so experts differ in size. A tier of `n` slots is the first `n` of one endless row, in which
//! slot `i` has the size of layer `i mod layers`. A slot takes any expert of its size, whatever the layer, and a tier
//! that shrinks takes from all sizes alike.

use crate::{Experts, Op, Program, Stack};

/// One routed expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExpertId {
    /// Its layer in the [`ExpertTable`].
    pub layer: usize,
    /// Its place in the layer.
    pub index: usize,
}

/// The routed experts of one layer.
#[derive(Clone, Debug)]
pub struct ExpertLayer {
    /// Gate, up if there is one, and down.
    pub stacks: Vec<Stack>,
    /// Where each of them starts in a slot: a multiple of 256.
    pub offsets: Vec<usize>,
    /// The size of a slot: a multiple of 256.
    pub bytes: usize,
}

impl ExpertLayer {
    /// Lays the matrices out one after another.
    pub fn new(stacks: impl IntoIterator<Item = Stack>) -> Self {
        let mut layer = Self { stacks: stacks.into_iter().collect(), offsets: Vec::new(), bytes: 0 };
        for stack in &layer.stacks {
            layer.offsets.push(layer.bytes);
            layer.bytes += stack.matrix(0).tiled_bytes().next_multiple_of(256);
        }
        layer
    }
}

/// All routed experts of a program. Every layer has the same number.
#[derive(Clone, Debug, Default)]
pub struct ExpertTable {
    /// The layers, in the order of their first use.
    pub layers: Vec<ExpertLayer>,
    /// Experts in a layer.
    pub per_layer: usize,
    /// The most experts that one row takes in a layer.
    pub used: usize,
}

impl ExpertTable {
    /// Lists the experts of a program.
    pub fn new(program: &Program) -> Self {
        let mut table = Self::default();
        for op in program.ops().filter_map(Op::experts) {
            table.used = table.used.max(op.router.used);
            if table.find(op).is_none() {
                assert!(table.layers.is_empty() || table.per_layer == op.count(), "layers differ in their experts");
                table.layers.push(ExpertLayer::new(op.stacks().cloned()));
                table.per_layer = op.count();
            }
        }
        table
    }

    fn find(&self, op: &Experts) -> Option<usize> {
        self.layers.iter().position(|layer| layer.stacks[0].tensor.name == op.gate.tensor.name)
    }

    /// The layer of one of the program's operations.
    pub fn layer_of(&self, op: &Experts) -> usize {
        self.find(op).expect("the operation belongs to the table's program")
    }

    /// The number of experts in all. A tier of this many slots holds every one.
    pub fn total(&self) -> usize {
        self.layers.len() * self.per_layer
    }

    /// The size of the largest expert.
    pub fn largest(&self) -> usize {
        self.layers.iter().map(|layer| layer.bytes).max().unwrap_or(0)
    }

    /// The size of the first `slots` slots, which is also the offset of the next.
    pub fn bytes_of(&self, slots: usize) -> usize {
        let count = self.layers.len();
        self.layers.iter().enumerate().map(|(index, layer)| (slots + count - 1 - index) / count * layer.bytes).sum()
    }

    /// The most slots that fit in `bytes`, and no more than there are experts.
    pub fn slots_in(&self, bytes: usize) -> usize {
        let Some(rounds) = bytes.checked_div(self.bytes_of(self.layers.len())) else { return 0 };
        let whole = rounds.min(self.per_layer) * self.layers.len();
        (whole..=self.total()).take_while(|&slots| self.bytes_of(slots) <= bytes).last().unwrap_or(whole)
    }
}

/// How many of some misses leave the cache stale, so that their experts are worth promoting in the background. Misses that
/// cross PCIe are admitted at once. Where they are a third or more they keep it fresh, and further copies only delay them.
pub fn stale_misses(on_cpu: f64, on_pcie: f64) -> f64 {
    (on_cpu - 2.0 * on_pcie).max(0.0)
}
