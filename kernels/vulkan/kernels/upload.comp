// Copies f32 values, or any words, to or from pinned RAM, four to a thread.
//
// If COPIES is defined, each row of WIDTH values is written that many times, side by side.
// If SCATTERED is, row i of that many values goes to row `places[i]`.

void main() {
    const int at = 4 * (BLOCK_X * THREADS + THREAD);
    if (at >= arg_count) return;
    const uvec4 x = u32x4(item_at(arg_from, at, 4));
#ifdef COPIES
    const int row = at / STRIDE_OF(WIDTH), column = at % STRIDE_OF(WIDTH);
    UNROLL for (int i = 0; i < 4 * COPIES; i++) {
        if (column + i % 4 < WIDTH)
            u32(value_at(arg_to, row, STRIDE_OF(COPIES * WIDTH), i / 4 * WIDTH + column + i % 4)) = x[i % 4];
    }
#elif defined(SCATTERED)
    u32x4(value_at(arg_to, i32(item_at(arg_places, at / SCATTERED, 4)), SCATTERED, at % SCATTERED)) = x;
#else
    u32x4(item_at(arg_to, at, 4)) = x;
#endif
}
