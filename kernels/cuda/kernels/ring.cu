// Moves rows between a stream and its sequence's ring, a block to a row.
//
// RING_ROWS; KEEP: 1 saves the last `kept` rows of each segment; 0 gives each row that of the position before.
#include "common.cuh"

struct Args {
    Rows rows;
    u8* ring; // slot 0's
    u64 slot_bytes;
    const float* from; // may be null unless KEEP
    float* to;
    int stride;
    int kept;
    int has_earlier_chunk; // whether the stream goes on before row 0
};

KERNEL(256, 1) ring(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int row = blockIdx.x;
    const Segment segment = args.rows.segment_of(row);
    const int index = row - segment.first_row, position = segment.position + index;
    float* ring = reinterpret_cast<float*>(args.ring + segment.slot * args.slot_bytes);
    const float* from = args.from + (long long)(row - !KEEP) * args.stride;
    float* to = args.to + u64(row) * args.stride;
    if (KEEP) {
        if (index < segment.rows - args.kept) return;
        to = ring + position % RING_ROWS * args.stride;
    } else if (!args.from || (index == 0 && !args.has_earlier_chunk)) {
        from = ring + (position + RING_ROWS - 1) % RING_ROWS * args.stride;
    }
    for (int at = threadIdx.x; at < args.stride; at += 256) to[at] = KEEP || position > 0 ? from[at] : 0;
}
