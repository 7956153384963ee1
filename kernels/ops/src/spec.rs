//! What a program declares: buffers, caches, states and rings, and the handles that operations name them by.

/// The most rows that one sequence may have in a decode batch: a known token and seven drafts.
pub const MAX_WINDOW: usize = 8;

/// The width of a delta rule's key and value heads.
pub const DELTA_HEAD: usize = 128;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub(crate) usize);

        impl $name {
            /// Its place in the program's list.
            pub fn index(self) -> usize {
                self.0
            }
        }
    )*};
}

handles! {
    /// Activations: one row of values for each row of a batch.
    Buffer;
    /// The keys and values of one attention layer, for each sequence.
    Cache;
    /// The recurrent state of one delta-rule layer, for each sequence.
    State;
    /// The last rows of some activations, for each sequence.
    Ring;
    /// A pass that a backend can run.
    StageId;
}

/// How long a buffer's contents last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// For the whole stage.
    Stream,
    /// Until the end of the layer.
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

    /// The values of a query that meet a cell.
    pub const fn query_width(&self) -> usize {
        self.width + if matches!(self.holds, Holds::Latent) { ROTARY_KEY } else { 0 }
    }
}

/// The width of the rotary key of a [`Holds::Latent`].
pub const ROTARY_KEY: usize = 64;

/// The widths of attention heads that every backend runs.
pub const HEAD_WIDTHS: [usize; 4] = [64, 128, 256, 512];

/// What the cells of a [`Cache`] hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// A key and a value for each head.
    KeysAndValues,
    /// A key for each head, which serves as its value too.
    Keys,
    /// The same for one head that is at least 128 wide, and a [rotary key](crate::Decoupled) beside it. Every position has
    /// a cell.
    Latent,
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
    /// What has a decay of its own.
    pub decays: Decays,
}

/// The parts of a value head's state that decay apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decays {
    /// All of it decays alike.
    ByHead,
    /// Each half of its values.
    ByHalf,
    /// Each key. There are as many key heads as value heads.
    ByKey,
}

impl Decays {
    /// How many a value head has.
    pub const fn count(self) -> usize {
        [1, 2, DELTA_HEAD][self as usize]
    }
}

impl StateSpec {
    /// The convolution's channels.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * DELTA_HEAD
    }
}
