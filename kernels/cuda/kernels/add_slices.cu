// Ends products whose columns were cut into slices, by adding the slices' sums in order. A block takes one row of one
// product, and a thread four values.
//
// SLICES; THREADS; PARTS; EACH_PART(X) calls X(index, outputs).
// ACTIVATED, if defined, is the part that then goes on as in activate.cu, with SCALE.
#ifdef ACTIVATED
#include "activation.cuh"
#endif
#include "quantized.cuh"

struct Args {
    struct {
        const float* sums; // [row][slice][output]
        float* out;
    } parts[PARTS];
#ifdef ACTIVATED
    Activations activated;
#endif
};

template <int INDEX, int OUTPUTS> DEVICE void add(const Args& args) {
    const int row = blockIdx.x, column = 4 * threadIdx.x;
    float x[4] = {};
    if (column < OUTPUTS) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            float sum[4];
            load_values(sum, args.parts[INDEX].sums + (u64(row) * SLICES + slice) * stride_of(OUTPUTS) + column);
            UNROLL for (int k = 0; k < 4; k++)
                x[k] += sum[k];
        }
        store_values(args.parts[INDEX].out + u64(row) * stride_of(OUTPUTS) + column, x);
    }
#ifdef ACTIVATED
    if constexpr (INDEX == ACTIVATED) {
        UNROLL for (int k = 0; k < 4; k++)
            x[k] = activation(scaled(x[k], SCALE), 1);
        args.activated.store(row, OUTPUTS, column, x, column < OUTPUTS);
    }
#endif
}

KERNEL(THREADS, 1) add_slices(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
#define ADD_PART(index, outputs)                                                                                       \
    if (blockIdx.y == index) add<index, outputs>(args);
    EACH_PART(ADD_PART)
}
