// Adds a value to each residual stream, as far as the stream agrees with its key. A block takes one stream of one row.
//
// WIDTH (of one stream).
#include "lanes.glsl"

#define AT(start) f32x4(value_at(start, BLOCK_X* STREAMS + BLOCK_Y, WIDTH, column))

void main() {
    float sum = 0;
    for (int column = 4 * THREAD; column < WIDTH; column += 4 * THREADS)
        sum = add_products(AT(arg_keys), AT(arg_queries), sum);
    sum = lanes_sum(sum, THREADS) / sqrt(float(WIDTH));
    // A zero has no sign, and a NaN stays one.
    const float gate = sigmoid((sum > 0 ? 1 : sum < 0 ? -1 : sum) * sqrt(max(abs(sum), 1e-6)));
    for (int column = 4 * THREAD; column < WIDTH; column += 4 * THREADS) {
        const vec4 x = f32x4(value_at(arg_value, BLOCK_X, WIDTH, column)) * gate;
        AT(arg_out) = x;
        AT(arg_streams) += x;
    }
}
