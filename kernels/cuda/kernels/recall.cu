// Adds a value to each residual stream, as far as the stream agrees with its key. A block takes one stream of one row.
//
// WIDTH (of one stream); THREADS.
#include "common.cuh"

struct Args {
    const float* keys;
    const float* queries;
    const float* value;
    float* out;
    float* streams;
};

KERNEL(THREADS, 1) recall(const Args args) {
    __shared__ float partial[THREADS / 32];
    release_next_kernel();
    await_earlier_kernels();
    const u64 row = blockIdx.x, start = (row * STREAMS + blockIdx.y) * WIDTH;
    float x[4], y[4], dot = 0;
    for (int column = 4 * threadIdx.x; column < WIDTH; column += 4 * THREADS) {
        load_values(x, args.keys + start + column);
        load_values(y, args.queries + start + column);
        UNROLL for (int k = 0; k < 4; k++)
            dot = fmaf(x[k], y[k], dot);
    }
    dot = block_sum(dot, partial) / sqrtf(float(WIDTH));
    // A zero has no sign, and a NaN stays one.
    const float sign = dot > 0 ? 1 : dot < 0 ? -1 : dot, gate = sigmoid(sign * sqrtf(fmaxf(fabsf(dot), 1e-6f)));
    for (int column = 4 * threadIdx.x; column < WIDTH; column += 4 * THREADS) {
        load_values(x, args.value + row * WIDTH + column);
        load_values(y, args.streams + start + column);
        UNROLL for (int k = 0; k < 4; k++)
            x[k] *= gate, y[k] += x[k];
        store_values(args.out + start + column, x);
        store_values(args.streams + start + column, y);
    }
}
