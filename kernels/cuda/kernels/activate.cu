// out = silu(gate) · up if GATED, and otherwise out = gate, which only gives it its int8 form. Blocks along y take a
// row each, and a thread four values.
//
// WIDTH; GATED; Local (a type).
#include "quantized.cuh"

struct Args {
    const Local* gate;
    const Local* up;
    Output<Local> out;
};

KERNEL(256, 1) activate(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int row = blockIdx.y, column = 4 * (blockIdx.x * 256 + threadIdx.x);
    const u64 at = u64(row) * stride_of(WIDTH) + column;
    float x[4] = {}, up[4] = {};
    if (column < WIDTH) load_values(x, args.gate + at);
    if (column < WIDTH && GATED) load_values(up, args.up + at);
    UNROLL for (int i = 0; GATED && i < 4; i++) x[i] = exact_swiglu(x[i], up[i]);
    args.out.store(row, WIDTH, column, x, column < WIDTH);
}
