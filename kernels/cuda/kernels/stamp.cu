// Notes the time at which all earlier kernels had ended. A profile puts one after each kernel. The next starts only
// then, or it would load its weights in the time of the one before.
#include "common.cuh"

struct Args {
    u64* time;
};

KERNEL(32, 1) stamp(const Args args) {
    await_earlier_kernels();
    const u64 now = nanoseconds();
    release_next_kernel();
    if (threadIdx.x == 0) *args.time = now;
}
