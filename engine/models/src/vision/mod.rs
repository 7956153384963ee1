//! The encoders that turn an image into rows of embeddings, one file for each maker's.
//!
//! An encoder is a chain of passes. The first has a row for each patch, and each later one joins some rows of the pass
//! before. The last has a row for each token.

mod gemma;
mod minicpm;
mod positions;
mod qwen;
mod tower;

pub use self::minicpm::most_in_a_tile;
pub(crate) use self::positions::feed_positions;
pub use self::positions::{AXES, GROUP_SIZES};
use crate::source::Source;
use crate::{Error, Result};
use std::ops::RangeInclusive;
use strata_gguf::{Metadata, Tensor};
use strata_ops::{Buffer, LayerNorm, Program, StageId};

/// What an encoder's file names as its architecture.
pub(crate) const ARCHITECTURE: &str = "clip";

/// The most that `--image-max-tokens` may be.
pub const MOST_TOKENS: usize = 16384;

/// It takes the width of the model, and `--image-max-tokens`.
type Build = fn(&Source, usize, Option<usize>) -> Result<Vision>;

/// Each kind of encoder, with the architectures that read what it makes.
const PROJECTORS: [(&str, Build, &[&str]); 5] = [
    ("qwen3vl_merger", qwen::build, &["qwen35moe", "qwen35", "qwen4exp"]),
    ("gemma4v", gemma::build, &["gemma4"]),
    ("gemma4uv", gemma::build_unified, &["gemma4"]),
    ("minicpmv4_6", minicpm::build, &["qwen35moe", "qwen35"]),
    ("minicpmv4_7", minicpm::build_on_canvas, &["qwen35moe", "qwen35"]),
];

/// An encoder whose keys and shapes have been checked.
pub struct Vision {
    /// Its passes, in order.
    pub passes: Vec<Pass>,
    /// Pixels along a patch.
    pub patch: usize,
    /// Patches are joined in squares with the first of these sides, then those in squares with the next, and so on. The
    /// members of a square are consecutive rows.
    pub merges: Vec<usize>,
    /// The mean and the deviation of each colour.
    pub colours: [(f32, f32); 3],
    /// An image takes about this many tokens.
    pub tokens: RangeInclusive<usize>,
    /// The most tokens of one tile, which is what the encoder takes at once.
    pub tile_tokens: usize,
    /// How an image enters a prompt.
    pub style: Style,
}

/// How an image is scaled, cut and marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// One tile, whose tokens have the rotary positions of their rows and columns.
    Qwen,
    /// One tile, whose tokens are in line with the text.
    Gemma {
        /// Whether they [see each other](strata_ops::Feed::is_mutual).
        is_mutual: bool,
    },
    /// An overview and, of a large image, slices.
    Sliced {
        /// Each has about the area of a square with this many pixels a side.
        side: usize,
        /// The most slices.
        most: usize,
        /// Whether their tokens have the rotary positions of their places in the image.
        on_canvas: bool,
    },
}

/// A program of one stage, which takes a tile as one chunk.
pub struct Pass {
    /// Its operations.
    pub program: Program,
    /// The stage of those.
    pub stage: StageId,
    /// How the host makes a row of each buffer that is fed, from zeros.
    pub fed: Vec<(Buffer, Vec<Step>)>,
    /// Its result.
    pub out: Buffer,
    /// Its rows for each token.
    pub rows: usize,
}

/// What the host does to a row.
#[derive(Clone, Debug)]
pub enum Step {
    /// Takes the patch's pixels: all its red ones, then the green and the blue.
    Pixels,
    /// Takes the patch's row and column.
    Place,
    /// Takes its share of the last pass's rows, side by side.
    Joined,
    /// Takes the mean of those.
    Mean,
    /// Adds a blend of the rows of a square table, whose corners lie on those of the tile.
    AddBlended(Tensor),
    /// Adds the row of a square table that lies under the patch.
    AddNearest(Tensor),
    /// Adds the row for the patch's column from the first half of a table, and that for its row from the second.
    AddByAxis(Tensor),
    /// Normalises it.
    Norm(LayerNorm),
    /// Multiplies it by a number.
    Scale(f32),
    /// Takes the first vector off it, and multiplies it by the second.
    Standardize([Tensor; 2]),
}

impl Vision {
    /// Reads the encoder for a model of this architecture and width. Without an architecture, any will do.
    pub(crate) fn build(source: &Source, reader: Option<&str>, width: usize, most: Option<usize>) -> Result<Self> {
        if source.architecture != ARCHITECTURE {
            let kind = source.architecture;
            return Err(source.error(format_args!("this is a {kind} file; --mmproj takes the model's mmproj file")));
        }
        let key = source.either_key("projector_type", "vision.projector_type");
        let kind = source.get(key, Metadata::string)?;
        let Some((_, build, readers)) = PROJECTORS.into_iter().find(|(name, ..)| *name == kind) else {
            let known = PROJECTORS.map(|(name, ..)| name).join(", ");
            return Err(source.must_be(key, format_args!("one of {known}: no other is implemented")));
        };
        if let Some(reader) = reader.filter(|reader| !readers.contains(reader)) {
            let readers = readers.join(", ");
            return Err(Error::Refused(format!(
                "--mmproj cannot be used: a {kind} encoder is for {readers}, not {reader}"
            )));
        }
        let made = source.size("vision.projection_dim")?;
        let rule = format_args!("the model's width of {width}; give the mmproj file that came with the model");
        source.require("vision.projection_dim", made, made == width, rule)?;
        let vision = build(source, width, most)?;
        source.finish()?;
        vision.passes.iter().try_for_each(|pass| pass.program.validate()).map_err(|error| source.error(error))?;
        Ok(vision)
    }

    /// Patches along a token.
    pub fn merge(&self) -> usize {
        self.merges.iter().product()
    }

    /// The width of the model that it serves.
    pub fn model_width(&self) -> usize {
        self.passes.last().map_or(0, |pass| pass.program[pass.out].width)
    }

    /// Whether a tile must be read as one batch.
    pub fn is_mutual(&self) -> bool {
        self.style == Style::Gemma { is_mutual: true }
    }
}

fn colours(source: &Source) -> Result<[(f32, f32); 3]> {
    let three = |key, least: f32| -> Result<Vec<f32>> {
        let values = source.get(key, Metadata::optional_f32s)?.unwrap_or_default();
        let sound = values.len() == 3 && values.iter().all(|value| (least..=1.0).contains(value));
        source.require_stored(key, sound, format_args!("three numbers from {least} to 1"))?;
        Ok(values)
    };
    let (means, deviations) = (three("vision.image_mean", 0.0)?, three("vision.image_std", 0.01)?);
    Ok(std::array::from_fn(|colour| (means[colour], deviations[colour])))
}

fn patch(source: &Source) -> Result<usize> {
    source.within("vision.patch_size", 8..=32)
}
