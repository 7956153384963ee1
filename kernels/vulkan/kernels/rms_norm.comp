// What happens to a row between two sublayers, a block to a row. A thread keeps its values in registers, through each
// of these steps whose macro is defined:
//
// USED: the experts' results are added to the input, which with OVERWRITE counts as zeros. As expert_sum.glsl.
// ADDED_WEIGHT (whether there is one): the row is normalised and added to a stream, which becomes the row.
// WEIGHTS (0 none, 1 one, or PARTS): the row is normalised into another buffer.
//
// WIDTH. Blocks along y take one of PARTS parts each, of an input that has 1 or PARTS: INPUTS.
#include "lanes.glsl"
#include "quantized.glsl"
#ifdef USED
#include "expert_sum.glsl"
#else
#define OVERWRITE 0
#endif

#define ROUNDS CEIL_DIV(WIDTH, 4 * THREADS)
#define EACH_ROUND UNROLL for (int i = 0, column = 4 * THREAD; i < ROUNDS; i++, column += 4 * THREADS)
#define INSIDE (WIDTH % (4 * THREADS) == 0 || column < WIDTH)

vec4 x[ROUNDS];

float norm_factor(float eps) {
    float squares = 0;
    EACH_ROUND squares = add_products(x[i], x[i], squares);
    return rms_factor(squares, THREADS, WIDTH, eps);
}

void main() {
    const int row = BLOCK_X, part = PARTS > 1 ? BLOCK_Y : 0;
    const Address from = item_at(arg_input, row * INPUTS + (INPUTS > 1 ? part : 0), 4 * WIDTH);
#ifdef WEIGHTS
    vec4 weights[ROUNDS];
    EACH_ROUND
        weights[i] =
            WEIGHTS > 0 && INSIDE ? f32x4(value_at(arg_normed_norm, WEIGHTS > 1 ? part : 0, WIDTH, column)) : vec4(1);
#endif
    EACH_ROUND x[i] = OVERWRITE == 0 && INSIDE ? f32x4(from + 4 * column) : vec4(0);
#ifdef USED
    EACH_ROUND
        if (INSIDE) x[i] = add_experts(row, column, x[i]);
    EACH_ROUND
        if (INSIDE) f32x4(from + 4 * column) = x[i];
#endif
#ifdef ADDED_WEIGHT
    const float added_factor = norm_factor(arg_added_eps);
    EACH_ROUND {
        if (!INSIDE) continue;
        const Address stream = value_at(arg_added_stream, row * PARTS + part, WIDTH, column);
        const vec4 weight = ADDED_WEIGHT != 0 ? f32x4(arg_added_norm + 4 * column) : vec4(1);
        f32x4(stream) = x[i] = arg_added_scale * (f32x4(stream) + x[i] * added_factor * weight);
    }
#endif
#ifdef WEIGHTS
    const float factor = norm_factor(arg_normed_eps);
    const int first = arg_normed_column + part * (arg_normed_width / PARTS);
    EACH_ROUND
        store_activations(ACTIVATIONS(arg_normed_out), row, arg_normed_width, first + column,
                          x[i] * factor * weights[i], INSIDE);
#endif
}
