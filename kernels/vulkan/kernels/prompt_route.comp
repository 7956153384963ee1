// Prompts: picks the experts of ROUTED_ROWS rows, and lists the pairs by expert. Their order within a list varies from
// run to run, and changes no result.
//
// As router.glsl.
#include "router.glsl"

void main() {
    const int first_row = BLOCK_X * ROUTED_ROWS, rows = min(arg_rows - first_row, ROUTED_ROWS);
    pick(first_row, rows);
    for (int own = THREAD; own < rows * USED; own += THREADS) {
        const int pair = first_row * USED + own, expert = picked[own];
        f32(item_at(arg_weights, pair, 4)) = weight_of(own);
        i32(value_at(arg_pairs, expert, arg_rows, atomicAdd(i32(arg_counts + 4 * expert), 1))) = pair;
    }
}
