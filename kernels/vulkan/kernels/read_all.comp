// Reads a range of memory as fast as the device can, to measure its bandwidth. The sink is null: it only keeps the
// loads alive.

void main() {
    const uint count = uint(arg_count), step = THREADS * gl_NumWorkGroups.x;
    uvec4 sum = uvec4(0);
    for (uint first = BLOCK_X * THREADS + THREAD; first < count; first += 4 * step) {
        UNROLL for (uint i = 0; i < 4; i++)
            sum ^= u32x4(item_at(arg_from, int(min(first + i * step, count - 1)), 16));
    }
    if (sum == uvec4(0x5eed) && arg_sink != NULL) u32(arg_sink) = 1;
}
