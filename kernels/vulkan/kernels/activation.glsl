// How a feed-forward network joins its gate and up values: `strata_ops::exact::activate`, bit for bit.
//
// SwiGLU, unless GELU is defined. LIMIT, if defined, clamps both values.

float activation(float gate, float up) {
#ifdef LIMIT
    gate = gate > LIMIT ? LIMIT : gate;
    up = up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up;
#endif
#ifdef GELU
    const float x = gate * fma(gate * gate, 0.071354814, 1.5957692);
#else
    const float x = gate;
#endif
    return divide(gate, 1 + exact_exp(-x)) * up;
}

vec4 activation(vec4 gate, vec4 up) {
    return vec4(activation(gate.x, up.x), activation(gate.y, up.y), activation(gate.z, up.z), activation(gate.w, up.w));
}
