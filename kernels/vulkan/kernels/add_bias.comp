// Adds a bias in place. Blocks along x take as many values as the bias has, and a thread four of them.
//
// As activation.glsl; ACTIVATED; WIDTH (the bias's).
#include "activation.glsl"

void main() {
    const int column = 4 * (BLOCK_Y * THREADS + THREAD);
    if (column >= WIDTH) return;
    const Address at = value_at(arg_values, BLOCK_X, WIDTH, column);
    const vec4 x = f32x4(at) + f32x4(arg_bias + 4 * column);
    f32x4(at) = ACTIVATED != 0 ? activation(x, vec4(1)) : x;
}
