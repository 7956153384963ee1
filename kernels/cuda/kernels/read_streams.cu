// Merges the parallel residual streams. Blocks along x take a row each, and a thread four values of every stream.
//
// WIDTH (of one stream); THREADS. The weights are equal, unless GATED is defined, or MIXES,
// the width of the mixes.
#include "quantized.cuh"

struct Args {
    const float* input;
    Activations out;
#if defined(GATED)
    const float* gates;
#elif defined(MIXES)
    struct {
        const float* mixes;
        const float* bias;
        float scale;
        float eps;
    } weighted;
#endif
};

KERNEL(THREADS, 1) read_streams(const Args args) {
    release_next_kernel();
    const int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
#ifdef MIXES
    float bias[STREAMS];
    load_values(bias, args.weighted.bias);
#endif
    await_earlier_kernels();
    float sum[4] = {};
    UNROLL for (int s = 0; s < STREAMS; s++) {
        // The lanes beyond the row only take part in making the int8 form.
        const u64 at = (u64(row) * STREAMS + s) * WIDTH + least(column, WIDTH - 4);
        float x[4], weight[4];
        load_values(x, args.input + at);
#if defined(GATED)
        load_values(weight, args.gates + at);
        UNROLL for (int k = 0; k < 4; k++)
            weight[k] = sigmoid(weight[k]) * (1.f / STREAMS);
#elif defined(MIXES)
        const float mix = fmaf(args.weighted.scale, args.weighted.mixes[row * stride_of(MIXES) + s], bias[s]);
        UNROLL for (int k = 0; k < 4; k++)
            weight[k] = sigmoid(mix) + args.weighted.eps;
#else
        UNROLL for (int k = 0; k < 4; k++)
            weight[k] = 1.f / STREAMS;
#endif
        UNROLL for (int k = 0; k < 4; k++)
            sum[k] = fmaf(weight[k], x[k], sum[k]);
    }
    args.out.store(row, WIDTH, column, sum, column < WIDTH);
}
