//! The gated delta rule, and Mamba-2.
//!
//! The columns of a state evolve apart, so it is stored in strips of sixteen, and a strip stays in the first cache
//! while many rows pass over it. Prompts and decode share the arithmetic. The kernels are generic over `D`, the
//! number of decays that a head has: one, one for each key, or [`MAMBA`].

use super::{Pass, Piece};
use crate::delta_state::{HISTORY, head_len, log_row};
use crate::math::{self, Rms, add_scaled, dot, exp, gated, lines, lines_mut, rms_norm, scale};
use crate::memory::{Parts, Region};
use crate::prefetch::prefetch;
use crate::sequences::Sequences;
use crate::simd::{Floats, Line, Simd, WIDTH, opaque, with_simd};
use strata_ops::{
    DELTA_HEAD, DELTA_TAPS, Decay, Decays, DeltaRule, Gate, HeadOrder, Program, Result, Segment, StateSpec, Update,
    exact,
};

const STRIPS: usize = DELTA_HEAD / WIDTH;

/// The decays of a head of Mamba-2, the only rule whose halves decay apart.
const MAMBA: usize = Decays::ByHalf.count();

/// Rows that pass over one strip before the next strip takes them.
const BLOCK: usize = 32;

type Head = [f32; DELTA_HEAD];

/// Sixteen values for each key.
type Strip = [Line; DELTA_HEAD];

pub struct Delta {
    /// The convolution's results: all rows of one head of channels, then of the next.
    mixed: Region<f32>,
}

fn mixed_len(program: &Program, rows: usize) -> usize {
    rows * program.states.iter().map(StateSpec::channels).max().unwrap_or(0)
}

/// Where heads lie in the operation's buffers.
#[derive(Clone, Copy)]
struct Heads {
    spec: StateSpec,
    order: HeadOrder,
}

impl Heads {
    /// The value heads of a key head.
    fn group(self) -> usize {
        self.spec.value_heads / self.spec.key_heads
    }

    fn key_of(self, head: usize) -> usize {
        if self.order == HeadOrder::Tiled { head % self.spec.key_heads } else { head / self.group() }
    }

    /// Where a value head's beta and alpha are, and how many there are in a row.
    fn rates(self, head: usize) -> [usize; 3] {
        let (heads, before) = (self.spec.value_heads, head / self.group() * self.group());
        match self.order {
            _ if self.spec.decays == Decays::ByHalf => [head, head, heads],
            HeadOrder::Tiled => [head, head, heads],
            _ => [head + before, head + before + self.group(), 2 * heads],
        }
    }

    /// Where a head is in a joined buffer, if queries, keys, values and `z` are counted in turn, and how many it has.
    fn joined(self, head: usize) -> [usize; 2] {
        let (StateSpec { key_heads, value_heads, .. }, group) = (self.spec, self.group());
        let (key, within) = match head.checked_sub(2 * key_heads) {
            None => (head % key_heads, head / key_heads),
            Some(head) => (head % value_heads / group, 2 + head / value_heads * group + head % group),
        };
        [key * (2 + 2 * group) + within, 2 * (key_heads + value_heads)]
    }
}

impl Delta {
    pub fn bytes(program: &Program, rows: usize) -> usize {
        mixed_len(program, rows) * size_of::<f32>()
    }

    pub fn new(program: &Program, rows: usize) -> Result<Self> {
        Ok(Self { mixed: Region::new(mixed_len(program, rows))? })
    }

    /// Gives the bytes of state that it read and wrote.
    pub fn run(&mut self, pass: &Pass, op: &DeltaRule, sequences: &mut Sequences) -> usize {
        let spec = pass.program[op.state];
        for piece in pass.pieces {
            let (heads, history) =
                sequences.state(piece.segment.slot, op.state).split_at_mut(spec.value_heads * head_len(&spec));
            self.convolve(pass, op, piece, history);
            match spec.decays {
                Decays::ByHead => self.recur::<1>(pass, op, piece, heads),
                Decays::ByHalf => self.recur::<MAMBA>(pass, op, piece, heads),
                Decays::ByKey => self.recur::<DELTA_HEAD>(pass, op, piece, heads),
            }
        }
        2 * pass.pieces.len() * spec.value_heads * size_of::<[Strip; STRIPS]>()
    }

    fn convolve(&mut self, pass: &Pass, op: &DeltaRule, piece: &Piece, history: &mut [f32]) {
        let (spec, isa, Segment { position, rows, .. }) = (pass.program[op.state], pass.cores.isa, piece.segment);
        let buffers: Vec<_> = op.qkv.iter().map(|buffer| pass.read_piece(*buffer, piece)).collect();
        let sources = buffers.iter().zip(&op.conv).map(|(values, taps)| [values, pass.weights.vector(taps)]);
        let sources: Vec<[&[Head]; 2]> = sources.map(|source| source.map(|values| values.as_chunks().0)).collect();
        let (eps, biases) = match &op.update {
            Update::Delta { eps, .. } => (Some(*eps), &[][..]),
            Update::Mamba { conv_bias, .. } => (None, &conv_bias[..]),
        };
        let biases: Vec<&[Head]> = biases.iter().map(|bias| pass.weights.vector(bias).as_chunks().0).collect();
        let (mixed, history) = (Parts::new(self.mixed.as_chunks_mut().0), Parts::new(history.as_chunks_mut().0));
        pass.cores.pool.run(spec.channels() / DELTA_HEAD, &|task| {
            // SAFETY: each task has its own head.
            let (mixed, history): (&mut [Head], &mut [Head]) =
                unsafe { (mixed.take(task * rows, rows), history.take(task * HISTORY, HISTORY)) };
            let (mut source, mut head) = (0, task);
            while let Some(later) = head.checked_sub(sources[source][1].len() / DELTA_TAPS) {
                (source, head) = (source + 1, later);
            }
            let [qkv, taps] = sources[source];
            let heads = taps.len() / DELTA_TAPS;
            let earlier = |back| position.checked_sub(back).map_or(&[0.0; DELTA_HEAD], |at| &history[at % HISTORY]);
            let mut window: [&Head; DELTA_TAPS] = std::array::from_fn(|tap| earlier(DELTA_TAPS - tap));
            let taps: [&Head; DELTA_TAPS] = std::array::from_fn(|tap| &taps[tap * heads + head]);
            let bias = biases.get(source).map_or(&[0.0; DELTA_HEAD], |biases| &biases[head]);
            let [head, heads] = match op.order {
                HeadOrder::Joined => Heads { spec, order: op.order }.joined(head),
                _ => [head, heads],
            };
            with_simd!(isa, |s| for (row, out) in mixed.iter_mut().enumerate() {
                window = [window[1], window[2], window[3], &qkv[row * heads + head]];
                prefetch(qkv.as_ptr().wrapping_add((row + 4) * heads + head).cast(), STRIPS);
                for (index, out) in lines_mut(out).iter_mut().enumerate() {
                    let mut sum = s.load(&lines(bias)[index]);
                    for (tap, values) in taps.iter().zip(window) {
                        sum = s.load(&lines(*tap)[index]).mul_add(s.load(&lines(values)[index]), sum);
                    }
                    gated(s, sum, sum).store(out);
                }
                if let Some(eps) = eps.filter(|_| task < 2 * spec.key_heads) {
                    let factor = 1.0 / (dot(s, out, out) + eps).sqrt();
                    scale(s, out, factor);
                }
            });
            for row in rows.saturating_sub(HISTORY)..rows {
                history[(position + row) % HISTORY] = qkv[row * heads + head];
            }
        });
    }

    fn recur<const D: usize>(&self, pass: &Pass, op: &DeltaRule, piece: &Piece, states: &mut [f32]) {
        let spec @ StateSpec { key_heads, value_heads, .. } = pass.program[op.state];
        let (isa, rows, width) = (pass.cores.isa, piece.segment.rows, value_heads * DELTA_HEAD);
        let [a, dt_bias] = [&op.a, &op.dt_bias].map(|tensor| pass.weights.vector(tensor));
        let (norm, skip) = match &op.update {
            Update::Delta { norm, .. } => (Some(pass.weights.norm(norm)), &[][..]),
            Update::Mamba { skip, .. } => (None, pass.weights.vector(skip)),
        };
        let [z, alpha, beta] =
            [op.z, op.alpha, op.beta().unwrap_or(op.alpha)].map(|buffer| pass.read_piece(buffer, piece));
        let (z, alpha, beta, mut out) = (&*z, &*alpha, &*beta, pass.write(op.out));
        let (out, states) = (Parts::new(&mut out[piece.values(width)]), Parts::new(states));
        let heads = Heads { spec, order: op.order };
        let mixed = self.mixed.as_chunks::<DELTA_HEAD>().0;
        pass.cores.pool.run(value_heads, &|head| {
            // SAFETY: each task has its own head.
            let (state, log) =
                unsafe { states.take(head * head_len(&spec), head_len(&spec)) }.split_at_mut(DELTA_HEAD * DELTA_HEAD);
            if piece.segment.position == 0 {
                state.fill(0.0);
            }
            let (key, [beta_at, alpha_at, rates]) = (heads.key_of(head), heads.rates(head));
            let [z_at, z_heads] = match op.order {
                HeadOrder::Joined => heads.joined(2 * key_heads + value_heads + head),
                _ => [head, value_heads],
            };
            let strips = lines_mut(state).as_chunks_mut().0;
            let (mut steps, mut outputs) = ([Step::<D>::NONE; BLOCK], [[0.0; DELTA_HEAD]; BLOCK]);
            with_simd!(isa, |s| {
                replay::<_, D>(s, strips, &log[..piece.replay * log_row(D)]);
                for first in (0..rows).step_by(BLOCK) {
                    let steps = &mut steps[..BLOCK.min(rows - first)];
                    for (row, step) in (first..).zip(&mut *steps) {
                        step.query = &mixed[key * rows + row];
                        step.key = &mixed[(key_heads + key) * rows + row];
                        step.value = &mixed[(2 * key_heads + head) * rows + row];
                        if D != MAMBA {
                            step.strengths = [exact::sigmoid(beta[row * rates + beta_at]); 2];
                        }
                        let (alpha, bias) = (&alpha[(row * rates + alpha_at) * D..], &dt_bias[head * D..]);
                        step.set_decays(s, op.decay, &a[if D == MAMBA { D * head } else { head }..], alpha, bias);
                    }
                    // Only a decode window has tentative rows, and it fits one block.
                    advance_head(s, strips, steps, piece.segment.tentative, &mut outputs, log);
                    for ((row, output), step) in (first..).zip(&mut outputs).zip(&*steps) {
                        let halves = output.chunks_mut(DELTA_HEAD / 2).zip(step.value.chunks(DELTA_HEAD / 2));
                        for ((output, value), &skip) in halves.zip(skip.iter().skip(MAMBA * head)) {
                            add_scaled(s, output, skip, value);
                        }
                        let (at, z) = (row * width + head * DELTA_HEAD, &z[(row * z_heads + z_at) * DELTA_HEAD..]);
                        // SAFETY: each task has its own head.
                        finish(s, output, norm, op.gate, z, unsafe { out.take(at, DELTA_HEAD) });
                    }
                }
            });
        });
    }
}

/// One row, as one value head sees it.
#[derive(Clone, Copy)]
struct Step<'a, const D: usize> {
    query: &'a Head,
    key: &'a Head,
    value: &'a Head,
    decays: [f32; D],
    /// `decays ∘ key`, if each key has a decay.
    decayed_key: [f32; D],
    /// How strongly each half of the values is learned.
    strengths: [f32; 2],
}

impl<const D: usize> Step<'_, D> {
    const NONE: Self = {
        let zeros = &[0.0; DELTA_HEAD];
        Self { query: zeros, key: zeros, value: zeros, decays: [0.0; D], decayed_key: [0.0; D], strengths: [0.0; 2] }
    };

    /// It must have its key.
    #[inline(always)]
    fn set_decays<S: Simd>(&mut self, s: S, decay: Decay, a: &[f32], alpha: &[f32], bias: &[f32]) {
        for at in 0..D % WIDTH {
            let x = alpha[at] + bias[at];
            let softplus = if x > 20.0 { x } else { x.exp().ln_1p() };
            if D == MAMBA {
                self.strengths[at] = softplus;
            }
            self.decays[at] = exact::exp(match decay {
                Decay::Softplus => a[at] * softplus,
                Decay::Bounded { floor } => floor * exact::sigmoid(-a[at] * x),
            });
        }
        let a = a[0];
        for at in 0..D / WIDTH {
            let x = s.load(&lines(alpha)[at]) + s.load(&lines(bias)[at]);
            let logarithm = match decay {
                Decay::Softplus => s.splat(a) * math::softplus(s, x),
                Decay::Bounded { floor } => gated(s, s.splat(floor), s.splat(-a) * x),
            };
            let decays = exp(s, logarithm);
            decays.store(&mut lines_mut(&mut self.decays)[at]);
            (decays * s.load(&lines(self.key)[at])).store(&mut lines_mut(&mut self.decayed_key)[at]);
        }
    }

    /// The decayed state recalls `factor · Sᵀ probe`, where `S` is the state before. Gives the probe and the factor.
    #[inline(always)]
    fn probe(&self) -> (&Head, f32) {
        self.decayed_key.first_chunk().map_or((self.key, self.decays[0]), |probe| (probe, 1.0))
    }
}

/// Which of a head's decays a key has in a strip.
#[inline(always)]
const fn decay_of<const D: usize>(strip: usize, key: usize) -> usize {
    if D == DELTA_HEAD { key } else { strip * D / STRIPS }
}

/// `S = decay · S + k δᵀ`, for one key of a strip.
#[inline(always)]
fn update<S: Simd>(s: S, line: &mut Line, decay: f32, key: f32, delta: S::F) -> S::F {
    let updated = s.load(line).mul_add(s.splat(decay), s.splat(key) * delta);
    updated.store(line);
    updated
}

#[inline(always)]
fn replay<S: Simd, const D: usize>(s: S, strips: &mut [Strip], log: &[f32]) {
    for (index, strip) in strips.iter_mut().enumerate() {
        for row in log.chunks_exact(log_row(D)) {
            let (delta, decays) = (s.load(&lines(row)[STRIPS + index]), &row[2 * DELTA_HEAD..][..D]);
            for (at, (line, &key)) in strip.iter_mut().zip(row).enumerate() {
                update(s, line, decays[decay_of::<D>(index, at)], key, delta);
            }
        }
    }
}

/// Takes a state through the firm steps, and a copy of it through the tentative ones, which are logged.
#[inline(always)]
fn advance_head<S: Simd, const D: usize>(
    s: S,
    strips: &mut [Strip],
    steps: &[Step<D>],
    tentative: usize,
    outputs: &mut [Head],
    log: &mut [f32],
) {
    let firm = steps.len() - tentative;
    for (step, row) in steps[firm..].iter().zip(log.chunks_exact_mut(log_row(D))) {
        row[..DELTA_HEAD].copy_from_slice(step.key);
        row[2 * DELTA_HEAD..][..D].copy_from_slice(&step.decays);
    }
    for (index, mut strip) in strips.iter_mut().enumerate() {
        let mut copy;
        let mut recalled = recall(s, strip, steps[0].probe().0);
        for (row, step) in steps[..firm].iter().enumerate() {
            (recalled, _) = advance(s, strip, index, step, steps.get(row + 1), recalled, &mut outputs[row]);
        }
        if tentative > 0 {
            copy = *strip;
            strip = &mut copy;
        }
        for (row, logged) in (firm..steps.len()).zip(log.chunks_exact_mut(log_row(D))) {
            let delta;
            (recalled, delta) = advance(s, strip, index, &steps[row], steps.get(row + 1), recalled, &mut outputs[row]);
            delta.store(&mut lines_mut(logged)[STRIPS + index]);
        }
    }
}

/// `Sᵀ probe`, summed as [`advance`] sums it: even and odd keys apart.
#[inline(always)]
fn recall<S: Simd>(s: S, strip: &Strip, probe: &Head) -> S::F {
    let mut sums = [s.splat(0.0); 2];
    for (lines, keys) in strip.as_chunks::<2>().0.iter().zip(probe.as_chunks::<2>().0) {
        prefetch(lines.as_ptr().wrapping_add(DELTA_HEAD).cast(), 2);
        for parity in 0..2 {
            sums[parity] = s.load(&lines[parity]).mul_add(s.splat(keys[parity]), sums[parity]);
        }
    }
    sums[0] + sums[1]
}

/// Takes one step, given `Sᵀ probe`, and writes `Sᵀq`. Gives the next step's `Sᵀ probe`, from the same pass, and `δ`.
#[inline(always)]
fn advance<S: Simd, const D: usize>(
    s: S,
    strip: &mut Strip,
    index: usize,
    step: &Step<D>,
    next: Option<&Step<D>>,
    recalled: S::F,
    output: &mut Head,
) -> (S::F, S::F) {
    let Step { query, key, value, strengths, .. } = *step;
    let ((_, factor), (next_probe, _)) = (step.probe(), next.unwrap_or(step).probe());
    let given = s.load(&lines(value)[index]);
    let delta =
        s.splat(strengths[2 * index / STRIPS]) * if D == MAMBA { given } else { given - s.splat(factor) * recalled };
    let (mut read, mut recalled) = ([s.splat(0.0); 2], [s.splat(0.0); 2]);
    let (decays, [keys, queries, probes]) = (&step.decays, [key, query, next_probe].map(|head| lines(head)));
    for (run, strip) in strip.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
        // SAFETY: they stay the same references.
        let [key, query, probe] = [keys, queries, probes].map(|lines| unsafe { &*opaque(&lines[run]) });
        for pair in 0..WIDTH / 2 {
            for parity in 0..2 {
                let at = 2 * pair + parity;
                let line = update(s, &mut strip[at], decays[decay_of::<D>(index, run * WIDTH + at)], key[at], delta);
                read[parity] = line.mul_add(s.splat(query[at]), read[parity]);
                if D != MAMBA {
                    recalled[parity] = line.mul_add(s.splat(probe[at]), recalled[parity]);
                }
            }
        }
    }
    (read[0] + read[1]).store(&mut lines_mut(output)[index]);
    (recalled[0] + recalled[1], delta)
}

/// `out = rms(output / sqrt(128), norm) ∘ gate(z)`, or without a norm `output ∘ gate(z)`.
#[inline(always)]
fn finish<S: Simd>(s: S, output: &mut Head, norm: Option<Rms>, gate: Gate, z: &[f32], out: &mut [f32]) {
    if let Some(norm) = norm {
        scale(s, output, (DELTA_HEAD as f32).sqrt().recip());
        rms_norm(s, output, norm, out);
    } else {
        out.copy_from_slice(output);
    }
    for (out, z) in lines_mut(out).iter_mut().zip(lines(z)) {
        let numerator = if gate == Gate::Silu { s.load(z) } else { s.splat(1.0) };
        (s.load(out) * gated(s, numerator, s.load(z))).store(out);
    }
}
