// Adds a bias in place. Blocks along x take as many values as the bias has, and a thread four of them.
//
// As activation.cuh; ACTIVATED; WIDTH (the bias's); THREADS.
#include "activation.cuh"

struct Args {
    float* values;
    const float* bias;
};

KERNEL(THREADS, 1) add_bias(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (column >= WIDTH) return;
    float* values = args.values + u64(blockIdx.x) * WIDTH + column;
    float x[4], bias[4];
    load_values(x, values);
    load_values(bias, args.bias + column);
    UNROLL for (int i = 0; i < 4; i++)
        x[i] = ACTIVATED ? activation<false>(x[i] + bias[i], 1) : x[i] + bias[i];
    store_values(values, x);
}
