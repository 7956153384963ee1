// What the products of decode and of prompts share, so that both follow `strata_ops::exact` bit for bit.
#pragma once
#include "quantized.cuh"
#include "tile.cuh"

constexpr int PRODUCT_LANES = 8;

// The whole groups in a span of a row.
template <int COLUMNS_> DEVICE int groups_in(int span) {
    return COLUMNS_ % SPAN ? least(COLUMNS_ - span * SPAN, SPAN) / 32 : SPAN_GROUPS;
}

// The dots of one run of a tile's group with eight rows. An integer that is added to the bits of 1.5 · 2²³ is a float
// already, but for that offset.
template <class W> struct Dots {
    static constexpr int OFFSET = 0x4b400000, RUNS = 32 / W::RUN;
    int items[4];

    Dots() = default;
    DEVICE Dots(const Group (&w)[2], int run, uint2 x) {
        if constexpr (RUNS == 1)
            mma_s8_k32(items, w[0].codes[0], w[1].codes[0], w[0].codes[1], w[1].codes[1], x.x, x.y, OFFSET);
        else
            mma_s8_k16(items, w[0].codes[run], w[1].codes[run], run ? x.y : x.x, OFFSET);
    }

    // No scale has more than 19 bits, so its product with the offset is exact, and the inner FMA gives scale · dot.
    // That saves an instruction where a scale is REUSED for many rows, and otherwise only costs a register.
    template <bool REUSED>
    DEVICE void add(float& lane, int item, const Group& w, int run, float x_scale, float x_sum) const {
        const float dot = float_of(items[item]), scale = w.scale[run], offset = float_of(OFFSET);
        lane = fmaf(REUSED ? fmaf(dot, scale, -offset * scale) : (dot - offset) * scale, x_scale, lane);
        if (W::BIAS) lane = fmaf(w.bias[run], x_sum, lane);
    }
};
