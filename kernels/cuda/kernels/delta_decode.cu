// Decode: the convolution, the delta rule and the gated norm, for one value head of one segment. A quad of threads
// keeps one value's row of the state in registers. A segment's own rows are only logged, and the next segment brings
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

// Thread t of a quad has keys 16i + 4t to 16i + 4t + 3.
struct StateRow {
    float s[HEAD / 16][4];

    static DEVICE int key_at(int i) { return 16 * i + 4 * in_quad(); }

    DEVICE float dot(const float* vector) const {
        float sums[4] = {}, x[4];
        UNROLL for (int i = 0; i < HEAD / 16; i++) {
            load_values(x, vector + key_at(i));
            UNROLL for (int j = 0; j < 4; j++)
                sums[j] = fmaf(s[i][j], x[j], sums[j]);
        }
        return lanes_sum<4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // The same for the state as it will be once it has decayed.
    DEVICE float decayed_dot(const float* decays, const float* vector) const {
        StateRow decayed = *this;
        float x[4];
        UNROLL for (int i = 0; i < HEAD / 16; i++) {
            load_values(x, decays + key_at(i));
            UNROLL for (int j = 0; j < 4; j++)
                decayed.s[i][j] *= x[j];
        }
        return decayed.dot(vector);
    }

    DEVICE void update(const float* decays, const float* key, float delta) {
        float x[4], decay[4] = {*decays, *decays, *decays, *decays};
        UNROLL for (int i = 0; i < HEAD / 16; i++) {
            load_values(x, key + key_at(i));
            if (BY_KEY) load_values(decay, decays + key_at(i));
            UNROLL for (int j = 0; j < 4; j++)
                s[i][j] = fmaf(x[j], delta, s[i][j] * decay[j]);
        }
    }

    DEVICE void store(float* row) const {
        UNROLL for (int i = 0; i < HEAD / 16; i++)
            store_values(row + key_at(i), s[i]);
    }
};

KERNEL(THREADS, 1) delta_decode(const Args args) {
    __shared__ Packed<float, HEAD> inputs[MAX_WINDOW][3], results[MAX_WINDOW]; // inputs: q, k and v
    __shared__ Packed<float, DECAYS> decays[MAX_WINDOW];
    __shared__ float strengths[MAX_WINDOW];
    __shared__ Logged earlier[MAX_WINDOW];
    release_next_kernel();
    const Delta& op = args.delta;
    const Segment segment = args.rows.batch ? args.rows.batch->segments[blockIdx.y] : args.rows.chunk;
    const Memory memory = blockIdx.z ? args.next : op.memory;
    State& state = memory.state(segment.slot);
    const int head = blockIdx.x, value = threadIdx.x / 4;

    StateRow row = {};
    if (segment.position > 0) {
        UNROLL for (int i = 0; i < HEAD / 16; i++)
            load_values(row.s[i], state.matrix[head][value] + StateRow::key_at(i));
    }
    const bool updates = blockIdx.z || !args.is_current;
    const int replayed = updates ? segment.held + segment.replay : 0;
    NO_UNROLL for (int i = 0; i < replayed && threadIdx.x < sizeof(Logged) / 16; i++) {
        const uint4* from = reinterpret_cast<const uint4*>(&memory.logged(segment.slot, head, i, segment.held));
        copy_async(reinterpret_cast<uint4*>(earlier + i) + threadIdx.x, from + threadIdx.x);
    }
    commit_copies();
    const auto update = [&] {
        NO_UNROLL for (int i = 0; i < replayed; i++)
            row.update(earlier[i].decay, earlier[i].key, earlier[i].delta[value]);
        row.store(state.matrix[head][value]);
    };
    if (blockIdx.z) return wait_copies<0>(), __syncthreads(), update();

    // Three quarters of the threads take a channel each.
    const int part = threadIdx.x / HEAD, column = threadIdx.x % HEAD;
    const int channel = (part * KEY_HEADS + (part == 2 ? head : head % KEY_HEADS)) * HEAD + column;
    float taps[TAPS], window[TAPS - 1], weight[4];
    if (part < 3) {
        load_values(taps, op.taps(channel));
        UNROLL for (int i = 0; i < TAPS - 1; i++) {
            const int position = segment.position - (TAPS - 1) + i;
            window[i] = position < 0 ? 0 : state.history[position % HISTORY][channel];
        }
    }
    const int decay_index = BY_KEY ? head * HEAD + column : head;
    const float a = op.a[head], dt_bias = op.dt_bias[decay_index];
    const auto decay_of = [&](int i) { return expf(op.log_decay(segment.first_row + i, decay_index, a, dt_bias)); };
    load_values(weight, op.norm + 4 * lane_id());
    await_earlier_kernels();

    float gate[4];
    if (warp_id() < segment.rows)
        load_values(gate, op.z + ((segment.first_row + warp_id()) * VALUE_HEADS + head) * HEAD + 4 * lane_id());
    if (part < 3) {
        float x[MAX_WINDOW];
        UNROLL for (int i = 0; i < MAX_WINDOW; i++) {
            if (i < segment.rows) x[i] = *op.input(segment.first_row + i, channel);
        }
        UNROLL for (int i = 0; i < MAX_WINDOW; i++) {
            if (i >= segment.rows) break;
            inputs[i][part].items[column] = convolve(window, taps, x[i]);
            if (part == 2 || head < KEY_HEADS) state.history[(segment.position + i) % HISTORY][channel] = x[i];
        }
    } else if (column < segment.rows) {
        strengths[column] = op.strength(segment.first_row + column, head);
        if (!BY_KEY) decays[column].items[0] = decay_of(column);
    }
    // Each quarter takes two rows, so that the loads of a window are on their way together.
    UNROLL for (int turn = 0; BY_KEY && turn < MAX_WINDOW / 4; turn++) {
        const int i = 4 * turn + 3 - part;
        if (i < segment.rows) decays[i].items[column % DECAYS] = decay_of(i);
    }
    wait_copies<0>();
    __syncthreads();
    if (warp_id() < 2 * segment.rows) {
        float *vector = inputs[warp_id() / 2][warp_id() % 2].items + 4 * lane_id(), x[4];
        load_values(x, vector);
        const float factor = 1 / sqrtf(warp_squares(x) + op.eps);
        UNROLL for (int i = 0; i < 4; i++)
            x[i] *= factor;
        store_values(vector, x);
    }
    __syncthreads();
    if (updates) update();

    NO_UNROLL for (int i = 0; i < segment.rows; i++) {
        const float* key = inputs[i][1].items;
        const float *decay = decays[i].items, &given = inputs[i][2].items[value];
        const float delta =
            strengths[i] * (BY_KEY ? given - row.decayed_dot(decay, key) : fmaf(-*decay, row.dot(key), given));
        row.update(decay, key, delta);
        const float result = row.dot(inputs[i][0].items);
        if (in_quad() == 0) results[i].items[value] = result;
        if (in_quad() == 0) {
            Logged& logged = memory.logged(segment.slot, head, i, segment.firm);
            logged.key[value] = key[value];
            logged.delta[value] = delta;
            if (BY_KEY || value == 0) logged.decay[value % DECAYS] = decay[value % DECAYS];
        }
    }
    __syncthreads();
    if (warp_id() >= segment.rows) return;
    float x[4];
    load_values(x, results[warp_id()].items + 4 * lane_id());
    op.finish(segment.first_row + warp_id(), head, x, gate, weight);
}
