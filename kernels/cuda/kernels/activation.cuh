// How a feed-forward network joins its gate and up values: `strata_ops::exact::activate`, bit for bit.
//
// ACTIVATION; LIMIT, if defined, clamps both values.
#pragma once
#include "common.cuh"

enum Activation { SILU, GELU, QUICK_GELU, SQUARED_RELU };

constexpr float LEAST_HIDDEN = 1e-18f;

DEVICE float joined(float gate, float up) {
#ifdef LIMIT
    const auto below = [](float x) { return x > LIMIT ? LIMIT : x; };
    gate = below(gate), up = -below(-below(up));
#endif
    if (ACTIVATION == SQUARED_RELU) return gate = gate < 0 ? 0 : gate, gate * gate * up;
    float x = gate;
    if (ACTIVATION == GELU) x *= fmaf(gate * gate, 0.071354814f, 1.5957692f);
    if (ACTIVATION == QUICK_GELU) x *= 1.702f, up += 1;
    return gate / (1 + exact_exp(-x)) * up;
}

DEVICE float activation(float gate, float up) {
    const float hidden = joined(gate, up);
    return fabsf(hidden) < LEAST_HIDDEN ? 0 : hidden;
}
