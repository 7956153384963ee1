//! From a PNG or JPEG file to pixels. A file is untrusted, so its size is known and checked before it is decoded.

use crate::error::refuse;
use crate::{Error, Result};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use std::io::Cursor;

/// The most bytes in an image's file.
pub const MAX_PICTURE_BYTES: usize = 20 << 20;

/// The most pixels in an image, before it is scaled.
const MAX_PICTURE_PIXELS: usize = 52_000_000;

/// The most that one side may be longer than the other, as in the model's own preprocessing.
const MAX_ASPECT: usize = 200;

/// What a decoder may take besides the pixels. A small PNG can hold notes that inflate to gigabytes.
const MAX_SCRATCH_BYTES: u64 = 32 << 20;

/// A file whose header has been read.
pub(super) struct Header<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
    /// The width and the height, once it is upright.
    pub(super) size: [usize; 2],
}

fn damaged(cause: image::ImageError) -> Error {
    Error::Refused(format!("an image cannot be decoded: {}", cause.to_string().trim_end()))
}

/// Whether a JPEG file has its end marker. The decoder would fill in what is missing without a word.
fn jpeg_ends(mut file: &[u8]) -> bool {
    loop {
        file = match file {
            [0xff, 0xd9, ..] => return true,
            // A segment is skipped by its length, as it may hold a thumbnail with an end of its own.
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                file.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        }
    }
}

impl<'a> Header<'a> {
    pub(super) fn read(file: &'a [u8]) -> Result<Self> {
        if file.len() > MAX_PICTURE_BYTES {
            refuse!("an image has {} bytes, and at most {MAX_PICTURE_BYTES} are taken; make it smaller", file.len());
        }
        let Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) = image::guess_format(file) else {
            refuse!("an image is neither PNG nor JPEG; convert it to one of those");
        };
        if format == ImageFormat::Jpeg && !jpeg_ends(file) {
            refuse!("an image cannot be decoded: its JPEG file is cut short");
        }
        let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(file), format), Limits::default());
        limits.max_alloc = Some(MAX_SCRATCH_BYTES);
        reader.limits(limits);
        let mut decoder = Box::new(reader.into_decoder().map_err(damaged)?);
        let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
        if !(1..=MAX_PICTURE_PIXELS).contains(&(width * height)) {
            refuse!("an image has {width} x {height} pixels, and 1 to {MAX_PICTURE_PIXELS} are taken; scale it");
        }
        if width.max(height) > MAX_ASPECT * width.min(height) {
            refuse!("an image has {width} x {height} pixels, and a side may be at most {MAX_ASPECT} times the other");
        }
        use Orientation::*;
        let orientation = decoder.orientation().unwrap_or(NoTransforms);
        let lies = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(Self { decoder, orientation, size: if lies { [height, width] } else { [width, height] } })
    }

    /// The image upright, and on white where it is transparent.
    pub(super) fn decode(self) -> Result<RgbImage> {
        let mut image = DynamicImage::from_decoder(self.decoder).map_err(damaged)?;
        image.apply_orientation(self.orientation);
        if !image.color().has_alpha() {
            return Ok(image.into_rgb8());
        }
        let image = image.into_rgba8();
        Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let [colours @ .., alpha] = image[(x, y)].0.map(u32::from);
            Rgb(colours.map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
        }))
    }
}
