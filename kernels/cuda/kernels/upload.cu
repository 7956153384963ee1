// Copies f32 values, or any words, from mapped host memory, four to a thread. Within a graph a kernel starts sooner
// than a copy does.
//
// If COPIES is defined, each row of WIDTH values is written that many times, side by side.
// If SCATTERED is, row i of that many values goes to row `places[i]`.
#include "common.cuh"

struct Args {
    const float* from;
    float* to;
    int count;
#ifdef SCATTERED
    const u32* places;
#endif
};

KERNEL(256, 1) upload(const Args args) {
    release_next_kernel();
    const int at = 4 * (blockIdx.x * 256 + threadIdx.x);
    if (at >= args.count) return;
    const float4 x = load_fresh<float4>(args.from + at);
    const float values[4] = {x.x, x.y, x.z, x.w};
    await_earlier_kernels();
#ifdef COPIES
    const int row = at / stride_of(WIDTH), column = at % stride_of(WIDTH);
    float* to = args.to + u64(row) * stride_of(COPIES * WIDTH) + column;
    UNROLL for (int i = 0; i < 4 * COPIES; i++) {
        if (column + i % 4 < WIDTH) to[i / 4 * WIDTH + i % 4] = values[i % 4];
    }
#elif defined(SCATTERED)
    store_values(args.to + u64(load_fresh<u32>(args.places + at / SCATTERED)) * SCATTERED + at % SCATTERED, values);
#else
    store_values(args.to + at, values);
#endif
}
