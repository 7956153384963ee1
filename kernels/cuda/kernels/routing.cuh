// What the kernels of the experts operation pass to each other. A pair is one choice of one row: row · USED + rank.
#pragma once
#include "common.cuh"

// Decode: one expert, and up to eight of the pairs that chose it. A job with no pairs is skipped.
struct alignas(16) Job {
    const u8* weights;
    int count;
    ulonglong2 pairs; // 16 bits each

    DEVICE int pair(int i) const { return (i < 4 ? pairs.x : pairs.y) >> i % 4 * 16 & 0xffff; }
};

// One warp reads for the block, since L2 serves the readers of one line one after another.
DEVICE Job load_job(const Job* job) {
    __shared__ Job copy;
    if (threadIdx.x < 2)
        reinterpret_cast<uint4*>(&copy)[threadIdx.x] =
            load_fresh<uint4>(reinterpret_cast<const uint4*>(job) + threadIdx.x);
    __syncthreads();
    return copy;
}

// Prompts: one expert, and a run of the list of pairs that chose it.
struct alignas(16) PromptJob {
    int expert;
    int first;
    int count;
};
