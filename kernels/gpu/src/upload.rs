//! Loads weights into VRAM. Each thread reads a piece of the file, lays it out in tiles in pinned RAM, and copies it over.

use crate::layout::Weights;
use crate::memory::{Pinned, bytes_of};
use crate::{Address, Device, Queue, in_parallel};
use strata_ops::{Error, Matrix, Program, Result};

/// More threads than this only wait for PCIe.
pub const MAX_THREADS: usize = 16;

/// The pinned RAM of all threads together, unless one item alone is larger.
pub const BUFFER_BYTES: usize = 64 << 20;

const PIECE_BYTES: usize = 2 << 20;

/// Fills each item's range of VRAM with what `fill` writes. `fill` also gets a buffer that lasts between items.
pub fn upload<T: Sync>(
    device: &dyn Device,
    items: &[(Address, usize, T)],
    threads: usize,
    fill: impl Fn(&T, &mut Vec<u8>, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let largest = items.iter().map(|&(_, bytes, _)| bytes).max().unwrap_or(0);
    let start = || Ok((device.queue()?, Pinned::new(device, largest)?, Vec::new()));
    let work = |(queue, pinned, buffer): &mut (Box<dyn Queue>, Pinned, Vec<u8>),
                (to, bytes, item): &(Address, usize, T)| {
        fill(item, buffer, pinned.slice(pinned.address(), *bytes))?;
        queue.copy(*to, pinned.address(), *bytes)?;
        queue.finish()
    };
    in_parallel(items, threads.min(MAX_THREADS).min(BUFFER_BYTES / largest.max(1)), start, work).map(drop)
}

/// Loads all but the routed experts.
pub fn upload_weights(
    device: &dyn Device,
    program: &Program,
    weights: &Weights,
    threads: usize,
    queue: &dyn Queue,
) -> Result<()> {
    let mut pieces = Vec::new();
    for matrix in program.matrices() {
        let (start, place) = (weights.matrix(matrix), matrix.affine_place());
        pieces.extend(matrix.pieces(PIECE_BYTES).map(|(offset, piece)| (start + offset, piece.tiled_bytes(), piece)));
        if !place.is_empty() {
            let mut map = vec![0; place.len()];
            matrix.pack_affine(&mut map);
            queue.upload(start + place.start, &map)?;
        }
    }
    upload(device, &pieces, threads, |piece, buffer, tiles| {
        let stored = piece.stored();
        let rows = if stored.tensor.is_stored() { read(&stored, buffer).map(|()| &buffer[..])? } else { stored.data() };
        piece.pack(rows, tiles);
        Ok(())
    })?;
    for tensor in program.vectors() {
        queue.upload(weights.vector(tensor), bytes_of(&tensor.to_f32()))?;
    }
    weights.ropes.iter().try_for_each(|(turns, address)| queue.upload(*address, bytes_of(turns)))
}

/// Reads past the mapping, whose pages would otherwise stay in the resident set.
fn read(matrix: &Matrix, buffer: &mut Vec<u8>) -> Result<()> {
    let (tensor, (path, offset)) = (&matrix.tensor, matrix.tensor.location());
    let row_bytes = tensor.ty.row_bytes(tensor.columns());
    buffer.resize(matrix.rows.len() * row_bytes, 0);
    let start = offset + (matrix.rows.start * row_bytes) as u64;
    let read = strata_system::read_exact_at(tensor.file().handle(), buffer, start);
    read.map_err(|source| Error::Io { what: format!("reading {} from {}", tensor.name, path.display()), source })
}
