// What the two forms of a prompt's product share. A block takes ROWS rows of the input, which pass through two stages of
// shared memory. Each warp reads two tiles of weights straight into its registers, and takes the lanes of
// `strata_ops::exact` one after another, so that a result has the bits of decode's.
//
// As groups.cuh; COLUMNS; THREADS; ROWS; ADD: add to the output.
#pragma once
#include "groups.cuh"
#include "order.cuh"

constexpr int WARPS = THREADS / 32, SPANS = ceil_div(COLUMNS, SPAN);

DEVICE bool ends_lane(int span) { return SPANS <= PRODUCT_LANES || span + PRODUCT_LANES >= SPANS; }

// After the last span comes any.
DEVICE int span_after(int span) {
    return ends_lane(span) ? least(span % PRODUCT_LANES + 1, SPANS - 1) : span + PRODUCT_LANES;
}

// One block's work.
struct Task {
    Activations input;
    const int* rows; // of the output, in shared memory
    int count;
    const u8* weights;
    float* out;
    int outputs;
    float scale;

#ifdef PAIRS_PER_ROW
    DEVICE u32 input_row(int i) const { return u32(rows[i]) / PAIRS_PER_ROW; }
#else
    DEVICE u32 input_row(int i) const { return u32(rows[i]); }
#endif

    template <class W> DEVICE const u8* tile(int index) const {
        return weights + group_offset<W>() + u64(least(index, (outputs - 1) / TILE_ROWS)) * tile_bytes<W>(PITCH);
    }

    // Takes the two results that a quad has of a tile.
    DEVICE void write(int i, int tile, float first, float second) const {
        if (i >= count || tile * TILE_ROWS >= outputs) return;
        float* to = out + u64(rows[i]) * stride_of(outputs) + tile * TILE_ROWS + 2 * quad_id();
        float values[2] = {first, second};
        if (ADD) {
            load_values(values, to);
            values[0] = fmaf(scale, first, values[0]);
            values[1] = fmaf(scale, second, values[1]);
        }
        store_values(to, values);
    }
};

// Asks L2 for a span of a warp's tiles.
template <class W> DEVICE void prefetch_span(const u8* const (&tiles)[2], int span) {
    constexpr int BYTES = tile_bytes<W>(SPAN);
    UNROLL for (int i = 0; i < 2 * ceil_div(BYTES, 128 * 32); i++) {
        const int at = 128 * (i / 2 * 32 + lane_id());
        if (at < BYTES * groups_in<COLUMNS>(span) / SPAN_GROUPS) prefetch_l2(tiles[i % 2] + span * BYTES + at);
    }
}
