// out = activation(SCALE · gate, up), where up is 1 unless GATED. If SCALE is not defined, out = gate, which also gives
// it its int8 form. Blocks along x take a row each, and a thread four values.
//
// WIDTH; PITCH: from one row of the inputs to the next; SCALE, and with it GATED and as activation.glsl.
#ifdef SCALE
#include "activation.glsl"
#endif
#include "quantized.glsl"

void main() {
    const int row = BLOCK_X, column = 4 * (BLOCK_Y * THREADS + THREAD);
    vec4 x = column < WIDTH ? f32x4(value_at(arg_gate, row, PITCH, column)) : vec4(0);
#ifdef SCALE
    const vec4 up = GATED != 0 && column < WIDTH ? f32x4(value_at(arg_up, row, PITCH, column)) : vec4(1);
    x = activation(x * SCALE, up);
#endif
    store_activations(ACTIVATIONS(arg_out), row, WIDTH, column, x, column < WIDTH);
}
