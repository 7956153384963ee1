// Prompts: carries a state that decays by key through the rows, one after another. A block takes half the values of a
// head. Eight lanes share four values' rows of the state in registers, so that each key that they read is used four
// times.
//
// As delta.cuh, with BY_KEY.
#include "delta.cuh"

using Args = Prepared;

constexpr int THREADS = 128, LANES = 8, RUNS = HEAD / (4 * LANES);

template <class T> DEVICE void copy_whole(T& to, const T& from) {
    for (u32 at = 16 * threadIdx.x; at < sizeof(T); at += 16 * THREADS) {
        copy_async(reinterpret_cast<u8*>(&to) + at, reinterpret_cast<const u8*>(&from) + at);
    }
}

DEVICE int key_at(int run) { return 4 * (LANES * run + threadIdx.x % LANES); }

template <class T> DEVICE void load_keys(float (&x)[RUNS][4], const T* vector) {
    UNROLL for (int run = 0; run < RUNS; run++)
        load_values(x[run], vector + key_at(run));
}

DEVICE float dot(const float (&a)[RUNS][4], const float (&b)[RUNS][4]) {
    float sums[2] = {};
    UNROLL for (int i = 0; i < 4 * RUNS; i++)
        sums[i % 2] = fmaf(a[i / 4][i % 4], b[i / 4][i % 4], sums[i % 2]);
    return lanes_sum<LANES>(sums[0] + sums[1]);
}

KERNEL(THREADS, 1) delta_walk(const Args args) {
    __shared__ KeyChunk key_stages[2];
    __shared__ ValueChunk value_stages[2];
    const Segment& segment = args.segment;
    const int head = blockIdx.y, value = 4 * ((blockIdx.x * THREADS + threadIdx.x) / LANES);
    const auto copy_chunk = [&](int chunk) {
        copy_whole(key_stages[chunk % 2], args.keys[chunk * KEY_HEADS + head]);
        copy_whole(value_stages[chunk % 2], args.values[chunk * VALUE_HEADS + head]);
        commit_copies();
    };
    copy_chunk(0);
    auto& matrix = args.delta.memory.state(segment.slot).matrix[head];
    float state[4][RUNS][4] = {};
    UNROLL for (int n = 0; n < 4; n++) {
        if (segment.position > 0) load_keys(state[n], matrix[value + n]);
    }

    NO_UNROLL for (int chunk = 0; chunk < args.chunks; chunk++) {
        wait_copies<0>();
        __syncthreads();
        if (chunk + 1 < args.chunks) copy_chunk(chunk + 1);
        const KeyChunk& keys = key_stages[chunk % 2];
        const ValueChunk& values = value_stages[chunk % 2];
        _Pragma("unroll 2") for (int i = 0; i < CHUNK; i++) {
            float decay[RUNS][4], key[RUNS][4], query[RUNS][4], given[4], delta[4], out[4];
            load_keys(decay, values.mixing.decays[i]);
            load_keys(key, keys.k[i]);
            load_keys(query, keys.q[i]);
            load_values(given, values.v[i] + value);
            UNROLL for (int n = 0; n < 4; n++) {
                UNROLL for (int k = 0; k < 4 * RUNS; k++)
                    state[n][k / 4][k % 4] *= decay[k / 4][k % 4];
                delta[n] = values.mixing.strengths[i] * (given[n] - dot(state[n], key));
            }
            UNROLL for (int n = 0; n < 4; n++) {
                UNROLL for (int k = 0; k < 4 * RUNS; k++)
                    state[n][k / 4][k % 4] = fmaf(key[k / 4][k % 4], delta[n], state[n][k / 4][k % 4]);
                out[n] = dot(state[n], query);
            }
            const int row = first_row_of(segment, chunk) + i;
            if (threadIdx.x % LANES == 0 && row >= 0 && row < segment.rows) {
                store_values(args.delta.out.values + (u64(row) * VALUE_HEADS + head) * HEAD + value, out);
            }
        }
    }
    UNROLL for (int i = 0; i < 4 * RUNS; i++)
        store_values(matrix[value + i / RUNS] + key_at(i % RUNS), state[i / RUNS][i % RUNS]);
}
