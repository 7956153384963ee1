// Norms and rotary positions of one head, which a whole warp holds: N consecutive values a lane.
//
// PAIRS; ADJACENT; ROPE_OFFSET; POSITIONS (the width of their stream, or 0 if pairs turn by the cell).
#pragma once
#include "common.cuh"

// `weights` may be null.
template <int N> DEVICE void normalize(float (&x)[N], const float* weights, const float& eps) {
    float weight[N];
    UNROLL for (int i = 0; i < N; i++)
        weight[i] = 1;
    if (weights) load_values(weight, weights + N * lane_id());
    const float factor = 1 / sqrtf(warp_squares(x) / (32 * N) + eps);
    UNROLL for (int i = 0; i < N; i++)
        x[i] = x[i] * factor * weight[i];
}

// The cosine and sine of a pair that makes `turn` / 2^64 turns for each position. Whole turns overflow away, so the
// angle is as exact at the last position as at the first.
DEVICE float2 angle_at(u64 turn, int position) {
    float2 angle;
    sin_cos_pi(float(int(turn * position >> 32)) * 0x1p-31f, angle.y, angle.x);
    return angle;
}

// `Rope` in `strata_ops`. An earlier kernel writes the positions.
struct Turns {
    const u64* pairs; // the turn of each, and then the column of its position
    const float* positions;

    DEVICE float2 angle(int pair, int row, int cell) const {
        return angle_at(pairs[pair],
                        POSITIONS ? int(positions[row * stride_of(POSITIONS) + pairs[PAIRS + pair]]) : cell);
    }
};

// Turns a head that is in shared memory. A negative cell turns it back.
DEVICE void turn_head(float* head, const Turns& turns, int row, int cell) {
    sync_warp();
    for (int pair = lane_id(); pair < PAIRS; pair += 32) {
        const float2 angle = turns.angle(pair, row, cell);
        float *first = head + ROPE_OFFSET + (ADJACENT ? 2 * pair : pair), *second = first + (ADJACENT ? 1 : PAIRS);
        const float a = *first, b = *second;
        *first = fmaf(a, angle.x, -b * angle.y);
        *second = fmaf(b, angle.x, a * angle.y);
    }
    sync_warp();
}

// What is done to a key or a query of a pooled cache.
struct Preparation {
    Turns turns;
    const float* weights; // may be null
    float eps;
    int normed;

    // `room` is shared memory for the head.
    template <int N> DEVICE void apply(float (&x)[N], float* room, int row, int cell) const {
        if (normed) normalize(x, weights, eps);
        store_values(room + N * lane_id(), x);
        turn_head(room, turns, row, cell);
        load_values(x, room + N * lane_id());
    }
};
