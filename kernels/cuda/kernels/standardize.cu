// Shifts a stream, and gives its layer norm. A block takes a row, and a thread four of its columns.
//
// WIDTH; THREADS.
#include "common.cuh"

struct Args {
    float* stream;
    f16* out;
    const float* shift;
    const float* weight;
    const float* bias;
    float eps;
};

KERNEL(THREADS, 1) standardize(const Args args) {
    __shared__ float sums[THREADS / 32], squares[THREADS / 32];
    const int column = 4 * threadIdx.x;
    const bool inside = column < WIDTH;
    const u64 at = u64(blockIdx.x) * WIDTH + column;
    float x[4] = {}, shift[4], weight[4], bias[4];
    if (inside) {
        load_values(x, args.stream + at);
        load_values(shift, args.shift + column);
        UNROLL for (int i = 0; i < 4; i++)
            x[i] += shift[i];
        store_values(args.stream + at, x);
    }
    const float mean = block_sum((x[0] + x[1]) + (x[2] + x[3]), sums) / WIDTH;
    float square = 0;
    UNROLL for (int i = 0; i < 4; i++)
        x[i] -= mean, square = fmaf(x[i], x[i], square);
    const float factor = 1 / sqrtf(block_sum(inside ? square : 0, squares) / WIDTH + args.eps);
    if (!inside) return;
    load_values(weight, args.weight + column);
    load_values(bias, args.bias + column);
    UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i] * factor, weight[i], bias[i]);
    store_values(args.out + at, x);
}
