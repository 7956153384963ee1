// out = activation(SCALE · gate, up), where up is 1 unless GATED. If SCALE is not defined, out = gate, which also gives
// it its int8 form. Blocks along x take a row each, and a thread four values.
//
// WIDTH; PITCH: from one row of the inputs to the next; THREADS; SCALE, and with it GATED and as activation.cuh.
#include "quantized.cuh"
#ifdef SCALE
#include "activation.cuh"
#endif

struct Args {
    const float* gate;
    const float* up;
    Activations out;
};

KERNEL(THREADS, 1) activate(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    const u64 at = u64(row) * PITCH + column;
    float x[4] = {};
    if (column < WIDTH) load_values(x, args.gate + at);
#ifdef SCALE
    float up[4] = {};
    if (column < WIDTH && GATED) load_values(up, args.up + at);
    UNROLL for (int i = 0; i < 4; i++)
        x[i] = activation(scaled(x[i], SCALE), GATED ? up[i] : 1);
#endif
    args.out.store(row, WIDTH, column, x, column < WIDTH);
}
