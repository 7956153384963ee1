// Decode: an RMS norm, and then a few float products with its result, as a router has them. Every block works the norm
// out for itself, as rms_norm.comp does, and each stores a share of it.
//
// As parts.glsl; WIDTH (at least eight whole spans).
#define OWN_INPUT
#include "lanes.glsl"
#include "matvec.glsl"
#include "parts.glsl"

shared float factors[MAX_WINDOW];

Tile tile_of(int slot) { return part_tile(slot, WIDTH); }
int input_row(int row) { return row; }

void prepare_input() {
    NO_UNROLL for (int row = 0; row < arg_rows; row++) {
        float squares = 0;
        UNROLL for (int first = 0; first < WIDTH; first += 4 * THREADS) {
            const int column = first + 4 * THREAD;
            const vec4 x = column < WIDTH ? f32x4(value_at(arg_stream, row, WIDTH, column)) : vec4(0);
            squares = add_products(x, x, squares);
        }
        const float factor = rms_factor(squares, THREADS, WIDTH, arg_eps);
        if (THREAD == 0) factors[row] = factor;
    }
    barrier();
}

vec4 input_at(int row, int column) {
    return f32x4(value_at(arg_stream, row, WIDTH, column)) * factors[row] * f32x4(arg_norm + uint(4 * column));
}

void main() {
    find_part();
    multiply(Activations(NULL, NULL), WIDTH, arg_rows);
    const int outputs = PARTS_1(part), row = THREAD / 4, column = first_tile * TILE_ROWS + THREAD % 4 * 4;
    if (row < arg_rows && column < outputs)
        f32x4(value_at(arg_parts_out(part), row, STRIDE_OF(outputs), column)) = part_result(row, THREAD % 4, WIDTH);
    const int step = 4 * THREADS * int(gl_NumWorkGroups.x);
    NO_UNROLL for (int at = 4 * (BLOCK_X * THREADS + THREAD); at < arg_rows * WIDTH; at += step)
        store_activations(ACTIVATIONS(arg_normed), at / WIDTH, WIDTH, at % WIDTH, input_at(at / WIDTH, at % WIDTH),
                          true);
}
