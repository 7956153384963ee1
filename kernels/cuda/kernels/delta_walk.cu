// Prompts: carries the state through the rows, one after another. A block takes a quarter of the values of a head.
//
// As delta.cuh.
#include "delta.cuh"

using Args = Prepared;

constexpr int THREADS = 128, STAGES = BY_KEY ? 2 : 3;

template <class T> DEVICE void copy_whole(T& to, const T& from) {
    UNROLL for (u32 round = 0; round < sizeof(T); round += 16 * THREADS) {
        const u32 at = round + 16 * threadIdx.x;
        if (at < sizeof(T)) copy_async(reinterpret_cast<u8*>(&to) + at, reinterpret_cast<const u8*>(&from) + at);
    }
}

// `quads_sum` of each row's shares, with fewer shuffles. Quad g gets those of row g, in `shares[0]`.
DEVICE void sum_by_row(float (&shares)[CHUNK][2]) {
    UNROLL for (int step = 1; step < CHUNK; step *= 2) {
        UNROLL for (int i = 0; i < CHUNK; i += 2 * step) {
            UNROLL for (int n = 0; n < 2; n++) {
                const bool late = quad_id() & step;
                const float a = shares[i][n], b = shares[i + step][n];
                shares[i][n] = (late ? b : a) + shuffle_xor(late ? a : b, 4 * step);
            }
        }
    }
}

KERNEL(THREADS, 1) delta_walk(const Args args) {
    __shared__ KeyChunk key_stages[STAGES];
    __shared__ ValueChunk value_stages[STAGES];
    const Segment& segment = args.segment;
    const int head = blockIdx.y, value = StateRows::first_value(blockIdx.x * THREADS / 32 + warp_id());
    const int chunks = ceil_div(segment.rows, CHUNK), section = StateRows::section_of(value);
    const float skip = args.delta.skip(head * SECTIONS + section);
    const auto copy_chunk = [&](u32 chunk) {
        if (chunk < chunks) {
            copy_whole(key_stages[chunk % STAGES], args.keys[chunk * KEY_HEADS + key_of(head)]);
            copy_whole(value_stages[chunk % STAGES], args.values[chunk * VALUE_HEADS + head]);
        }
        commit_copies();
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) copy_chunk(chunk);
    float (*matrix)[HEAD] = args.delta.memory.state(segment.slot).matrix[head] + value;
    StateRows state = {};
    if (segment.position > 0) state.load(matrix);

    NO_UNROLL for (u32 chunk = 0; chunk < chunks; chunk++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        copy_chunk(chunk + STAGES - 1);
        const KeyChunk& keys = key_stages[chunk % STAGES];
        const ValueChunk& values = value_stages[chunk % STAGES];
        float shares[CHUNK][2];
        UNROLL for (int i = 0; i < CHUNK; i++) {
            float delta[2];
            state.advance(delta, values.decays[i] + section, keys.k[i], values.v[i] + value,
                          values.strengths[i][section]);
            state.share_of_dot(shares[i], keys.q[i]);
        }
        sum_by_row(shares);
        UNROLL for (int n = 0; MAMBA && n < 2; n++)
            shares[0][n] = fmaf(skip, values.v[quad_id()][value + n], shares[0][n]);
        const u64 row = chunk * CHUNK + quad_id();
        if (row < segment.rows)
            store_values(args.delta.out.values + (row * VALUE_HEADS + head) * HEAD + value, shares[0]);
    }
    state.store(matrix);
}
