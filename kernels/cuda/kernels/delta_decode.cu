// Decode: the convolution, the delta rule and the gated norm, for one value head of one segment. The block keeps
// the state in its registers. A segment's own rows are only logged, and the next segment brings
// the state up to date from that log.
//
// Storing a state takes a third of this kernel's time. So where SMs are idle, a second layer of blocks along z does it
// for the next delta rule of the step, whose own kernel then finds its state current.
//
// As delta.cuh.
#include "delta.cuh"

constexpr int THREADS = 4 * HEAD;

struct Args {
    Rows rows;
    Delta delta;
    int is_current;
    Memory next;
};

KERNEL(THREADS, 1) delta_decode(const Args args) {
    __shared__ Packed<float, HEAD> inputs[MAX_WINDOW][3], results[MAX_WINDOW]; // inputs: q, k and v
    __shared__ Packed<float, DECAYS> decays[MAX_WINDOW];
    __shared__ float strengths[MAX_WINDOW][SECTIONS];
    __shared__ Logged earlier[MAX_WINDOW];
    release_next_kernel();
    const Delta& op = args.delta;
    const Segment segment = args.rows.batch ? args.rows.batch->segments[blockIdx.y] : args.rows.chunk;
    const Memory memory = blockIdx.z ? args.next : op.memory;
    State& state = memory.state(segment.slot);
    const int head = blockIdx.x, value = StateRows::first_value(warp_id()), section = StateRows::section_of(value);

    StateRows own = {};
    if (segment.position > 0) own.load(state.matrix[head] + value);
    const bool updates = blockIdx.z || !args.is_current;
    const int replayed = updates ? segment.held + segment.replay : 0;
    NO_UNROLL for (int i = 0; i < replayed && threadIdx.x < sizeof(Logged) / 16; i++) {
        const uint4* from = reinterpret_cast<const uint4*>(&memory.logged(segment.slot, head, i, segment.held));
        copy_async(reinterpret_cast<uint4*>(earlier + i) + threadIdx.x, from + threadIdx.x);
    }
    commit_copies();
    const auto update = [&] {
        NO_UNROLL for (int i = 0; i < replayed; i++) {
            float delta[2];
            load_values(delta, earlier[i].delta + value);
            own.fade(earlier[i].decay + section);
            own.learn(earlier[i].key, delta);
        }
        own.store(state.matrix[head] + value);
    };
    if (blockIdx.z) return wait_copies<0>(), __syncthreads(), update();

    // Three quarters of the threads take a channel each.
    const int part = threadIdx.x / HEAD, column = threadIdx.x % HEAD;
    const int channel = (part * KEY_HEADS + (part == 2 ? head : key_of(head))) * HEAD + column;
    float taps[TAPS], bias, window[TAPS - 1], weight[4];
    if (part < 3) {
        load_values(taps, op.taps(channel)), bias = op.conv_bias(channel);
        UNROLL for (int i = 0; i < TAPS - 1; i++) {
            const int position = segment.position - (TAPS - 1) + i;
            window[i] = position < 0 ? 0 : state.history[position % HISTORY][channel];
        }
    }
    const int decay_index = head * DECAYS + column % DECAYS;
    const float a = op.a_of(decay_index), dt_bias = op.dt_bias[decay_index], skip = op.skip(head * SECTIONS + section);
    const auto decay_of = [&](int i) { return op.decay(segment.first_row + i, decay_index, a, dt_bias); };
    op.load_norm(weight);
    await_earlier_kernels();

    float gate[4];
    if (warp_id() < segment.rows) load_values(gate, op.gates(segment.first_row + warp_id(), head) + 4 * lane_id());
    if (part < 3) {
        float x[MAX_WINDOW];
        UNROLL for (int i = 0; i < MAX_WINDOW; i++) {
            if (i < segment.rows) x[i] = *op.input(segment.first_row + i, channel);
        }
        UNROLL for (int i = 0; i < MAX_WINDOW; i++) {
            if (i >= segment.rows) break;
            inputs[i][part].items[column] = convolve(window, taps, bias, x[i]);
            if (part == 2 || is_first(head)) state.history[(segment.position + i) % HISTORY][channel] = x[i];
        }
    } else if (column < SECTIONS * segment.rows) {
        const int i = column / SECTIONS, at = column % SECTIONS;
        strengths[i][at] = op.strength(segment.first_row + i, head * SECTIONS + at, dt_bias);
        if (!BY_KEY) decays[i].items[at] = decay_of(i);
    }
    // Each quarter takes two rows, so that the loads of a window are on their way together.
    UNROLL for (int turn = 0; BY_KEY && turn < MAX_WINDOW / 4; turn++) {
        const int i = 4 * turn + 3 - part;
        if (i < segment.rows) decays[i].items[column % DECAYS] = decay_of(i);
    }
    wait_copies<0>();
    __syncthreads();
    if (!MAMBA && warp_id() < 2 * segment.rows) {
        float *vector = inputs[warp_id() / 2][warp_id() % 2].items + 4 * lane_id(), x[4];
        load_values(x, vector);
        op.make_unit(x);
        store_values(vector, x);
    }
    __syncthreads();
    if (updates) update();

    NO_UNROLL for (int i = 0; i < segment.rows; i++) {
        const float *key = inputs[i][1].items, *decay = decays[i].items;
        float delta[2], result[2];
        own.advance(delta, decay + section, key, inputs[i][2].items + value, strengths[i][section]);
        own.share_of_dot(result, inputs[i][0].items);
        UNROLL for (int n = 0; n < 2; n++)
            result[n] = quads_sum(result[n]);
        if (quad_id() < 2) {
            const int n = quad_id(), at = value + n;
            Logged& logged = memory.logged(segment.slot, head, i, segment.firm);
            const float read = n ? result[1] : result[0];
            results[i].items[at] = MAMBA ? fmaf(skip, inputs[i][2].items[at], read) : read;
            logged.key[at] = key[at];
            logged.delta[at] = n ? delta[1] : delta[0];
            if (at < DECAYS) logged.decay[at % DECAYS] = decay[at % DECAYS];
        }
    }
    __syncthreads();
    if (warp_id() >= segment.rows) return;
    float x[4];
    load_values(x, results[warp_id()].items + 4 * lane_id());
    op.finish(segment.first_row + warp_id(), head, x, gate, weight);
}
