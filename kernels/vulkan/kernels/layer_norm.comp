// The layer norm of a stream. A block takes a row, and a thread four of its columns in each round.
//
// WIDTH.
#include "lanes.glsl"
#include "quantized.glsl"

#define ROUNDS CEIL_DIV(WIDTH, 4 * THREADS)
#define EACH_ROUND UNROLL for (int i = 0, column = 4 * THREAD; i < ROUNDS; i++, column += 4 * THREADS)

void main() {
    vec4 x[ROUNDS];
    float sum = 0, squares = 0;
    EACH_ROUND {
        x[i] = vec4(0);
        if (column >= WIDTH) continue;
        x[i] = f32x4(value_at(arg_stream, BLOCK_X, WIDTH, column));
        sum += (x[i].x + x[i].y) + (x[i].z + x[i].w);
    }
    const float mean = divide(lanes_sum(sum, THREADS), WIDTH);
    EACH_ROUND {
        x[i] -= mean;
        if (column < WIDTH) squares = add_products(x[i], x[i], squares);
    }
    const float factor = rms_factor(squares, THREADS, WIDTH, arg_eps);
    EACH_ROUND {
        if (column < WIDTH) x[i] = fma(x[i] * factor, f32x4(arg_weight + 4 * column), f32x4(arg_bias + 4 * column));
        store_activations(ACTIVATIONS(arg_out), BLOCK_X, WIDTH, column, x[i], column < WIDTH);
    }
}
