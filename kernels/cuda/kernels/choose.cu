// Sums up rows of logits, so that greedy decoding need not fetch them. Blocks along x take every gridDim.x-th run of a
// row, and write straight to the host, which merges their summaries.
#include "common.cuh"

constexpr int THREADS = 512;

struct alignas(16) Summary {
    float largest;
    u32 token;
    float mass; // Σ exp(logit − largest); NaN if a logit is NaN or +∞
};

struct Args {
    const float* logits;
    Summary* summaries;
    int vocabulary;
};

DEVICE Summary merge(Summary a, Summary b) {
    const bool second = b.largest > a.largest || (b.largest == a.largest && b.token < a.token);
    const Summary best = second ? b : a, other = second ? a : b;
    return {best.largest, best.token, fmaf(other.mass, fast_exp2((other.largest - best.largest) * LOG2_E), best.mass)};
}

DEVICE Summary merge_warp(Summary s) {
    UNROLL for (int mask = 1; mask < 32; mask *= 2) {
        s = merge(s, {shuffle_xor(s.largest, mask), shuffle_xor(s.token, mask), shuffle_xor(s.mass, mask)});
    }
    return s;
}

KERNEL(THREADS, 1) choose(const Args args) {
    __shared__ Summary warps[THREADS / 32];
    release_next_kernel();
    await_earlier_kernels();
    const float* logits = args.logits + u64(blockIdx.y) * stride_of(args.vocabulary);
    const Summary nothing = {-3e38f, ~0u, 0};
    Summary summary = nothing;
    for (int at = 8 * (blockIdx.x * THREADS + threadIdx.x); at < args.vocabulary; at += 8 * gridDim.x * THREADS) {
        float x[8];
        load_values(x, logits + at);
        UNROLL for (int i = 0; i < 8; i++) {
            // A NaN or +∞ gives a mass of NaN, and −∞ one that the merge weighs with 0.
            if (at + i < args.vocabulary)
                summary = merge(summary, {x[i], u32(at + i), x[i] < 0 ? 1 : 1 + (x[i] - x[i])});
        }
    }
    summary = merge_warp(summary);
    if (lane_id() == 0) warps[warp_id()] = summary;
    __syncthreads();
    summary = merge_warp(lane_id() < THREADS / 32 ? warps[lane_id()] : nothing);
    if (threadIdx.x == 0) args.summaries[blockIdx.y * gridDim.x + blockIdx.x] = summary;
}
