// Copies pages of a window to a prompt's scratch, where the chunk's cells can follow them without overwriting any. A
// thread takes 16 bytes.
#define HEAD 0
#include "kv.glsl"

void main() {
    const int at = 16 * (BLOCK_X * THREADS + THREAD), page = arg_first_page + BLOCK_Y;
    if (at < arg_from_page_bytes)
        u32x4(RING_PAGE(arg_to, arg_slot, page) + at) = u32x4(RING_PAGE(arg_from, arg_slot, page) + at);
}
