//! Routed experts on their own, for a GPU that lacks them.

use crate::ffn::{Ffn, Form, Matrices, Network};
use crate::forecast::Starts;
use crate::product::{Group, Input, Shape, quantize};
use crate::simd::with_simd;
use crate::{Cores, Isa};
use strata_ops::Activation;
use strata_ops::exact::GROUP;
use strata_ops::experts::ExpertLayer;

/// One expert, and the rows that take it.
#[derive(Clone, Copy, Debug)]
pub struct ExpertJob<'a> {
    /// The bytes of its slot.
    pub weights: &'a [u8],
    /// Pairs of an input row and the output row for its result.
    pub rows: &'a [(usize, usize)],
}

impl<'a> ExpertJob<'a> {
    pub(crate) fn network(self, layer: &ExpertLayer) -> Network<'a> {
        Network { weights: layer.offsets.iter().map(|&offset| &self.weights[offset..]).collect(), rows: self.rows }
    }
}

pub(crate) fn shapes(layer: &ExpertLayer) -> Matrices<Shape> {
    layer.stacks.iter().map(Shape::of_each).collect()
}

/// Computes experts. It allocates only when a run is larger than all before it.
pub struct ExpertRunner {
    cores: Cores,
    ffn: Ffn,
    groups: Vec<Group>,
    quantized: Vec<bool>,
}

impl ExpertRunner {
    /// Starts `threads` threads, of which the caller of [`run`](Self::run) is one.
    ///
    /// # Panics
    /// If `isa` is not [available](Isa::available).
    pub fn new(threads: usize, isa: Isa) -> Self {
        Self::on(Cores::new(threads, isa).expect("the instruction set is available"))
    }

    /// On threads that others may have too.
    pub fn on(cores: Cores) -> Self {
        Self { cores, ffn: Ffn::default(), groups: Vec::new(), quantized: Vec::new() }
    }

    /// Its threads, for other work between runs.
    pub fn cores(&self) -> &Cores {
        &self.cores
    }

    /// Writes the unweighted `FFN(input row)` of each job's rows, [bit for bit](strata_ops::exact). Input and output
    /// rows have the model's width. Rows that no job names are neither read nor written.
    ///
    /// # Panics
    /// If a row is out of range, an output row is named twice, a job's weights are too short, or the layer's widths
    /// are not those of a [`Matrix`](strata_ops::Matrix).
    pub fn run(
        &mut self,
        layer: &ExpertLayer,
        activation: Activation,
        inputs: &[f32],
        jobs: &[ExpertJob],
        outputs: &mut [f32],
    ) {
        let (shapes, width) = (shapes(layer), layer.stacks[0].tensor.columns());
        self.groups.resize(self.groups.len().max(inputs.len() / GROUP), Group::default());
        self.quantized.clear();
        self.quantized.resize(inputs.len() / width, false);
        for &(row, _) in jobs.iter().flat_map(|job| job.rows) {
            if !std::mem::replace(&mut self.quantized[row], true) {
                let (values, groups) = (&inputs[row * width..][..width], &mut self.groups[row * width / GROUP..]);
                with_simd!(self.cores.isa, |s| quantize(s, values, groups));
            }
        }
        let input = Input { values: inputs, groups: &self.groups, width };
        let _turn = self.cores.turn();
        self.ffn.run(
            &self.cores,
            Form { shapes, activation, then: Starts::NONE },
            input,
            jobs.len(),
            |index| jobs[index].network(layer),
            outputs,
        );
    }
}
