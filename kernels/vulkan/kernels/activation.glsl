// How a feed-forward network joins its gate and up values: `strata_ops::exact::activate`, bit for bit.
//
// ACTIVATION; LIMIT, if defined, clamps both values.

#define SILU 0
#define GELU 1
#define QUICK_GELU 2
#define SQUARED_RELU 3

#define LEAST_HIDDEN 1e-18

float joined(float gate, float up) {
#ifdef LIMIT
    gate = gate > LIMIT ? LIMIT : gate;
    up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
#endif
#if ACTIVATION == SQUARED_RELU
    gate = gate < 0 ? 0 : gate;
    return gate * gate * up;
#elif ACTIVATION == QUICK_GELU
    return divide(gate, 1 + exact_exp(-(gate * 1.702))) * (up + 1);
#elif ACTIVATION == GELU
    return divide(gate, 1 + exact_exp(-(gate * fma(gate * gate, 0.071354814, 1.5957692)))) * up;
#else
    return divide(gate, 1 + exact_exp(-gate)) * up;
#endif
}

vec4 activation(vec4 gate, vec4 up) {
    const vec4 x = vec4(joined(gate.x, up.x), joined(gate.y, up.y), joined(gate.z, up.z), joined(gate.w, up.w));
    return mix(x, vec4(0), lessThan(abs(x), vec4(LEAST_HIDDEN)));
}
