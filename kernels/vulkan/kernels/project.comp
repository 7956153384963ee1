// Decode: one input times several matrices, each of its own type. Blocks along y take eight rows each, and blocks along
// z a group, which has a row of the input and of the output to itself.
//
// As parts.glsl; WIDTH; ADD: add to the outputs; CAP, if defined, bounds the results softly. GROUP_COUNT; PITCH: the
// columns of a whole tile; GROUP_STEP: from one group's weights to the next, in columns of a tile.
#include "matvec.glsl"
#include "parts.glsl"

Tile tile_of(int slot) {
    const Tile tile = part_tile(slot, PITCH);
    return Tile(item_at(tile.weights, BLOCK_Z, int(tile_bytes(tile.type, GROUP_STEP))), tile.type);
}

int input_row(int row) { return (BLOCK_Y * MAX_WINDOW + row) * GROUP_COUNT + BLOCK_Z; }

#ifdef CAP
// Vulkan's `tanh` may lose all precision near 0, where a continued fraction takes its place.
float capped(float value) {
    const float x = value / CAP, s = x * x;
    const float near = x / (1 + s / (3 + s / (5 + s / (7 + s / (9 + s / 11)))));
    return CAP * (abs(x) < 1 ? near : 1 - 2 / (exact_exp(2 * x) + 1));
}
#endif

void main() {
    find_part();
    const int rows = min(arg_rows - BLOCK_Y * MAX_WINDOW, MAX_WINDOW), outputs = PARTS_1(part);
    // A thread has four results at most. What they are added to is loaded beside the weights.
    const int row = THREAD / (4 * TILES), quad = THREAD % (4 * TILES), column = first_tile * TILE_ROWS + 4 * quad;
    const bool writes = row < rows && column < outputs;
    const Address to = value_at(arg_parts_out(part), input_row(row), STRIDE_OF(outputs), column);
    vec4 y = vec4(0);
    if (ADD != 0 && writes) y = f32x4(to);
    multiply(ACTIVATIONS(arg_input), WIDTH, rows);
    if (!writes) return;
    const vec4 sum = part_result(row, quad, PITCH);
    y = ADD != 0 ? fma(vec4(arg_scale), sum, y) : arg_scale * sum;
#ifdef CAP
    y = vec4(capped(y.x), capped(y.y), capped(y.z), capped(y.w));
#endif
    f32x4(to) = y;
}
