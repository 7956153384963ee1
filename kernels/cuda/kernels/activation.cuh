// How a feed-forward network joins its gate and up values.
//
// SwiGLU, unless GELU is defined. LIMIT, if defined, clamps both values.
#pragma once
#include "common.cuh"

// With EXACT it is `strata_ops::exact::activate`, bit for bit.
template <bool EXACT> DEVICE float activation(float gate, float up) {
#ifdef LIMIT
    const auto below = [](float x) { return x > LIMIT ? LIMIT : x; };
    gate = below(gate), up = -below(-below(up));
#endif
#ifdef GELU
    const float x = gate * fmaf(gate * gate, 0.071354814f, 1.5957692f);
#else
    const float x = gate;
#endif
    return EXACT ? gate / (1 + exact_exp(-x)) * up : gate * sigmoid(x) * up;
}
