// Prompts: carries the state through the chunks. A warp keeps 16 values' rows of one head's state in f32 accumulators,
// and needs nothing from other warps. Everything is transposed, so that each result is the next product's left operand.
//
// As delta.cuh.
#include "delta.cuh"

using Args = Prepared;

constexpr int WARPS = 2, THREADS = 32 * WARPS, STAGES = 4;

struct alignas(16) Stage {
    f16 qk[2 * CHUNK][HEAD + 8];
    f16 v[CHUNK][16 * WARPS + 8];
    Mixing mixing;
};

// Two accumulator fragments, side by side, as a left operand.
DEVICE void as_operand(half2 (&a)[4], const float (&left)[4], const float (&right)[4]) {
    a[0] = make_half2(left[0], left[1]), a[1] = make_half2(left[2], left[3]);
    a[2] = make_half2(right[0], right[1]), a[3] = make_half2(right[2], right[3]);
}

// sums += a · rowsᵀ, for 16 columns of 16 rows.
template <int STRIDE>
DEVICE void times_transposed(float (&sums)[2][4], const half2 (&a)[4], const f16 (*rows)[STRIDE], int column) {
    half2 b[4];
    load_matrices(b, &rows[lane_id() / 16 * 8 + lane_id() % 8][column + lane_id() / 8 % 2 * 8]);
    mma_f16(sums[0], a, b[0], b[1]);
    mma_f16(sums[1], a, b[2], b[3]);
}

KERNEL(THREADS, 1) delta_scan(const Args args) {
    __shared__ Stage stages[STAGES];
    const Segment& segment = args.segment;
    const int head = blockIdx.y, first_value = 16 * WARPS * blockIdx.x, lane = lane_id();
    const auto copy_chunk = [&](int chunk) {
        if (chunk < args.chunks) {
            Stage& stage = stages[chunk % STAGES];
            const f16* keys = args.keys[chunk * KEY_HEADS + head % KEY_HEADS].q[0];
            const ValueChunk& values = args.values[chunk * VALUE_HEADS + head];
            UNROLL for (int i = 0; i < 2 * CHUNK * 16 / THREADS; i++) {
                const int at = i * THREADS + threadIdx.x;
                copy_async(&stage.qk[at / 16][at % 16 * 8], keys + 8 * at);
            }
            const int row = threadIdx.x / (2 * WARPS), column = threadIdx.x % (2 * WARPS) * 8;
            copy_async(&stage.v[row][column], &values.v[row][first_value + column]);
            for (u32 at = 16 * threadIdx.x; at < sizeof(Mixing); at += 16 * THREADS) {
                copy_async(reinterpret_cast<u8*>(&stage.mixing) + at, reinterpret_cast<const u8*>(&values.mixing) + at);
            }
        }
        commit_copies();
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) copy_chunk(chunk);

    const int value = first_value + 16 * warp_id() + quad_id();
    const auto state_at = [&](int n, int r) {
        return args.delta.memory.state(segment.slot).matrix[head][value + 8 * r] + 8 * n + 2 * in_quad();
    };
    float state[HEAD / 8][4];
    UNROLL for (int i = 0; i < HEAD / 2; i++)
        state[i / 4][i % 4] = segment.position ? state_at(i / 4, i / 2 % 2)[i % 2] : 0;

    NO_UNROLL for (int chunk = 0; chunk < args.chunks; chunk++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        copy_chunk(chunk + STAGES - 1);
        const Stage& stage = stages[chunk % STAGES];
        half2 a[4], v[4];
        float known[2][4] = {}, out[2][4] = {}, delta[2][4] = {}, from_start[2][2];
        UNROLL for (int n = 0; n < 2; n++)
            load_values(from_start[n], stage.mixing.from_start + 8 * n + 2 * in_quad());
        UNROLL for (int step = 0; step < HEAD / 16; step++) {
            as_operand(a, state[2 * step], state[2 * step + 1]);
            times_transposed(known, a, stage.qk + CHUNK, 16 * step);
            times_transposed(out, a, stage.qk, 16 * step);
        }
        load_matrices_transposed(v, &stage.v[lane / 16 * 8 + lane % 8][16 * warp_id() + lane / 8 % 2 * 8]);
        UNROLL for (int i = 0; i < 8; i++) {
            const float given = i % 2 ? second_of(v[i / 2]) : first_of(v[i / 2]);
            known[i / 4][i % 4] = fmaf(-from_start[i / 4][i % 2], known[i / 4][i % 4], given);
            out[i / 4][i % 4] *= from_start[i / 4][i % 2];
        }
        as_operand(a, known[0], known[1]);
        times_transposed(delta, a, stage.mixing.to_state, 0);
        times_transposed(out, a, stage.mixing.to_out, 0);

        as_operand(a, delta[0], delta[1]);
        const float decay = stage.mixing.from_start[CHUNK - 1];
        UNROLL for (int n = 0; n < HEAD / 8; n += 2) {
            half2 b[4];
            load_matrices_transposed(b, &stage.qk[CHUNK + lane % 16][8 * n + lane / 16 * 8]);
            UNROLL for (int i = 0; i < 8; i++)
                state[n + i / 4][i % 4] *= decay;
            mma_f16(state[n], a, b[0], b[1]);
            mma_f16(state[n + 1], a, b[2], b[3]);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const int row = first_row_of(segment, chunk) + i / 4 * 8 + 2 * in_quad() + i % 2;
            if (row < 0 || row >= segment.rows) continue;
            store_value(args.delta.out.values + (u64(row) * VALUE_HEADS + head) * HEAD + value + i / 2 % 2 * 8,
                        out[i / 4][i % 4]);
        }
    }
    UNROLL for (int i = 0; i < HEAD / 2; i++)
        state_at(i / 4, i / 2 % 2)[i % 2] = state[i / 4][i % 4];
}
