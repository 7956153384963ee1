//! How an image enters a prompt: the tiles that it is scaled and cut into, and the text around them.

use super::resize::grid;
use strata_models::vision::{Style, Vision};

/// A part of an image that is encoded at once. All sizes are columns and rows of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    pub(super) grid: [usize; 2],
    /// The image is scaled to this, and the tile starts at `corner` of that.
    pub(super) scaled: [usize; 2],
    pub(super) corner: [usize; 2],
    /// The rotary positions that its tokens are spread over, from its corner on.
    pub(super) span: [usize; 2],
}

impl Tile {
    fn whole(grid: [usize; 2]) -> Self {
        Self { grid, scaled: grid, corner: [0; 2], span: grid }
    }

    pub(super) fn tokens(self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The column and the row by which one of its tokens turns.
    pub(super) fn place(self, token: usize) -> [usize; 2] {
        let own = [token % self.grid[0], token / self.grid[0]];
        let spread = |axis: usize| (own[axis] * (self.span[axis] - 1)) as f64 / (self.grid[axis] - 1).max(1) as f64;
        [0, 1].map(|axis| self.corner[axis] + spread(axis).round_ties_even() as usize)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Part {
    Text(String),
    Tile(Tile),
}

/// Those of the prompt's image of this number, which has this size in pixels.
pub(super) fn parts(vision: &Vision, size: [usize; 2], number: usize) -> Vec<Part> {
    let (token, text) = (vision.merge() * vision.patch, |text: &str| Part::Text(text.into()));
    let whole = |round| Part::Tile(Tile::whole(grid(size, token, &vision.tokens, round)));
    match vision.style {
        Style::Qwen => vec![text("<|vision_start|>"), whole(f32::round_ties_even), text("<|vision_end|>")],
        Style::Gemma { .. } => vec![text("<|image>"), whole(f32::round), text("<image|>")],
        Style::Sliced { side, most, .. } => {
            let fit = |size| fit(size, side, 4 * vision.patch).map(|pixels| pixels / token);
            let mut parts = vec![text(&format!("<image_id>{number}</image_id>")), text("<image>")];
            let Some(counts @ [columns, rows]) = slices(size, side, most) else {
                return parts.into_iter().chain([Part::Tile(Tile::whole(fit(size))), text("</image>")]).collect();
            };
            let grid = fit([0, 1].map(|axis| nearest(size[axis], counts[axis]) / counts[axis]));
            let scaled = [columns * grid[0], rows * grid[1]];
            parts.extend([Part::Tile(Tile { span: scaled, ..Tile::whole(fit(size)) }), text("</image>")]);
            for slice in 0..columns * rows {
                let corner = [slice % columns * grid[0], slice / columns * grid[1]];
                parts.extend((slice > 0 && corner[0] == 0).then(|| text("\n")));
                parts.extend([
                    text("<slice>"),
                    Part::Tile(Tile { grid, scaled, corner, span: grid }),
                    text("</slice>"),
                ]);
            }
            parts
        }
    }
}

/// The nearest multiple of `step`, but not zero.
fn nearest(length: usize, step: usize) -> usize {
    step * (length as f64 / step as f64).round_ties_even().max(1.0) as usize
}

/// The size of the same shape with about the area of a square, in multiples of `step`.
fn fit([width, height]: [usize; 2], side: usize, step: usize) -> [usize; 2] {
    let aspect = width as f32 / height as f32;
    let height = (side as f32 / aspect.sqrt()).floor();
    [height * aspect, height].map(|length| nearest(length as usize, step))
}

/// The columns and rows of an image's slices, if it is larger than a square. They are about as many as it has such
/// squares, and as near to square as they can be.
fn slices([width, height]: [usize; 2], side: usize, most: usize) -> Option<[usize; 2]> {
    let squares = (width * height).div_ceil(side * side).min(most);
    let counts = (squares.saturating_sub(1)..=squares + 1).filter(|count| squares > 1 && (2..=most).contains(count));
    let grids =
        counts.flat_map(|count| (1..=count).filter(move |across| count % across == 0).map(move |it| [it, count / it]));
    let error = |[columns, rows]: &[usize; 2]| ((width * rows) as f64 / (height * columns) as f64).ln().abs() as f32;
    grids.min_by(|one, other| error(one).total_cmp(&error(other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_near_to_square_and_a_small_image_has_none() {
        assert_eq!(slices([448, 448], 448, 9), None);
        assert_eq!(slices([1920, 1080], 448, 9), Some([4, 2]));
        assert_eq!(slices([500, 1000], 448, 9), Some([1, 2]));
        assert_eq!(slices([4000, 3000], 448, 0), None);
        assert_eq!(fit([1920, 1080], 448, 56), [616, 336]);
    }

    #[test]
    fn no_shape_makes_a_tile_larger_than_the_plan_allows() {
        for (side, along) in [(56, 1), (112, 2), (448, 8), (980, 18)] {
            let tokens = |width| fit([width, 100], side, 56).map(|pixels| pixels / 56).iter().product::<usize>();
            assert!((1..=20_000).all(|width| tokens(width) <= strata_models::vision::most_in_a_tile(along)), "{side}");
        }
    }

    #[test]
    fn an_overview_is_spread_over_all_slices() {
        let overview = Tile { span: [6, 4], ..Tile::whole([3, 2]) };
        assert_eq!([0, 1, 2, 5].map(|token| overview.place(token)), [[0, 0], [2, 0], [5, 0], [5, 3]]);
        assert_eq!(Tile { corner: [3, 2], ..Tile::whole([3, 1]) }.place(2), [5, 2]);
    }
}
