// Copies pages of a window to a prompt's scratch, where the chunk's cells can follow them without overwriting any.
// A thread takes 16 bytes.
#include "kv.cuh"

struct Args {
    PageRing from;
    PageRing to;
    int slot;
    int first_page;
};

KERNEL(256, 1) window_copy(const Args args) {
    const int at = 16 * (blockIdx.x * 256 + threadIdx.x), page = args.first_page + blockIdx.y;
    if (at >= args.from.page_bytes) return;
    const uint4 bytes = *reinterpret_cast<const uint4*>(args.from.page(args.slot, page) + at);
    *reinterpret_cast<uint4*>(args.to.page(args.slot, page) + at) = bytes;
}
