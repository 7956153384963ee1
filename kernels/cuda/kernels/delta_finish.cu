// Prompts: the gated norm, in place, and the convolution's history. A block takes a row, and a warp a head at a time.
//
// As delta.cuh.
#include "delta.cuh"

constexpr int THREADS = 256;

struct Args {
    Segment segment;
    Delta delta;
};

KERNEL(THREADS, 1) delta_finish(const Args args) {
    const Delta& op = args.delta;
    const int row = blockIdx.x;
    float weight[4], x[4], gate[4];
    op.load_norm(weight);
    for (int head = warp_id(); head < VALUE_HEADS; head += THREADS / 32) {
        const u64 at = (u64(row) * VALUE_HEADS + head) * HEAD + 4 * lane_id();
        load_values(x, op.out.values + at);
        load_values(gate, op.gates(u64(row), head) + 4 * lane_id());
        op.finish(row, head, x, gate, weight);
    }
    if (row < args.segment.rows - (TAPS - 1)) return;
    float* history = op.memory.state(args.segment.slot).history[(args.segment.position + row) % HISTORY];
    for (int at = 4 * threadIdx.x; at < CHANNELS; at += 4 * THREADS) {
        load_values(x, op.input(u64(row), at));
        store_values(history + at, x);
    }
}
