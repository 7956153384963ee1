// Decode: merges the pieces that `attention_gather.cu` made of one head of one row. Each warp takes every eighth, and
// the first then merges the warps in order.
//
// As mask.cuh.
#include "mask.cuh"

constexpr int WARPS = 8, N = HEAD / 32;

struct Args {
    Rows rows;
    Partials partials;
    Results results;
};

struct Merged {
    float sums[N] = {}, largest = NO_SCORE, mass = 0;

    DEVICE void add(const Partial& partial) {
        float x[N];
        load_values(x, partial.sums + N * lane_id());
        const float top = fmaxf(largest, partial.largest);
        const float fade = fast_exp2(largest - top), weight = fast_exp2(partial.largest - top);
        UNROLL for (int i = 0; i < N; i++)
            sums[i] = fmaf(x[i], weight, sums[i] * fade);
        mass = fmaf(partial.mass, weight, mass * fade);
        largest = top;
    }

    DEVICE void store(Partial& to) const {
        store_values(to.sums + N * lane_id(), sums);
        if (lane_id() == 0) to.largest = largest, to.mass = mass;
    }
};

KERNEL(32 * WARPS, 1) attention_finish(const Args args) {
    __shared__ Partial merged_by[WARPS];
    release_next_kernel();
    const int head = blockIdx.x, row = blockIdx.y;
    const Segment segment = args.rows.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    const int own = count_pieces(false, seen(false, position)), both = own + count_pieces(true, seen(true, position));
    await_earlier_kernels();

    Merged merged;
    _Pragma("unroll 4") for (int piece = warp_id(); piece < both; piece += WARPS) {
        merged.add(args.partials.at(row * HEADS + head, piece >= own, piece >= own ? piece - own : piece));
    }
    if (warp_id() > 0) merged.store(merged_by[warp_id()]);
    __syncthreads();
    if (warp_id() > 0) return;
    UNROLL for (int warp = 1; warp < WARPS; warp++)
        merged.add(merged_by[warp]);
    merged.store(merged_by[0]);
    sync_warp();
    args.results.finish(merged_by[0], row, head, position);
}
