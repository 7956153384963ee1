// Normalises and turns queries and keys, and stores keys and values in the cache. BLOCKS blocks take a row, and a warp
// a head.
//
// As attention.cuh and heads.cuh; BARE_Q_NORM and BARE_K_NORM (norms without weights); V_NORM; THREADS; BLOCKS;
// STAGED (whether `pages` is a prompt's copy of a window, whose own pages then get the last rows too); with ROTARY,
// ROTARY_PITCH: the width of a head's part, which ends in its rotary query.
#include "attention.cuh"
#include "heads.cuh"

constexpr int N = HEAD / 32, WARPS = THREADS / 32, VALUE_HEADS = HAS_VALUES ? KV_HEADS : 0;

struct Args {
    Rows rows;
    Storage pages;
    const float* q;
    const float* k;
    const float* v;
    f16* queries;        // null if only the cache is filled
    const float* q_norm; // may be null
    const float* k_norm;
    const u64* turns;
    float q_eps;
    float k_eps;
    const float* v_norm;
    float v_eps;
    Storage window;
    const float* positions;
#if ROTARY
    struct {
        const float* q;
        const float* k;
    } rotary;
#endif
};

KERNEL(THREADS, 1) attention_store(const Args args) {
    __shared__ float2 angles[most(PAIRS, 1)];
#if !ROTARY
    __shared__ Packed<float, HEAD> exchange[WARPS];
#endif
    // Attention starts only once the product before has ended, or its blocks would crowd onto the few SMs that have
    // room.
    const auto await = [] { await_earlier_kernels(), release_next_kernel(); };
    const int row = blockIdx.x, column = N * lane_id();
    const Segment segment = args.rows.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    u8* page = args.pages.page(segment.slot, position / PAGE_CELLS);
#if STAGED
    const bool lasts = segment.rows - row <= args.window.count * PAGE_CELLS;
    u8* lasting = lasts ? args.window.page(segment.slot, position / PAGE_CELLS) : nullptr;
#else
    u8* lasting = nullptr;
#endif
#if POSITIONS
    await();
    const Turns turns = {args.turns, args.positions};
#else
    const Turns turns = {args.turns};
#endif
    for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) angles[pair] = turns.angle(pair, row, position);
    __syncthreads();
    if (!POSITIONS) await();

    const int first_item = (BLOCKS > 1 ? WARPS * blockIdx.y : 0) + warp_id();
    for (int item = first_item; item < VALUE_HEADS + KV_HEADS + (args.queries ? HEADS : 0); item += WARPS * BLOCKS) {
        float x[N];
        if (item < VALUE_HEADS) {
            load_values(x, args.v + (u64(row) * KV_HEADS + item) * HEAD + column);
#if V_NORM
            normalize(x, args.v_norm, args.v_eps);
#endif
            if (Values::ROTATED) hadamard<64 / N>(x);
            Values::store(value_head(args.pages, page, item), position % PAGE_CELLS, x);
            if (lasting) Values::store(value_head(args.pages, lasting, item), position % PAGE_CELLS, x);
            continue;
        }
        const bool is_key = item < VALUE_HEADS + KV_HEADS;
        const int head = item - (is_key ? VALUE_HEADS : VALUE_HEADS + KV_HEADS);
        const float* from = is_key ? args.k + (u64(row) * KV_HEADS + head) * HEAD
                                   : args.q + u64(row) * Q_STRIDE + head * (Q_STRIDE / HEADS);
        load_values(x, from + column);
        const float* norm = is_key ? args.k_norm : args.q_norm;
        if (norm || (is_key ? BARE_K_NORM : BARE_Q_NORM)) normalize(x, norm, is_key ? args.k_eps : args.q_eps);
        f16* query = args.queries + (u64(row) * HEADS + head) * QUERY_WIDTH;
#if ROTARY
        const float* end = is_key ? args.rotary.k + u64(row + 1) * ROTARY
                                  : args.rotary.q + (u64(row) * HEADS + head + 1) * ROTARY_PITCH;
        const float2 pair = reinterpret_cast<const float2*>(end - ROTARY)[lane_id()], angle = angles[lane_id()];
        const float turned[2] = {fmaf(pair.x, angle.x, -pair.y * angle.y), fmaf(pair.y, angle.x, pair.x * angle.y)};
        if (is_key)
            RotaryKeys::store(page + args.pages.offsets[1], position % PAGE_CELLS, turned);
        else
            store_values(query + HEAD + 2 * lane_id(), turned);
#else
        float* whole = exchange[warp_id()].items;
        sync_warp();
        store_values(whole + column, x);
        sync_warp();
        UNROLL for (int i = 0; i < N; i++) {
            const int at = column + i - ROPE_OFFSET;
            if (at >= 2 * PAIRS || (ROPE_OFFSET && at < 0)) break;
            const bool second = ADJACENT ? at % 2 : at >= PAIRS;
            const float2 angle = angles[ADJACENT ? at / 2 : at - second * PAIRS];
            const float other = whole[ROPE_OFFSET + (ADJACENT ? at ^ 1 : second ? at - PAIRS : at + PAIRS)];
            x[i] = fmaf(x[i], angle.x, (second ? other : -other) * angle.y);
        }
#endif
        if (Keys::ROTATED) hadamard<32>(x);
        if (is_key && lasting) Keys::store(key_head(args.pages, lasting, head), position % PAGE_CELLS, x);
        if (is_key)
            Keys::store(key_head(args.pages, page, head), position % PAGE_CELLS, x);
        else
            store_values(query + column, x);
    }
}
