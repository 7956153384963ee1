//! A model as data: its buffers, caches and stages.

use crate::{DELTA_HEAD, MAX_WINDOW, Matrix, Norm, Op};
use std::collections::HashSet;
use strata_gguf::Tensor;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident, $list:ident: $spec:ty, $add:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(usize);

        impl $name {
            /// Its place in the program's list.
            pub fn index(self) -> usize {
                self.0
            }
        }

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

handles! {
    /// Activations: one row of values for each row of a batch.
    Buffer, buffers: BufferSpec, add_buffer;
    /// The keys and values of one attention layer, for each sequence.
    Cache, caches: CacheSpec, add_cache;
    /// The recurrent state of one delta-rule layer, for each sequence.
    State, states: StateSpec, add_state;
    /// The last rows of some activations, for each sequence.
    Ring, rings: RingSpec, add_ring;
    /// A pass that a backend can run.
    StageId, stages: Stage, add_stage;
}

/// How long a buffer's contents last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// For the whole stage, in f32.
    Stream,
    /// Until the end of the layer. Prompt kernels may hold it in f16.
    Local,
}

/// The shape of a [`Buffer`].
#[derive(Clone, Copy, Debug)]
pub struct BufferSpec {
    /// Values in a row.
    pub width: usize,
    /// How long they last.
    pub lifetime: Lifetime,
}

/// The shape of a [`Cache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    /// KV heads.
    pub heads: usize,
    /// The width of a head: one of [`HEAD_WIDTHS`].
    pub width: usize,
    /// What a cell holds.
    pub holds: Holds,
    /// Which positions have cells.
    pub cells: Cells,
}

impl CacheSpec {
    /// A key and a value for every position.
    pub const fn full(heads: usize, width: usize) -> Self {
        Self { heads, width, holds: Holds::KeysAndValues, cells: Cells::Every }
    }
}

/// The widths of attention heads that every backend runs.
pub const HEAD_WIDTHS: [usize; 4] = [64, 128, 256, 512];

/// What the cells of a [`Cache`] hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// A key and a value for each head.
    KeysAndValues,
    /// A key for each head, which serves as its value too.
    Keys,
    /// The key of one head, 64 or 128 wide, for a [`Select`](crate::Select). The cells are pooled.
    Index,
}

/// Which positions have cells in a [`Cache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cells {
    /// All, in [pages](crate::kv).
    Every,
    /// A row's own, and those before it that make this many in all. They are in no page, but in the sequence's
    /// [state](crate::Backend::save_state), whose size depends neither on the context nor on the chunk. The last
    /// [`RingSpec::SPARE`] positions can be taken back.
    Window(usize),
    /// One for each group of this many positions, a power of two from 2 to 128, in pages.
    Pooled(usize),
}

/// The shape of a [`Ring`]. It holds the row of a position at that position modulo its [`rows`](Self::rows).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSpec {
    /// Values in a row.
    pub width: usize,
    /// How many rows before its own an operation reads.
    pub reach: usize,
}

impl RingSpec {
    /// The rows that may be written and then taken back: a window of drafts, and another of the draft stage.
    pub const SPARE: usize = 2 * MAX_WINDOW;

    /// The positions that it remembers.
    pub const fn rows(&self) -> usize {
        self.reach + Self::SPARE
    }
}

/// The shape of a [`State`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSpec {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// Whether each of a head's keys has a decay of its own. If so, there are as many key heads as value heads.
    pub decays_by_key: bool,
}

impl StateSpec {
    /// The convolution's channels.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * DELTA_HEAD
    }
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

    /// Whether it advances the recurrent states. A stage advances all of them or none.
    pub fn is_recurrent(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::DeltaRule(_)))
    }
}
