//! Images in a prompt: the tokens that they take, their rotary positions and their embeddings.
//!
//! Until a prompt batch needs an image's rows, only its header is read. An image that is reused is never decoded.

mod decode;
mod encoder;
mod resize;

use self::decode::Header;
pub use self::decode::MAX_PICTURE_BYTES;
pub(crate) use self::encoder::Encoder;
use crate::error::refuse;
use crate::{Error, Request, Result, Token};
use sha2::{Digest, Sha256};
use std::ops::Range;
use std::sync::Arc;
use strata_models::vision::{AXES, MERGE, Vision};
use strata_ops::kv::PAGE_CELLS;
use strata_text::{Encode, Tokenizer};

/// Gives images their places in prompts.
pub(crate) struct Placer {
    vision: Arc<Vision>,
    opening: Vec<Token>,
    /// The token of each of an image's rows.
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

    /// The tokens that an image adds to a prompt.
    pub(crate) fn tokens(&self, file: &[u8]) -> Result<usize> {
        let [columns, rows] = self.grid(file)?;
        Ok(self.opening.len() + columns * rows + self.closing.len())
    }

    /// Takes the request's images, and puts their tokens among its own.
    pub(crate) fn place(&self, request: &mut Request, context: usize) -> Result<Images> {
        let (given, length) = (std::mem::take(&mut request.pictures), request.tokens.len());
        if !given.iter().map(|image| image.at).chain([length]).is_sorted() {
            refuse!("the places of the images must ascend, and lie within the prompt's {length} tokens");
        }
        let added = given.iter().map(|image| self.tokens(&image.file)).collect::<Result<Vec<_>>>()?;
        let prompt = length + added.iter().sum::<usize>();
        if prompt > context {
            return Err(Error::ContextOverflow { prompt, context });
        }
        for boundary in &mut request.boundaries {
            let before = given.partition_point(|image| image.at < *boundary);
            *boundary = boundary.saturating_add(added[..before].iter().sum());
        }
        let (mut tokens, mut images, mut taken) = (Vec::with_capacity(prompt), Images::default(), 0);
        for image in given {
            tokens.extend(request.tokens[taken..image.at].iter().chain(&self.opening));
            let (grid, start) = (self.grid(&image.file)?, tokens.len());
            tokens.extend(std::iter::repeat_n(self.filler, grid[0] * grid[1]));
            let digest = Sha256::new().chain_update(format!("{grid:?}")).chain_update(&image.file).finalize().into();
            let (cells, origin) = (start..tokens.len(), images.rotary(start)[0]);
            images.0.push(Placed { cells, grid, origin, file: image.file, digest, embeddings: Vec::new() });
            tokens.extend(&self.closing);
            taken = image.at;
        }
        tokens.extend(&request.tokens[taken..]);
        request.tokens = tokens;
        Ok(images)
    }
}

/// An image in a sequence.
struct Placed {
    cells: Range<usize>,
    /// Columns and rows of tokens.
    grid: [usize; 2],
    /// The rotary position of its first token.
    origin: usize,
    file: Arc<[u8]>,
    digest: [u8; 32],
    /// Empty unless the image is being read.
    embeddings: Vec<f32>,
}

/// The images of a sequence, in order.
#[derive(Default)]
pub(crate) struct Images(Vec<Placed>);

impl Images {
    /// The last image that starts at or before a cell.
    fn last_by(&self, cell: usize) -> Option<&Placed> {
        self.0[..self.0.partition_point(|image| image.cells.start <= cell)].last()
    }

    /// A cell's rotary positions. Time stands still in an image, and the text after it goes on from its longer side.
    pub(crate) fn rotary(&self, cell: usize) -> [usize; AXES] {
        let Some(&Placed { ref cells, grid: [columns, rows], origin, .. }) = self.last_by(cell) else {
            return [cell; AXES];
        };
        match cell.checked_sub(cells.end) {
            Some(after) => [origin + columns.max(rows) + after; AXES],
            None => [0, (cell - cells.start) / columns, (cell - cells.start) % columns].map(|step| origin + step),
        }
    }

    /// The embedding of a cell that belongs to an image, which must be [prepared](Self::prepare).
    pub(crate) fn embedding(&self, cell: usize) -> Option<&[f32]> {
        let Placed { cells, embeddings, .. } = self.last_by(cell).filter(|image| cell < image.cells.end)?;
        let width = embeddings.len() / cells.len();
        Some(&embeddings[(cell - cells.start) * width..][..width])
    }

    /// The sequence's tokens as conversations are told apart by them. An image's are words of its SHA-256, with the
    /// top bit set, which no token has.
    pub(crate) fn marked(&self, tokens: &[Token]) -> Vec<Token> {
        let mut marked = tokens.to_vec();
        for Placed { cells, digest, .. } in &self.0 {
            let words = digest.as_chunks().0.iter().cycle().map(|&word| Token::from_le_bytes(word) | 1 << 31);
            marked.iter_mut().take(cells.end).skip(cells.start).zip(words).for_each(|(token, word)| *token = word);
        }
        marked
    }

    /// How many rows from `start` on may be one batch: no more rows of images than one may have, or else one page.
    pub(crate) fn reach(&self, start: usize, encoder: &Encoder) -> usize {
        let mut cells = self.0.iter().flat_map(|image| image.cells.start.max(start)..image.cells.end);
        cells.nth(*encoder.vision.tokens.end()).map_or(usize::MAX, |cell| (cell - start).max(PAGE_CELLS))
    }

    /// Encodes the images that have cells in a batch.
    pub(crate) fn prepare(&mut self, batch: &Range<usize>, encoder: &mut Encoder) -> Result<()> {
        for image in &mut self.0 {
            if image.embeddings.is_empty() && image.cells.start < batch.end && batch.start < image.cells.end {
                image.embeddings = encoder.encode(image)?;
            }
        }
        Ok(())
    }

    /// Frees the embeddings of the images that end within the first `cells`.
    pub(crate) fn release(&mut self, cells: usize) {
        let read = self.0.iter_mut().take_while(|image| image.cells.end <= cells);
        read.for_each(|image| image.embeddings = Vec::new());
    }
}
