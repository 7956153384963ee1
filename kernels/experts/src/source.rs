//! Reading experts from the model's files, a piece at a time, and laying them out in tiles.

use crate::memory::Memory;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use strata_ops::experts::{ExpertId, ExpertLayer, ExpertTable};
use strata_ops::{Error, Result, Stack, tile};
use strata_system::MappedFile;

/// The most that one read takes, unless a tile is larger. A piece stays in a core's cache until it is repacked, and
/// a single expert makes enough of them to fill a disk's queue.
pub(crate) const PIECE_BYTES: usize = 256 << 10;

/// The alignment of a direct read's address, offset and length.
const BLOCK: usize = 4096;

/// Whole tiles of one matrix, for any expert of a layer. The last piece of a matrix also has its affine map.
pub(crate) struct Piece {
    file: usize,
    /// Where the first expert's rows lie in the file, and how far apart those of two experts are.
    start: u64,
    stride: u64,
    pub(crate) stored_bytes: usize,
    stack: Arc<Stack>,
    affine_bytes: usize,
    /// Its place in a slot.
    pub(crate) tiles: Range<usize>,
}

impl Piece {
    /// Fills its place, given an expert's stored rows.
    fn pack(&self, expert: usize, rows: &[u8], place: &mut [u8]) {
        let (tiles, affine) = place.split_at_mut(place.len() - self.affine_bytes);
        tile::pack(self.stack.tensor.ty, self.stack.tensor.columns(), rows, tiles);
        if !affine.is_empty() {
            self.stack.matrix(expert).pack_affine(affine);
        }
    }
}

/// Whether a read goes through the page cache.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Buffered,
    /// Past the cache, where the file system allows it.
    Direct,
}

struct ModelFile {
    buffered: Arc<MappedFile>,
    direct: Option<File>,
}

impl ModelFile {
    fn new(buffered: Arc<MappedFile>) -> Self {
        // Some file systems accept the flag and refuse the reads.
        let mut probe = [0; 2 * BLOCK];
        let direct = strata_system::open_direct(&buffered)
            .filter(|file| strata_system::read_at(file, &mut aligned(&mut probe)[..BLOCK], 0).is_ok());
        if direct.is_none() {
            let path = buffered.path().display();
            tracing::debug!("{path} allows no direct reads, so experts pass through the page cache");
        }
        Self { buffered, direct }
    }

    /// Reads `len` bytes at `offset` to somewhere in `scratch`.
    fn read<'a>(&self, offset: u64, len: usize, access: Access, scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let (file, block) = match &self.direct {
            Some(direct) if access == Access::Direct => (direct, BLOCK),
            _ => (self.buffered.handle(), 1),
        };
        let lead = (offset % block as u64) as usize;
        let buffer = &mut aligned(scratch)[..(lead + len).next_multiple_of(block)];
        let mut done = 0;
        while done < lead + len {
            match strata_system::read_at(file, &mut buffer[done..], offset - lead as u64 + done as u64) {
                // Only the end of the file cuts a block.
                Ok(count) if count == 0 || (done + count < lead + len && count % block != 0) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file was cut short while in use"));
                }
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(&buffer[lead..][..len])
    }
}

fn aligned(scratch: &mut [u8]) -> &mut [u8] {
    let address = scratch.as_ptr().addr();
    &mut scratch[address.next_multiple_of(BLOCK) - address..]
}

/// The rows of a stack's matrix in one piece: whole tiles, in pieces as equal as can be.
fn piece_rows(stack: &Stack) -> usize {
    let tile_bytes = tile::ROWS * stack.tensor.ty.row_bytes(stack.tensor.columns());
    let tiles = stack.rows.len().div_ceil(tile::ROWS);
    let pieces = tiles.div_ceil((PIECE_BYTES / tile_bytes).max(1));
    tiles.div_ceil(pieces) * tile::ROWS
}

/// The scratch that reading any piece of a table needs.
pub(crate) fn scratch_bytes(table: &ExpertTable) -> usize {
    let stacks = table.layers.iter().flat_map(|layer| &layer.stacks);
    let largest = stacks.map(|stack| piece_rows(stack) * stack.tensor.ty.row_bytes(stack.tensor.columns())).max();
    largest.map_or(0, |bytes| bytes.next_multiple_of(BLOCK) + 2 * BLOCK)
}

pub(crate) struct Source {
    files: Vec<ModelFile>,
    /// The pieces of each layer.
    pieces: Vec<Vec<Piece>>,
    pub(crate) scratch_bytes: usize,
}

impl Source {
    pub(crate) fn open(table: &ExpertTable) -> Result<Self> {
        let mut source = Self { files: Vec::new(), pieces: Vec::new(), scratch_bytes: scratch_bytes(table) };
        for layer in &table.layers {
            let mut pieces = Vec::new();
            for (stack, offset) in layer.stacks.iter().zip(&layer.offsets) {
                let (mapped, (_, start)) = (stack.tensor.file(), stack.tensor.location());
                let file = source.files.iter().position(|file| Arc::ptr_eq(&file.buffered, mapped));
                let file = file.unwrap_or(source.files.len());
                if file == source.files.len() {
                    source.files.push(ModelFile::new(mapped.clone()));
                }
                let (ty, columns, step) = (stack.tensor.ty, stack.tensor.columns(), piece_rows(stack));
                let (row_bytes, stack) = (ty.row_bytes(columns), Arc::new(stack.clone()));
                pieces.extend((0..stack.rows.len()).step_by(step).map(|first| {
                    let (rows, at) = (step.min(stack.rows.len() - first), offset + first * row_bytes);
                    let is_last = first + rows == stack.rows.len();
                    let affine_bytes = if is_last { stack.matrix(0).affine_place().len() } else { 0 };
                    Piece {
                        file,
                        start: start + ((stack.rows.start + first) * row_bytes) as u64,
                        stride: (stack.tensor.shape[1] * row_bytes) as u64,
                        stored_bytes: rows * row_bytes,
                        stack: stack.clone(),
                        affine_bytes,
                        tiles: at..at + tile::bytes(ty, columns, rows) + affine_bytes,
                    }
                }));
            }
            // Threads fill the pieces of a slot at once, and those of its neighbours.
            let apart = pieces.is_sorted_by(|before, after| before.tiles.end <= after.tiles.start);
            if !apart || pieces.iter().any(|piece| piece.tiles.is_empty() || piece.tiles.end > layer.bytes) {
                let ExpertLayer { offsets, bytes, .. } = layer;
                let problem = format!("an expert's matrices at {offsets:?} do not fit a slot of {bytes} bytes");
                return Err(Error::Refused(problem));
            }
            source.pieces.push(pieces);
        }
        Ok(source)
    }

    pub(crate) fn pieces(&self, layer: usize) -> &[Piece] {
        &self.pieces[layer]
    }

    /// One piece of an expert as the file stores it, somewhere in `scratch`.
    fn stored<'a>(&self, id: ExpertId, piece: &Piece, access: Access, scratch: &'a mut [u8]) -> Result<&'a [u8]> {
        let (file, offset) = (&self.files[piece.file], piece.start + id.index as u64 * piece.stride);
        file.read(offset, piece.stored_bytes, access, scratch).map_err(|source| {
            let (ExpertId { layer, index }, path) = (id, file.buffered.path().display());
            Error::Io { what: format!("reading expert {index} of layer {layer} at byte {offset} of {path}"), source }
        })
    }

    /// Fills `tiles` with one piece of an expert, as the disk tier does.
    pub(crate) fn read_piece(&self, id: ExpertId, piece: &Piece, scratch: &mut [u8], tiles: &mut [u8]) -> Result<()> {
        piece.pack(id.index, self.stored(id, piece, Access::Direct, scratch)?, tiles);
        Ok(())
    }

    /// Fills a slot through the page cache, as loading does.
    pub(crate) fn read_expert(&self, id: ExpertId, scratch: &mut [u8], slot: &mut [u8]) -> Result<()> {
        for piece in self.pieces(id.layer) {
            let rows = self.stored(id, piece, Access::Buffered, scratch)?;
            piece.pack(id.index, rows, &mut slot[piece.tiles.clone()]);
        }
        Ok(())
    }

    /// The start of a layer's first gate matrix as the file stores it: `most` bytes, or its first piece if that is less.
    pub(crate) fn first_bytes(&self, layer: usize, most: usize) -> Result<Vec<u8>> {
        let (id, mut scratch) = (ExpertId { layer, index: 0 }, vec![0; self.scratch_bytes]);
        let stored = self.stored(id, &self.pieces[layer][0], Access::Buffered, &mut scratch)?;
        Ok(stored[..most.min(stored.len())].to_vec())
    }

    /// Fills slots of fresh memory in parallel. Each is an expert, and its range in `memory`; they must be in order.
    pub(crate) fn load(&self, memory: &mut Memory, slots: &[(ExpertId, Range<usize>)], threads: usize) -> Result<()> {
        assert!(slots.is_sorted_by(|(_, before), (_, after)| before.start <= before.end && before.end <= after.start));
        // Threads take runs of neighbours, since two that touch one new huge page both clear it.
        let runs = slots.chunks((slots.len() / (8 * threads)).clamp(1, 32));
        let threads = threads.min(runs.len());
        let (runs, memory) = (Mutex::new(runs), &*memory);
        let next = || runs.lock().expect("no loader panics").next();
        let work = || {
            let mut scratch = vec![0; self.scratch_bytes];
            for (id, range) in std::iter::from_fn(next).flatten() {
                // SAFETY: the memory is borrowed exclusively, the ranges are disjoint, and each goes to one thread.
                let slot = unsafe { memory.bytes_mut(range.start, range.len()) };
                self.read_expert(*id, &mut scratch, slot).inspect_err(|_| while next().is_some() {})?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            // Where the system refuses a thread, the others do its share.
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
            let others: Vec<_> = (1..threads).filter_map(spawn).collect();
            others.into_iter().fold(work(), |result, other| result.and(other.join().expect("no loader panics")))
        })
    }
}
