// Notes the time at which all earlier kernels had ended. A profile puts one after each kernel, which keeps their
// overlap.
#include "common.cuh"

struct Args {
    u64* time;
};

KERNEL(32, 1) stamp(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    if (threadIdx.x == 0) *args.time = nanoseconds();
}
