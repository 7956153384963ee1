//! A model as data: its buffers, caches and stages.

use crate::op::{Experts, Matrix, Norm, Op};
use crate::spec::*;
use std::collections::HashSet;
use strata_gguf::Tensor;

macro_rules! lists {
    ($($name:ident, $list:ident: $spec:ty, $add:ident;)*) => {$(
        impl Program {
            #[doc = concat!("Declares a [`", stringify!($name), "`].")]
            pub fn $add(&mut self, spec: $spec) -> $name {
                self.$list.push(spec);
                $name(self.$list.len() - 1)
            }
        }

        impl std::ops::Index<$name> for Program {
            type Output = $spec;

            fn index(&self, handle: $name) -> &$spec {
                &self.$list[handle.0]
            }
        }
    )*};
}

lists! {
    Buffer, buffers: BufferSpec, add_buffer;
    Cache, caches: CacheSpec, add_cache;
    State, states: StateSpec, add_state;
    Ring, rings: RingSpec, add_ring;
    StageId, stages: Stage, add_stage;
}

/// `logits = scale · matrix · rms(input, norm)`, and then `cap · tanh(logits / cap)`, always through the decode kernels.
/// The norm and the cap are optional.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Head {
    /// A stream.
    pub input: Buffer,
    pub norm: Option<Norm>,
    pub matrix: Matrix,
    pub scale: f32,
    pub cap: Option<f32>,
}

/// Layers of operations, and the head that reads their result.
///
/// A backend may take a long batch through one layer, a chunk at a time and in order, before it starts the next.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    /// The layers, in order. Only streams carry values from one to the next.
    pub layers: Vec<Vec<Op>>,
    /// The head.
    pub head: Option<Head>,
    /// Whether prompt batches may take this stage.
    pub prompts: bool,
}

/// All that a backend needs to know of a model. Stages may share weights, caches and states.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "each list belongs to the handle of its name")]
pub struct Program {
    pub buffers: Vec<BufferSpec>,
    pub caches: Vec<CacheSpec>,
    pub states: Vec<StateSpec>,
    pub rings: Vec<RingSpec>,
    pub stages: Vec<Stage>,
}

impl Program {
    /// Declares a buffer that lasts for a stage.
    pub fn stream(&mut self, width: usize) -> Buffer {
        self.add_buffer(BufferSpec { width, lifetime: Lifetime::Stream })
    }

    /// Declares a buffer that lasts for a layer. Each takes memory of its own, so layers should share them.
    pub fn local(&mut self, width: usize) -> Buffer {
        self.add_buffer(BufferSpec { width, lifetime: Lifetime::Local })
    }

    /// Every operation of every stage.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.stages.iter().flat_map(Stage::ops)
    }

    /// Whether a sequence has more than its pages, so that it cannot be wound back.
    pub fn is_stateful(&self) -> bool {
        let windowed = self.caches.iter().any(|cache| matches!(cache.cells, Cells::Window(_)));
        windowed || !self.states.is_empty() || !self.rings.is_empty()
    }

    /// Every head.
    pub fn heads(&self) -> impl Iterator<Item = &Head> {
        self.stages.iter().filter_map(|stage| stage.head.as_ref())
    }

    /// Each matrix that a backend keeps loaded, once.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut seen = HashSet::new();
        let all = self.ops().flat_map(Op::matrices).chain(self.heads().map(|head| &head.matrix));
        all.filter(|matrix| seen.insert(matrix.key())).collect()
    }

    /// Each small tensor that a backend keeps as f32, once.
    pub fn vectors(&self) -> Vec<&Tensor> {
        let mut seen = HashSet::new();
        let norms = self.heads().filter_map(|head| head.norm.as_ref()?.weight.as_ref());
        let all = self.ops().flat_map(Op::vectors).chain(norms);
        all.filter(|tensor| seen.insert(&tensor.name)).collect()
    }
}

impl Stage {
    /// Its operations, in order.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.layers.iter().flatten()
    }

    /// Its layers of routed experts, in order.
    pub fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.ops().filter_map(Op::experts)
    }

    /// Its tables of embeddings.
    pub fn tables(&self) -> impl Iterator<Item = &Tensor> {
        self.ops().filter_map(|op| if let Op::Embed { table, .. } = op { Some(table) } else { None })
    }

    /// Whether it advances the recurrent states. A stage advances all of them or none.
    pub fn is_recurrent(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::DeltaRule(_)))
    }
}
