// Normalises and turns queries and keys, and stores keys and values in the cache. A block takes a row, and a warp a
// head.
//
// As attention.cuh; PAIRS; ADJACENT; THREADS.
#include "attention.cuh"

constexpr int N = HEAD / 32;

struct Args {
    Rows rows;
    Pages pages;
    const Local* q;
    const Local* k;
    const Local* v;
    f16* queries;        // null if only the cache is filled
    const float* q_norm; // may be null
    const float* k_norm;
    const u64* turns; // for each pair, its turn for each position, in units of 2^-64
    float q_eps;
    float k_eps;
};

KERNEL(THREADS, 1) attention_store(const Args args) {
    __shared__ float2 angles[most(PAIRS, 1)];
    __shared__ Packed<float, HEAD> exchange[THREADS / 32];
    release_next_kernel();
    const int row = blockIdx.x, column = N * lane_id();
    const Segment segment = args.rows.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    u8* page = args.pages.page(segment.slot, position / PAGE_CELLS);
    for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
        // Whole turns overflow away, so the angle is as exact at the last position as at the first.
        sin_cos_pi(float(int(args.turns[pair] * position >> 32)) * 0x1p-31f, angles[pair].y, angles[pair].x);
    }
    __syncthreads();
    await_earlier_kernels();

    for (int item = warp_id(); item < 2 * KV_HEADS + (args.queries ? HEADS : 0); item += THREADS / 32) {
        float x[N];
        if (item < KV_HEADS) {
            load_values(x, args.v + (u64(row) * KV_HEADS + item) * HEAD + column);
            if (Values::ROTATED) hadamard<64 / N>(x);
            Values::store(value_head(args.pages, page, item), position % PAGE_CELLS, x);
            continue;
        }
        const bool is_key = item < 2 * KV_HEADS;
        const int head = item - (is_key ? 1 : 2) * KV_HEADS;
        const Local* from = is_key ? args.k + (u64(row) * KV_HEADS + head) * HEAD
                                   : args.q + u64(row) * Q_STRIDE + head * (Q_STRIDE / HEADS);
        load_values(x, from + column);
        if (const float* norm = is_key ? args.k_norm : args.q_norm) {
            float weight[N];
            load_values(weight, norm + column);
            const float factor = 1 / sqrtf(warp_squares(x) / HEAD + (is_key ? args.k_eps : args.q_eps));
    UNROLL for (int i = 0; i < N; i++) x[i] = x[i] * factor * weight[i];
        }
        float* whole = exchange[warp_id()].items;
        sync_warp();
        store_values(whole + column, x);
        sync_warp();
        UNROLL for (int i = 0; i < N; i++) {
            const int at = column + i;
            if (at >= 2 * PAIRS) break;
            const bool second = ADJACENT ? at % 2 : at >= PAIRS;
            const float2 angle = angles[ADJACENT ? at / 2 : at - second * PAIRS];
            const float other = whole[ADJACENT ? at ^ 1 : second ? at - PAIRS : at + PAIRS];
            x[i] = fmaf(x[i], angle.x, (second ? other : -other) * angle.y);
        }
        if (Keys::ROTATED) hadamard<32>(x);
        if (is_key)
            Keys::store(key_head(args.pages, page, head), position % PAGE_CELLS, x);
        else
            store_values(args.queries + (u64(row) * HEADS + head) * HEAD + column, x);
    }
}
