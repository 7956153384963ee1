// Holds values within two limits. Blocks along x take a row each, and a thread four values.
//
// WIDTH; THREADS.
#include "common.cuh"

struct Args {
    const float* input;
    float* out;
    float least;
    float most;
};

KERNEL(THREADS, 1) clamp(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (column >= WIDTH) return;
    const u64 at = u64(blockIdx.x) * WIDTH + column;
    float x[4];
    load_values(x, args.input + at);
    UNROLL for (int i = 0; i < 4; i++)
        x[i] = x[i] < args.least ? args.least : x[i] > args.most ? args.most : x[i];
    store_values(args.out + at, x);
}
