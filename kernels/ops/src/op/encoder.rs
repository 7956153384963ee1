//! The attention of an encoder. It takes only prompt batches that fit one chunk.

use crate::{Buffer, Norm, Rope};

/// Attention in which every row sees all rows of the batch, and nothing is kept.
///
/// ```text
/// q = rope(rms(q));  k = rope(rms(k));  v = rms(v)          the norms are per head, and optional
/// out_n = softmax(scale · q_n · K_nᵀ) · V_n
/// ```
///
/// A head is a multiple of 8 wide, and at most [`Self::WIDEST`].
#[derive(Clone, Debug)]
pub struct AttendAll {
    /// The queries, the keys and the values. Afterwards they hold anything.
    pub qkv: [Buffer; 3],
    /// Their norms, which have one epsilon.
    pub norms: Option<[Norm; 3]>,
    /// How many heads each has.
    pub heads: usize,
    /// It turns whole heads, by [`positions`](Rope::positions) unless all its frequencies are zero.
    pub rope: Rope,
    /// A head is cut into one or two sections, and a pair is taken from the halves of one.
    pub sections: usize,
    /// If given, the batch is cut into runs of this many rows, and a row sees only its own.
    pub run: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// The heads' results, side by side.
    pub out: Buffer,
}

impl AttendAll {
    /// The most values in a head.
    pub const WIDEST: usize = 80;
}
