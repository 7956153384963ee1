//! Scaling an image to whole tokens, as the model's own preprocessing does.

use std::ops::RangeInclusive;

/// The fractional bits of a filter's weights. With Pillow's number of them, the pixels are Pillow's.
const BITS: u32 = 22;

/// The columns and rows of tokens, each `side` pixels square, that keep an image's shape and are as many as allowed.
pub(super) fn grid(size: [usize; 2], side: usize, tokens: &RangeInclusive<usize>, round: fn(f32) -> f32) -> [usize; 2] {
    let (size, area, side) = (size.map(|pixels| pixels as f32), (side * side) as f32, side as f32);
    let (least, most, pixels) = (*tokens.start(), *tokens.end(), size[0] * size[1]);
    let nearest = size.map(|pixels| round(pixels / side).max(1.0));
    let [columns, rows] = match (nearest[0] * nearest[1]) as usize {
        count if count > most => size.map(|n| (n / (pixels / (most as f32 * area)).sqrt() / side).floor().max(1.0)),
        count if count < least => size.map(|n| (n * (least as f32 * area / pixels).sqrt() / side).ceil()),
        _ => nearest,
    }
    .map(|count| count as usize);
    // Rounding up, and a side of less than one token, can pass the limit.
    let rows = rows.min(most);
    [columns.min(most / rows), rows]
}

/// Scales rows of RGB pixels with a bicubic filter, first across and then down.
pub(super) fn resize(pixels: &[u8], [width, height]: [usize; 2], [new_width, new_height]: [usize; 2]) -> Vec<u8> {
    let rounded = |sum: i32| ((sum + (1 << (BITS - 1))) >> BITS).clamp(0, 255) as u8;
    let (across, mut narrow) = (filters(width, new_width), Vec::with_capacity(3 * new_width * height));
    for row in pixels.as_chunks::<3>().0.chunks(width) {
        for (first, weights) in &across {
            let mut sums = [0; 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                sums = std::array::from_fn(|colour| sums[colour] + i32::from(pixel[colour]) * weight);
            }
            narrow.extend(sums.map(rounded));
        }
    }
    let mut scaled = Vec::with_capacity(3 * new_width * new_height);
    for (first, weights) in filters(height, new_height) {
        let mut sums = vec![0; 3 * new_width];
        for (row, weight) in narrow.chunks(3 * new_width).skip(first).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        scaled.extend(sums.into_iter().map(rounded));
    }
    scaled
}

/// For each new pixel along a side, the first old one that it takes and the weights. They spread as a side shrinks.
fn filters(old: usize, new: usize) -> Vec<(usize, Vec<i32>)> {
    let step = old as f64 / new as f64;
    let spread = step.max(1.0);
    let filter = |index: usize| {
        let centre = (index as f64 + 0.5) * step;
        let reach = (centre - 2.0 * spread + 0.5) as usize..old.min((centre + 2.0 * spread + 0.5) as usize);
        let weights = reach.clone().map(|at| catmull_rom((at as f64 + 0.5 - centre).abs() / spread));
        let total: f64 = weights.clone().sum();
        (reach.start, weights.map(|weight| (weight / total * f64::from(1 << BITS)).round() as i32).collect())
    };
    (0..new).map(filter).collect()
}

fn catmull_rom(distance: f64) -> f64 {
    match distance {
        ..1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
        ..2.0 => ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0,
        _ => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_keeps_the_shape_within_the_limits() {
        let grid = |size, side, tokens: &_| grid(size, side, tokens, f32::round_ties_even);
        assert_eq!(grid([640, 480], 32, &(8..=4096)), [20, 15]);
        assert_eq!(grid([80, 112], 32, &(8..=4096)), [2, 4], "halves round to even");
        assert_eq!(grid([4032, 3024], 32, &(8..=4096)), [73, 55]);
        assert_eq!(grid([1, 1], 32, &(8..=4096)), [3, 3]);
        for size in [[1, 1], [200, 1], [1, 200], [100_000, 500], [500, 100_000], [7000, 7000]] {
            for most in [1, 8, 9, 100] {
                let [columns, rows] = grid(size, 32, &(most.min(8)..=most));
                assert!((1..=most).contains(&(columns * rows)), "{size:?} in {most}");
            }
        }
    }

    #[test]
    fn the_pixels_are_those_of_pillow() {
        let pixels: Vec<u8> = (0..3 * 7 * 5u32).map(|i| (i * 89) as u8).collect();
        assert_eq!(resize(&pixels, [7, 5], [7, 5]), pixels);
        let expected = [
            12, 101, 197, 48, 137, 236, 70, 167, 98, 106, 213, 79, 140, 163, 72, 191, 101, 79, 192, 108, 121, 138, 46,
            172, 169, 92, 179, 36, 138, 171, 62, 159, 196, 106, 195, 25,
        ];
        assert_eq!(resize(&pixels, [7, 5], [2, 6]), expected);
    }
}
