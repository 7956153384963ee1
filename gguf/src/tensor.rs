//! A handle to one tensor of an open file.

use crate::WeightType;
use std::sync::Arc;
use strata_system::MappedFile;

pub(crate) const MAX_DIMENSIONS: usize = 4;

/// A tensor's description, with access to its bytes. Cloning it is cheap, and keeps the file mapped.
///
/// One that comes from a header alone has no bytes, and a computed one has no file. What needs either panics.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name in the file.
    pub name: String,
    /// Dimensions in ggml's order: the contiguous one first.
    pub shape: Vec<usize>,
    /// How its values are stored.
    pub ty: WeightType,
    pub(crate) storage: Storage,
}

/// Where a tensor's bytes are.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    Nowhere,
    /// At this offset.
    File(Arc<MappedFile>, usize),
    Memory(Arc<[u8]>),
}

/// A tensor with no bytes.
impl From<TensorInfo> for Tensor {
    fn from(TensorInfo { name, shape, ty }: TensorInfo) -> Self {
        Self { name, shape, ty, storage: Storage::Nowhere }
    }
}

impl Tensor {
    /// A vector that is computed, not read.
    pub fn vector(name: impl Into<String>, values: &[f32]) -> Self {
        let storage = Storage::Memory(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        Self { name: name.into(), shape: vec![values.len()], ty: WeightType::F32, storage }
    }

    /// Values in a row.
    pub fn columns(&self) -> usize {
        self.shape[0]
    }

    /// Rows, over all outer dimensions.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// The size of its data.
    pub fn bytes(&self) -> usize {
        self.rows() * self.ty.row_bytes(self.columns())
    }

    /// The stored bytes. Nothing is read until they are touched, so [check](MappedFile::check) the file afterwards.
    pub fn data(&self) -> &[u8] {
        match &self.storage {
            Storage::Nowhere => panic!("tensor `{}` is only a header", self.name),
            Storage::File(file, offset) => &file[*offset..][..self.bytes()],
            Storage::Memory(bytes) => bytes,
        }
    }

    /// The path of its file, and the offset of its bytes there.
    pub fn location(&self) -> (&std::path::Path, u64) {
        let (file, offset) = self.place();
        (file.path(), offset as u64)
    }

    /// The file that holds the bytes. Read through this, as its path may name another file by now.
    pub fn file(&self) -> &Arc<MappedFile> {
        self.place().0
    }

    /// Whether its bytes are in a file.
    pub fn is_stored(&self) -> bool {
        matches!(self.storage, Storage::File(..))
    }

    fn place(&self) -> (&Arc<MappedFile>, usize) {
        let Storage::File(file, offset) = &self.storage else { panic!("tensor `{}` is in no file", self.name) };
        (file, *offset)
    }

    /// Takes the pages under some of its bytes out of the process's resident set, once they have been copied.
    pub fn drop_pages(&self, bytes: std::ops::Range<usize>) {
        if self.is_stored() {
            // SAFETY: the file's mapping is read-only.
            unsafe { strata_system::drop_pages(&self.data()[bytes]) }
        }
    }

    /// Every value, dequantized. A tensor with no bytes gives zeros.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        if !matches!(self.storage, Storage::Nowhere) {
            crate::dequantize(self.ty, self.data(), &mut values);
        }
        values
    }

    /// The description alone, for a [`Writer`](crate::Writer).
    pub fn info(&self) -> TensorInfo {
        TensorInfo::new(&self.name, self.shape.clone(), self.ty)
    }
}

/// A row of the tensor table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// The name in the file.
    pub name: String,
    /// Dimensions in ggml's order: the contiguous one first.
    pub shape: Vec<usize>,
    /// How its values are stored.
    pub ty: WeightType,
}

impl TensorInfo {
    /// Describes a tensor.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>, ty: WeightType) -> Self {
        Self { name: name.into(), shape: shape.into(), ty }
    }

    /// The size of its data.
    pub fn bytes(&self) -> usize {
        self.ty.row_bytes(self.shape.iter().product())
    }

    /// Checks that the shape suits the type, and that no size derived from it overflows.
    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { name, shape, ty } = self;
        let bytes_as_f32 = shape.iter().try_fold(size_of::<f32>(), |bytes, &size| bytes.checked_mul(size));
        let possible = bytes_as_f32.is_some_and(|bytes| (1..=isize::MAX as usize).contains(&bytes));
        if !possible || !(1..=MAX_DIMENSIONS).contains(&shape.len()) {
            return Err(format!("tensor `{name}` has the impossible shape {shape:?}"));
        }
        let (row, block) = (shape[0], ty.block_len());
        if !row.is_multiple_of(block) {
            return Err(format!("tensor `{name}` has rows of {row} values, but {ty} needs a multiple of {block}"));
        }
        Ok(())
    }
}
