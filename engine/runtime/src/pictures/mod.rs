//! Pictures in a prompt: the tokens that they take, their rotary positions and their embeddings.
//!
//! Until a prompt batch needs a picture's rows, only its header is read. A picture that is reused is never decoded.

mod decode;
mod encoder;
mod resize;

use self::decode::Header;
pub use self::decode::MAX_PICTURE_BYTES;
pub(crate) use self::encoder::Encoder;
use crate::error::refuse;
use crate::models::vision::{AXES, MERGE, Vision};
use crate::{Error, Request, Result, Token};
use sha2::{Digest, Sha256};
use std::ops::Range;
use std::sync::Arc;
use strata_ops::kv::PAGE_CELLS;
use strata_text::{Encode, Tokenizer};

/// Gives pictures their places in prompts.
pub(crate) struct Placer {
    vision: Arc<Vision>,
    opening: Vec<Token>,
    /// The token of each of a picture's rows.
    filler: Token,
    closing: Vec<Token>,
}

impl Placer {
    /// `filler` is given if the model asks for a certain one.
    pub(crate) fn new(vision: Arc<Vision>, tokenizer: &Tokenizer, filler: Option<Token>) -> Self {
        let [opening, pad, closing] = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
            .map(|marker| tokenizer.encode_with(marker, Encode::TEXT.parse_control(true)));
        Self { vision, opening, filler: filler.or(pad.last().copied()).unwrap_or(0), closing }
    }

    fn grid(&self, file: &[u8]) -> Result<[usize; 2]> {
        Ok(resize::grid(Header::read(file)?.size, MERGE * self.vision.patch, &self.vision.tokens))
    }

    /// The tokens that a picture adds to a prompt.
    pub(crate) fn tokens(&self, file: &[u8]) -> Result<usize> {
        let [columns, rows] = self.grid(file)?;
        Ok(self.opening.len() + columns * rows + self.closing.len())
    }

    /// Takes the request's pictures, and puts their tokens among its own.
    pub(crate) fn place(&self, request: &mut Request, context: usize) -> Result<Pictures> {
        let (given, length) = (std::mem::take(&mut request.pictures), request.tokens.len());
        if !given.iter().map(|picture| picture.at).chain([length]).is_sorted() {
            refuse!("the places of the pictures must ascend, and lie within the prompt's {length} tokens");
        }
        let added = given.iter().map(|picture| self.tokens(&picture.file)).collect::<Result<Vec<_>>>()?;
        let prompt = length + added.iter().sum::<usize>();
        if prompt > context {
            return Err(Error::ContextOverflow { prompt, context });
        }
        for boundary in &mut request.boundaries {
            let before = given.partition_point(|picture| picture.at < *boundary);
            *boundary = boundary.saturating_add(added[..before].iter().sum());
        }
        let (mut tokens, mut pictures, mut taken) = (Vec::with_capacity(prompt), Pictures::default(), 0);
        for picture in given {
            tokens.extend(request.tokens[taken..picture.at].iter().chain(&self.opening));
            let (grid, start) = (self.grid(&picture.file)?, tokens.len());
            tokens.extend(std::iter::repeat_n(self.filler, grid[0] * grid[1]));
            let digest = Sha256::new().chain_update(format!("{grid:?}")).chain_update(&picture.file).finalize().into();
            let (cells, origin) = (start..tokens.len(), pictures.rotary(start)[0]);
            pictures.0.push(Placed { cells, grid, origin, file: picture.file, digest, embeddings: Vec::new() });
            tokens.extend(&self.closing);
            taken = picture.at;
        }
        tokens.extend(&request.tokens[taken..]);
        request.tokens = tokens;
        Ok(pictures)
    }
}

/// A picture in a sequence.
struct Placed {
    cells: Range<usize>,
    /// Columns and rows of tokens.
    grid: [usize; 2],
    /// The rotary position of its first token.
    origin: usize,
    file: Arc<[u8]>,
    digest: [u8; 32],
    /// Empty unless the picture is being read.
    embeddings: Vec<f32>,
}

/// The pictures of a sequence, in order.
#[derive(Default)]
pub(crate) struct Pictures(Vec<Placed>);

impl Pictures {
    /// The last picture that starts at or before a cell.
    fn last_by(&self, cell: usize) -> Option<&Placed> {
        self.0[..self.0.partition_point(|picture| picture.cells.start <= cell)].last()
    }

    /// A cell's rotary positions. Time stands still in a picture, and the text after it goes on from its longer side.
    pub(crate) fn rotary(&self, cell: usize) -> [usize; AXES] {
        let Some(&Placed { ref cells, grid: [columns, rows], origin, .. }) = self.last_by(cell) else {
            return [cell; AXES];
        };
        match cell.checked_sub(cells.end) {
            Some(after) => [origin + columns.max(rows) + after; AXES],
            None => [0, (cell - cells.start) / columns, (cell - cells.start) % columns].map(|step| origin + step),
        }
    }

    /// The embedding of a cell that belongs to a picture, which must be [prepared](Self::prepare).
    pub(crate) fn embedding(&self, cell: usize) -> Option<&[f32]> {
        let Placed { cells, embeddings, .. } = self.last_by(cell).filter(|picture| cell < picture.cells.end)?;
        let width = embeddings.len() / cells.len();
        Some(&embeddings[(cell - cells.start) * width..][..width])
    }

    /// The sequence's tokens as conversations are told apart by them. A picture's are words of its SHA-256, with the
    /// top bit set, which no token has.
    pub(crate) fn marked(&self, tokens: &[Token]) -> Vec<Token> {
        let mut marked = tokens.to_vec();
        for Placed { cells, digest, .. } in &self.0 {
            let words = digest.as_chunks().0.iter().cycle().map(|&word| Token::from_le_bytes(word) | 1 << 31);
            marked.iter_mut().take(cells.end).skip(cells.start).zip(words).for_each(|(token, word)| *token = word);
        }
        marked
    }

    /// How many rows from `start` on may be one batch: no more rows of pictures than one may have, or else one page.
    pub(crate) fn reach(&self, start: usize, encoder: &Encoder) -> usize {
        let mut cells = self.0.iter().flat_map(|picture| picture.cells.start.max(start)..picture.cells.end);
        cells.nth(*encoder.vision.tokens.end()).map_or(usize::MAX, |cell| (cell - start).max(PAGE_CELLS))
    }

    /// Encodes the pictures that have cells in a batch.
    pub(crate) fn prepare(&mut self, batch: &Range<usize>, encoder: &mut Encoder) -> Result<()> {
        for picture in &mut self.0 {
            if picture.embeddings.is_empty() && picture.cells.start < batch.end && batch.start < picture.cells.end {
                picture.embeddings = encoder.encode(picture)?;
            }
        }
        Ok(())
    }

    /// Frees the embeddings of the pictures that end within the first `cells`.
    pub(crate) fn release(&mut self, cells: usize) {
        let read = self.0.iter_mut().take_while(|picture| picture.cells.end <= cells);
        read.for_each(|picture| picture.embeddings = Vec::new());
    }
}
