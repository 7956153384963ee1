//! Images in a prompt: the tokens that they take, their rotary positions and their embeddings.
//!
//! Until a prompt batch needs an image's rows, only its header is read. An image that is reused is never decoded.

mod decode;
mod encoder;
mod resize;
mod rows;
mod tiles;

use self::decode::Header;
pub use self::decode::MAX_PICTURE_BYTES;
pub(crate) use self::encoder::Encoder;
use self::tiles::{Part, Tile};
use crate::error::refuse;
use crate::{Error, Request, Result, Token};
use sha2::{Digest, Sha256};
use std::ops::Range;
use std::sync::Arc;
use strata_models::vision::{AXES, Style, Vision};
use strata_ops::Backend;
use strata_ops::kv::PAGE_CELLS;
use strata_text::{Encode, Tokenizer};

/// Gives images their places in prompts.
pub(crate) struct Placer {
    vision: Arc<Vision>,
    tokenizer: Arc<Tokenizer>,
    /// The token of each of an image's rows.
    filler: Token,
}

impl Placer {
    /// `filler` is given if the model asks for a certain one.
    pub(crate) fn new(vision: Arc<Vision>, tokenizer: Arc<Tokenizer>, filler: Option<Token>) -> Self {
        let placer = Self { vision, tokenizer, filler: 0 };
        let pad = placer.encode("<|image_pad|>").last().copied().filter(|_| placer.vision.style == Style::Qwen);
        Self { filler: filler.or(pad).unwrap_or(0), ..placer }
    }

    fn encode(&self, marker: &str) -> Vec<Token> {
        self.tokenizer.encode_with(marker, Encode::TEXT.parse_control(true))
    }

    fn parts(&self, file: &[u8], number: usize) -> Result<Vec<Part>> {
        Ok(tiles::parts(&self.vision, Header::read(file)?.size, number))
    }

    /// The tokens that the prompt's image of this number adds to it.
    pub(crate) fn tokens(&self, file: &[u8], number: usize) -> Result<usize> {
        let tokens = |part| match part {
            Part::Text(text) => self.encode(&text).len(),
            Part::Tile(tile) => tile.tokens(),
        };
        Ok(self.parts(file, number)?.into_iter().map(tokens).sum())
    }

    /// Takes the request's images, and puts their tokens among its own.
    pub(crate) fn place(&self, request: &mut Request, context: usize) -> Result<Images> {
        let (given, length) = (std::mem::take(&mut request.pictures), request.tokens.len());
        if !given.iter().map(|image| image.at).chain([length]).is_sorted() {
            refuse!("the places of the images must ascend, and lie within the prompt's {length} tokens");
        }
        let added =
            given.iter().zip(0..).map(|(image, at)| self.tokens(&image.file, at)).collect::<Result<Vec<_>>>()?;
        let prompt = length + added.iter().sum::<usize>();
        if prompt > context {
            return Err(Error::ContextOverflow { prompt, context });
        }
        for boundary in &mut request.boundaries {
            let before = given.partition_point(|image| image.at < *boundary);
            *boundary = boundary.saturating_add(added[..before].iter().sum());
        }
        let (mut tokens, mut images, mut taken) = (Vec::with_capacity(prompt), Images::default(), 0);
        for (number, image) in given.into_iter().enumerate() {
            tokens.extend(&request.tokens[taken..image.at]);
            self.add(&image.file, number, &mut tokens, &mut images)?;
            taken = image.at;
        }
        tokens.extend(&request.tokens[taken..]);
        request.tokens = tokens;
        Ok(images)
    }

    fn add(&self, file: &Arc<[u8]>, number: usize, tokens: &mut Vec<Token>, images: &mut Images) -> Result<()> {
        let mut canvas = None;
        for part in self.parts(file, number)? {
            let tile = match part {
                Part::Text(text) => {
                    tokens.extend(self.encode(&text));
                    continue;
                }
                Part::Tile(tile) => tile,
            };
            let (cells, own) = (tokens.len()..tokens.len() + tile.tokens(), images.rotary(tokens.len())[0]);
            // A canvas lies at the marker before its first tile, and each tile takes one position of the text.
            let (origin, after) = match self.vision.style {
                Style::Sliced { .. } => (*canvas.get_or_insert(own - 1), own + 1),
                _ => (own, own + tile.grid[0].max(tile.grid[1])),
            };
            let digest = Sha256::new().chain_update(format!("{:?}", tile.scaled)).chain_update(file).finalize().into();
            let (file, is_mutual) = (file.clone(), self.vision.is_mutual());
            tokens.resize(cells.end, self.filler);
            images.0.push(Placed { cells, tile, origin, after, is_mutual, file, digest, embeddings: Vec::new() });
        }
        Ok(())
    }
}

/// A tile in a sequence.
struct Placed {
    cells: Range<usize>,
    tile: Tile,
    /// The rotary positions from which its own count, and of the token after it.
    origin: usize,
    after: usize,
    /// Whether its rows see each other.
    is_mutual: bool,
    file: Arc<[u8]>,
    digest: [u8; 32],
    /// Empty unless it is being read.
    embeddings: Vec<f32>,
}

/// The tiles of a sequence's images, in order.
#[derive(Default)]
pub(crate) struct Images(Vec<Placed>);

impl Images {
    /// The last image that starts at or before a cell.
    fn last_by(&self, cell: usize) -> Option<&Placed> {
        self.0[..self.0.partition_point(|image| image.cells.start <= cell)].last()
    }

    fn holding(&self, cell: usize) -> Option<&Placed> {
        self.last_by(cell).filter(|image| cell < image.cells.end)
    }

    /// A cell's rotary positions. Time stands still in an image.
    pub(crate) fn rotary(&self, cell: usize) -> [usize; AXES] {
        let Some(image) = self.last_by(cell) else { return [cell; AXES] };
        if let Some(later) = cell.checked_sub(image.cells.end) {
            return [image.after + later; AXES];
        }
        let [column, row] = image.tile.place(cell - image.cells.start);
        [0, row, column].map(|step| image.origin + step)
    }

    /// The cells of the tile that holds a cell, if they see each other. No batch may end among them.
    pub(crate) fn mutual(&self, cell: usize) -> Option<Range<usize>> {
        self.holding(cell).filter(|image| image.is_mutual).map(|image| image.cells.clone())
    }

    /// The embedding of a cell that belongs to an image, which must be [prepared](Self::prepare).
    pub(crate) fn embedding(&self, cell: usize) -> Option<&[f32]> {
        let Placed { cells, embeddings, .. } = self.holding(cell)?;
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

    /// The batches that can be read at once, given the rows that are wanted. They have no more rows of images than one
    /// may have, or else one page. Rows that see each other are a batch of their own.
    pub(crate) fn turn(&self, wanted: Range<usize>, encoder: &Encoder) -> Range<usize> {
        let start = wanted.start;
        if let Some(cells) = self.mutual(start) {
            return start..cells.end;
        }
        let ahead = || self.0.iter().filter(|image| image.cells.end > start);
        let mut cells = ahead().flat_map(|image| image.cells.start.max(start)..image.cells.end);
        let full = cells.nth(*encoder.vision.tokens.end()).map(|cell| cell.max(start + PAGE_CELLS));
        let mutual = ahead().find(|image| image.is_mutual).map(|image| image.cells.start);
        start..full.into_iter().chain(mutual).fold(wanted.end, usize::min)
    }

    /// Encodes the tiles that have cells in a turn.
    pub(crate) fn prepare(
        &mut self,
        turn: &Range<usize>,
        encoder: &mut Encoder,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let is_due = |image: &&mut Placed| {
            image.embeddings.is_empty() && image.cells.start < turn.end && turn.start < image.cells.end
        };
        encoder.encode(self.0.iter_mut().filter(is_due).collect(), backend)
    }

    /// Frees the embeddings of the images that end within the first `cells`.
    pub(crate) fn release(&mut self, cells: usize) {
        let read = self.0.iter_mut().take_while(|image| image.cells.end <= cells);
        read.for_each(|image| image.embeddings = Vec::new());
    }
}
