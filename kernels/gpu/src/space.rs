//! A range of VRAM that may be larger than the driver allocates at once.
//!
//! It is then cut into pieces, each with a margin at its end. An item lies wholly in the piece where it starts, so items
//! whose offsets do not overlap share no memory, and nothing else need know of the cuts.

use crate::memory::vram;
use crate::{Address, Allocation, Device};
use strata_ops::{Error, Result};

/// Where a range is cut.
#[derive(Clone, Copy, Debug)]
struct Cuts {
    /// From one cut to the next.
    step: usize,
    /// How much shorter the first piece is.
    shift: usize,
}

impl Cuts {
    /// Those of a range of `bytes`, into pieces that have at most `largest` with their margins. One is at `cut`.
    fn new(bytes: usize, largest: usize, margin: usize, cut: usize) -> Option<Self> {
        match largest.saturating_sub(margin) / 256 * 256 {
            _ if bytes <= largest => Some(Self { step: usize::MAX, shift: 0 }),
            0 => None,
            step => Some(Self { step, shift: cut.next_multiple_of(step) - cut }),
        }
    }

    fn piece(self, offset: usize) -> usize {
        (offset + self.shift) / self.step
    }

    fn start(self, piece: usize) -> usize {
        (piece * self.step).saturating_sub(self.shift)
    }

    fn sizes(self, bytes: usize, margin: usize) -> impl Iterator<Item = usize> {
        (0..=self.piece(bytes))
            .map(move |piece| bytes.min(self.start(piece + 1).saturating_add(margin)) - self.start(piece))
    }

    fn fit_below(self, end: usize, bytes: usize) -> Option<usize> {
        let (start, cut) = (end.checked_sub(bytes)?, self.start(self.piece(end.saturating_sub(1))));
        if start >= cut { Some(start) } else { cut.checked_sub(bytes).filter(|_| bytes <= self.step) }
    }
}

pub struct Space {
    pieces: Vec<Allocation>,
    cuts: Cuts,
}

impl Space {
    /// For items of up to `margin` bytes. If there are cuts, one is at `cut`, which is a multiple of 256.
    pub fn new(device: &dyn Device, bytes: usize, margin: usize, cut: usize) -> Result<Self> {
        let too_large = || Error::OutOfMemory(format!("an expert or a page of {margin} bytes fits no allocation"));
        let cuts = Cuts::new(bytes, device.gpu().largest_allocation, margin, cut).ok_or_else(too_large)?;
        Ok(Self { pieces: cuts.sizes(bytes, margin).map(|bytes| vram(device, bytes)).collect::<Result<_>>()?, cuts })
    }

    /// The address of the item at an offset.
    pub fn at(&self, offset: usize) -> Address {
        let piece = self.cuts.piece(offset);
        self.pieces[piece].address + (offset - self.cuts.start(piece))
    }

    /// The highest offset for some bytes, of any number, that lie in one piece and end by `end`.
    pub fn fit_below(&self, end: usize, bytes: usize) -> Option<usize> {
        self.cuts.fit_below(end, bytes)
    }

    /// The address and the size of the longest piece of the bytes before `end`.
    pub fn longest_below(&self, end: usize) -> (Address, usize) {
        let pieces = self.pieces.iter().map(|piece| piece.address).zip(self.cuts.sizes(end, 0));
        pieces.max_by_key(|&(_, bytes)| bytes).expect("there is a piece")
    }
}

#[test]
fn items_and_a_workspace_lie_within_their_pieces_and_no_cut_costs_planned_room() {
    let (bytes, margin) = (40 * 256, 300);
    for (largest, least) in [(7 * 256, 0), (7 * 256, 9 * 256), (13 * 256 + 50, 30 * 256), (bytes, 256)] {
        let (cuts, workspace) = (Cuts::new(bytes, largest, margin, least).unwrap(), 4 * 256);
        let sizes: Vec<_> = cuts.sizes(bytes, margin).collect();
        let holds = |at: usize, count| at - cuts.start(cuts.piece(at)) + count <= sizes[cuts.piece(at)];
        assert!(sizes.iter().all(|&size| size <= largest) && (sizes.len() == 1) == (largest == bytes));
        assert!((0..=bytes - margin).all(|at| holds(at, margin)));
        for end in (least + workspace..=bytes).step_by(256) {
            let start = cuts.fit_below(end, workspace).unwrap();
            assert!(start >= least && start + workspace <= end && holds(start, workspace), "{largest} {end}");
        }
        assert_eq!(cuts.fit_below(bytes, largest + 256), None);
    }
}
