// How a feed-forward network joins its gate and up values.
//
// ACTIVATION; LIMIT, if defined, clamps both values.
#pragma once
#include "common.cuh"

enum Activation { SILU, GELU, QUICK_GELU, SQUARED_RELU };

// With EXACT it is `strata_ops::exact::activate`, bit for bit.
template <bool EXACT> DEVICE float activation(float gate, float up) {
#ifdef LIMIT
    const auto below = [](float x) { return x > LIMIT ? LIMIT : x; };
    gate = below(gate), up = -below(-below(up));
#endif
    if (ACTIVATION == SQUARED_RELU) return gate = gate < 0 ? 0 : gate, gate * gate * up;
    float x = gate;
    if (ACTIVATION == GELU) x *= fmaf(gate * gate, 0.071354814f, 1.5957692f);
    if (ACTIVATION == QUICK_GELU) x *= 1.702f, up += 1;
    return EXACT ? gate / (1 + exact_exp(-x)) * up : gate * sigmoid(x) * up;
}
