//! A handle to one tensor of an open file.

use crate::WeightType;
use std::path::PathBuf;
use std::sync::Arc;

/// One mapped file of a model.
#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) path: PathBuf,
    pub(crate) map: memmap2::Mmap,
}

/// A tensor's description, with access to its bytes. Cloning it is cheap, and keeps the file mapped.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name in the file.
    pub name: String,
    /// Dimensions in ggml's order: the contiguous one first.
    pub shape: Vec<usize>,
    /// How its values are stored.
    pub ty: WeightType,
    pub(crate) shard: Arc<Shard>,
    pub(crate) offset: usize,
}

impl Tensor {
    /// Values in a row.
    pub fn columns(&self) -> usize {
        self.shape[0]
    }

    /// Rows, over all outer dimensions.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// The stored bytes. Nothing is read until they are touched.
    pub fn data(&self) -> &[u8] {
        &self.shard.map[self.offset..][..self.rows() * self.ty.row_bytes(self.columns())]
    }

    /// The file that holds the bytes and their offset in it, for reads that bypass the mapping.
    pub fn location(&self) -> (&std::path::Path, u64) {
        (&self.shard.path, self.offset as u64)
    }
}
