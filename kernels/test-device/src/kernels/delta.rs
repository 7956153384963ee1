//! The gated delta rule, with one decay for a head. A state lies as the CUDA kernels have it.

use super::call::{Call, dot, rms};
use strata_gpu::Address;
use strata_gpu::kernel::args::{Delta, DeltaDecode, DeltaMemory, DeltaWalk, Segment};
use strata_ops::{DELTA_HEAD as HEAD, DELTA_TAPS as TAPS, MAX_WINDOW, exact};

const HISTORY: usize = MAX_WINDOW + TAPS - 1;

/// A row's effect on one head: its key, its `δ`, and its decay.
type Logged = [f32; 2 * HEAD + 4];

fn update(state: &mut [f32], logged: &Logged) {
    for (row, delta) in state.chunks_mut(HEAD).zip(&logged[HEAD..]) {
        row.iter_mut().zip(logged).for_each(|(value, key)| *value = *value * logged[2 * HEAD] + key * delta);
    }
}

/// The convolution's result for each row of a segment. It keeps their inputs.
fn convolve(call: &Call, op: &Delta, segment: Segment, history: Address, channels: usize) -> Vec<Vec<f32>> {
    assert!(op.qkv.len() == 1, "the test device has no rule whose inputs come apart");
    let (taps, at) = (call.memory.read::<f32>(op.conv[0], TAPS * channels), |position| {
        history + 4 * (position % HISTORY) * channels
    });
    let results = (0..segment.rows).map(|row| {
        let position = segment.position + row;
        call.memory.write(at(position), &call.memory.row(op.qkv[0], segment.first_row + row, channels));
        let mut sums = vec![0.0; channels];
        for (tap, earlier) in (0..TAPS).filter_map(|tap| Some((tap, (position + tap).checked_sub(TAPS - 1)?))) {
            let inputs = call.memory.read::<f32>(at(earlier), channels);
            sums.iter_mut().enumerate().for_each(|(channel, sum)| *sum += taps[TAPS * channel + tap] * inputs[channel]);
        }
        sums.into_iter().map(|sum| exact::swiglu(sum, 1.0)).collect()
    });
    results.collect()
}

/// Where one sequence's state lies.
struct Places {
    matrices: Address,
    held: Address,
    heads: usize,
    channels: usize,
}

impl Places {
    fn new(call: &Call, memory: DeltaMemory, segment: Segment) -> Self {
        let (slot, heads) = (segment.slot * memory.slot_bytes as usize, call.int("VALUE_HEADS"));
        Self {
            matrices: memory.states + slot,
            held: memory.held + slot,
            heads,
            channels: (2 * call.int("KEY_HEADS") + heads) * HEAD,
        }
    }

    fn matrix(&self, head: usize) -> Address {
        self.matrices + 4 * head * HEAD * HEAD
    }

    fn history(&self) -> Address {
        self.matrix(self.heads)
    }

    fn log(&self, head: usize, row: usize, firm: usize) -> Address {
        match row.checked_sub(firm) {
            None => self.held + (head * MAX_WINDOW + row) * size_of::<Logged>(),
            Some(row) => {
                self.history() + 4 * HISTORY * self.channels + (head * (MAX_WINDOW - 1) + row) * size_of::<Logged>()
            }
        }
    }
}

/// Brings a state up to the start of a segment.
fn catch_up(call: &Call, memory: DeltaMemory, segment: Segment) {
    let places = Places::new(call, memory, segment);
    for head in 0..places.heads {
        let matrix = places.matrix(head);
        let mut state =
            if segment.position == 0 { vec![0.0; HEAD * HEAD] } else { call.memory.read(matrix, HEAD * HEAD) };
        (0..segment.held + segment.replay)
            .for_each(|row| update(&mut state, &call.memory.get(places.log(head, row, segment.held))));
        call.memory.write(matrix, &state);
    }
}

/// A decode batch `logs` its rows, and leaves the state as it was before them.
fn run(call: &Call, op: &Delta, segment: Segment, logs: bool) {
    let (memory, key_heads) = (call.memory, call.int("KEY_HEADS"));
    let places @ Places { heads, .. } = Places::new(call, op.memory, segment);
    let inputs = convolve(call, op, segment, places.history(), places.channels);
    for head in 0..heads {
        let matrix = places.matrix(head);
        let mut state = memory.read(matrix, HEAD * HEAD);
        for (index, inputs) in inputs.iter().enumerate() {
            let row = segment.first_row + index;
            let [query, key] = [0, key_heads].map(|first| {
                let x = &inputs[(first + head % key_heads) * HEAD..][..HEAD];
                let factor = 1.0 / (dot(x, x) + op.eps).sqrt();
                x.iter().map(|x| x * factor).collect::<Vec<_>>()
            });
            let [alpha, beta] = [op.alpha, op.beta].map(|from| memory.row(from, row, heads)[head]);
            let [a, bias] = [op.a, op.dt_bias].map(|from| memory.get::<f32>(from + 4 * head));
            let log_decay = call
                .optional::<f32>("FLOOR")
                .map_or(a * exact::softplus(alpha + bias), |floor| floor * exact::sigmoid(-a * (alpha + bias)));
            let mut logged: Logged = [log_decay.exp(); _];
            logged[..HEAD].copy_from_slice(&key);
            for (value, known) in state.chunks(HEAD).enumerate() {
                let given = inputs[(2 * key_heads + head) * HEAD + value];
                logged[HEAD + value] = exact::sigmoid(beta) * (given - logged[2 * HEAD] * dot(known, &key));
            }
            update(&mut state, &logged);
            if logs {
                memory.write(places.log(head, index, segment.firm), &logged);
            }
            let result: Vec<_> = state.chunks(HEAD).map(|known| dot(known, &query) / (HEAD as f32).sqrt()).collect();
            let gate =
                |z: f32| if call.get::<&str>("GATE") == "silu" { exact::swiglu(z, 1.0) } else { exact::sigmoid(z) };
            let gated = rms(&result, memory.vector(op.norm, HEAD), op.norm_eps).into_iter().zip(memory.row(
                op.z,
                row * heads + head,
                HEAD,
            ));
            call.store(
                op.out,
                [row, heads * HEAD, head * HEAD],
                &gated.map(|(value, z)| value * gate(z)).collect::<Vec<_>>(),
            );
        }
        if !logs {
            memory.write(matrix, &state);
        }
    }
}

pub fn decode(call: &Call, DeltaDecode { rows, delta, is_current, next }: &DeltaDecode) {
    let [_, segments, layers] = call.launch.grid;
    for index in 0..segments {
        let segment = if rows.batch == Address::NULL { rows.chunk } else { call.segment(rows.batch, index) };
        if !is_current {
            catch_up(call, delta.memory, segment);
        }
        if layers > 1 {
            catch_up(call, *next, segment);
        }
        run(call, delta, segment, true);
    }
}

pub fn walk(call: &Call, args: &DeltaWalk) {
    catch_up(call, args.delta.memory, args.segment);
    run(call, &args.delta, args.segment, false);
}
