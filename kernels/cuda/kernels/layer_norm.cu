// The layer norm of a stream. A block takes a row, and a thread four of its columns.
//
// WIDTH; THREADS.
#include "quantized.cuh"

struct Args {
    const float* stream;
    Activations out;
    const float* weight;
    const float* bias;
    float eps;
};

KERNEL(THREADS, 1) layer_norm(const Args args) {
    __shared__ float sums[THREADS / 32], squares[THREADS / 32];
    release_next_kernel();
    await_earlier_kernels();
    const int column = 4 * threadIdx.x;
    const bool inside = column < WIDTH;
    const u64 at = u64(blockIdx.x) * WIDTH + column;
    float x[4] = {}, weight[4] = {}, bias[4] = {};
    if (inside) {
        load_values(x, args.stream + at);
        load_values(weight, args.weight + column);
        load_values(bias, args.bias + column);
    }
    const float mean = block_sum((x[0] + x[1]) + (x[2] + x[3]), sums) / WIDTH;
    float square = 0;
    UNROLL for (int i = 0; i < 4; i++)
        x[i] -= mean, square = fmaf(x[i], x[i], square);
    const float factor = 1 / sqrtf(block_sum(inside ? square : 0, squares) / WIDTH + args.eps);
    UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i] * factor, weight[i], bias[i]);
    args.out.store(blockIdx.x, WIDTH, column, x, inside);
}
