//! The attention of an encoder. It takes only prompt batches that fit one chunk.

use crate::{Buffer, Rope};
use strata_gguf::Tensor;

/// Attention in which every row sees all rows of the batch, and nothing is kept.
///
/// ```text
/// [q | k | v] = qkv + bias;  q = rope(q);  k = rope(k)
/// out_n = softmax(scale · q_n · K_nᵀ) · V_n
/// ```
///
/// A head is a multiple of 8 wide, and at most [`Self::WIDEST`]. Afterwards `qkv` holds anything.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct AttendAll {
    pub qkv: Buffer,
    /// Without it, zeros.
    pub bias: Option<Tensor>,
    pub heads: usize,
    /// It pairs the halves of whole heads, and has [`positions`](Rope::positions).
    pub rope: Rope,
    pub scale: f32,
    pub out: Buffer,
}

impl AttendAll {
    /// The most values in a head.
    pub const WIDEST: usize = 80;
}
