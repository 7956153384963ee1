// Reads a range of memory as fast as the device can, to measure its bandwidth.
#include "common.cuh"

struct Args {
    const uint4* from;
    u64 count;
    u32* sink; // null: it only keeps the loads alive
};

KERNEL(512, 1) read_all(const Args args) {
    u32 sum = 0;
    _Pragma("unroll 8") for (u64 at = blockIdx.x * 512 + threadIdx.x; at < args.count; at += gridDim.x * 512) {
        const uint4 x = load_constant<uint4>(args.from + at);
        sum ^= x.x ^ x.y ^ x.z ^ x.w;
    }
    if (sum == 0x5eed && args.sink) *args.sink = sum;
}
