// out = silu(gate) · up, four values to a thread.
//
// Local (a type).
#include "common.cuh"

struct Args {
    const Local* gate;
    const Local* up;
    Local* out;
    int count;
};

KERNEL(256, 1) swiglu(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int at = 4 * (blockIdx.x * 256 + threadIdx.x);
    if (at >= args.count) return;
    float gate[4], up[4];
    load_values(gate, args.gate + at);
    load_values(up, args.up + at);
    UNROLL for (int i = 0; i < 4; i++) gate[i] = exact_swiglu(gate[i], up[i]);
    store_values(args.out + at, gate);
}
