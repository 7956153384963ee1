// Copies f32 values, or any words, from mapped host memory, four to a thread. Within a graph a kernel starts sooner
// than a copy does.
//
// Out (a type). If COPIES is defined, each row of WIDTH values is written that many times, side by side.
#include "common.cuh"

struct Args {
    const float* from;
    Out* to;
    int count;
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
    Out* to = args.to + u64(row) * stride_of(COPIES * WIDTH) + column;
    UNROLL for (int i = 0; i < 4 * COPIES; i++) {
        if (column + i % 4 < WIDTH) store_value(to + i / 4 * WIDTH + i % 4, values[i % 4]);
    }
#else
    store_values(args.to + at, values);
#endif
}
