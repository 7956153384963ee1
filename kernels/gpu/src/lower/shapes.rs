//! What the products of both kinds of batch are described by.

use crate::kernel::Constants;
use crate::layout::View;

/// What becomes of a product, times a scale.
#[derive(Clone, Copy)]
pub enum Write {
    /// Only a head has the scale and the cap.
    Set {
        scale: f32,
        cap: Option<f32>,
    },
    Add(f32),
}

impl Write {
    pub const PLAIN: Self = Self::Set { scale: 1.0, cap: None };

    pub fn adds(self) -> bool {
        matches!(self, Self::Add(_))
    }

    pub fn scale(self) -> f32 {
        let (Self::Set { scale, .. } | Self::Add(scale)) = self;
        scale
    }
}

/// How a product is cut into groups, each with blocks of its own.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    /// The columns of a whole tile.
    pub pitch: usize,
    /// From one group's weights to the next, in columns of a tile.
    pub step: usize,
}

impl Groups {
    /// A product that is not cut.
    pub fn whole(input: View) -> Self {
        Self { count: 1, pitch: input.width, step: 0 }
    }

    pub fn constants(self) -> Constants {
        Constants::new().with("GROUP_COUNT", self.count).with("PITCH", self.pitch).with("GROUP_STEP", self.step)
    }
}
