// Merges the parallel residual streams. Blocks along x take a row each, and a thread four values of every stream.
//
// WIDTH (of one stream). The weights are equal, unless GATED is defined, or MIXES, the width of the mixes.
#include "quantized.glsl"

void main() {
    // The threads beyond the row only take part in making the int8 form.
    const int row = BLOCK_X, own = 4 * (BLOCK_Y * THREADS + THREAD), column = min(own, WIDTH - 4);
    vec4 sum = vec4(0);
    UNROLL for (int s = 0; s < STREAMS; s++) {
#if defined(GATED)
        const vec4 weight = sigmoid(f32x4(value_at(arg_gates, row * STREAMS + s, WIDTH, column))) * (1.0 / STREAMS);
#elif defined(MIXES)
        const float share = f32(value_at(arg_weighted_mixes, row, STRIDE_OF(MIXES), s));
        const vec4 weight =
            vec4(sigmoid(fma(arg_weighted_scale, share, f32(arg_weighted_bias + 4 * s))) + arg_weighted_eps);
#else
        const vec4 weight = vec4(1.0 / STREAMS);
#endif
        sum = fma(weight, f32x4(value_at(arg_input, row * STREAMS + s, WIDTH, column)), sum);
    }
    store_activations(ACTIVATIONS(arg_out), row, WIDTH, own, sum, own < WIDTH);
}
