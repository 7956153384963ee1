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

struct Pick {
    int expert;
    float weight;
};

// A warp picks the TOP best of a row's COUNT logits. Lane i gets the pick of rank i.
template <int COUNT, int TOP> DEVICE Pick pick_experts(const float* logits) {
    // Keys order as the floats do, and 0 is below them all.
    constexpr int PER_LANE = ceil_div(COUNT, 32);
    u32 keys[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        const int expert = 32 * i + lane_id();
        const u32 bits = expert < COUNT ? bits_of(logits[expert] + 0.f) : 0;
        keys[i] = expert < COUNT ? most(bits >> 31 ? ~bits : bits | 1u << 31, 1u) : 0;
    }
    int chosen = 0;
    u32 chosen_key = 0;
    NO_UNROLL for (int rank = 0; rank < TOP; rank++) {
        u32 best = 0, index = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            if (keys[i] > best) best = keys[i], index = 32 * i + lane_id();
        }
        const u32 top = warp_max(best), expert = ~warp_max(best == top ? ~index : 0);
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            if (expert == u32(32 * i + lane_id())) keys[i] = 0;
        }
        if (lane_id() == rank) chosen = expert, chosen_key = top;
    }
    const float logit = float_of(chosen_key >> 31 ? chosen_key ^ 1u << 31 : ~chosen_key);
    const float e = exact_exp(logit - shuffle(logit, 0));
    float sum = shuffle(e, 0);
    UNROLL for (int rank = 1; rank < TOP; rank++) sum += shuffle(e, rank);
    return {chosen, e / sum};
}
