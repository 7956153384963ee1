// Chooses a row's experts and their weights, in the order of arithmetic that `strata_ops::exact` fixes.
//
// EXPERTS; USED; SCORING; SHARPNESS; SCALE; and whether the router has each of its parts: BIASED, CHOSEN and GAINED.
#pragma once
#include "common.cuh"

enum Scoring { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

struct Pick {
    int expert;
    float weight;
};

// A softmax ranks by the logits themselves.
DEVICE float score_of(float logit) {
    return SCORING == SIGMOID ? exact_sigmoid(logit) : SCORING == ROOT_SOFTPLUS ? sqrtf(exact_softplus(logit)) : logit;
}

struct Router {
    const float* bias;
    const float* chosen;
    const float* gains;

    DEVICE void prefetch(int threads) const {
        if (BIASED) prefetch_range(bias, 4 * EXPERTS, threadIdx.x, threads);
        if (GAINED) prefetch_range(gains, 4 * EXPERTS, threadIdx.x, threads);
    }

    // Lane i gets the expert of rank i, and what it was ranked by.
    DEVICE Pick rank(const float* logits) const {
        // Keys order as the floats do, and 0 is below them all.
        constexpr int PER_LANE = ceil_div(EXPERTS, 32);
        u32 keys[PER_LANE];
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const int expert = 32 * i + lane_id();
            const u32 bits = expert < EXPERTS ? bits_of(score_of(logits[expert]) + (BIASED ? bias[expert] : 0.f)) : 0;
            keys[i] = expert < EXPERTS ? most(bits >> 31 ? ~bits : bits | 1u << 31, 1u) : 0;
        }
        int own = 0;
        u32 own_key = 0;
        NO_UNROLL for (int place = 0; place < USED; place++) {
            u32 best = 0, index = 0;
            UNROLL for (int i = 0; i < PER_LANE; i++) {
                if (keys[i] > best) best = keys[i], index = 32 * i + lane_id();
            }
            const u32 top = warp_max(best), expert = ~warp_max(best == top ? ~index : 0);
            UNROLL for (int i = 0; i < PER_LANE; i++) {
                if (expert == u32(32 * i + lane_id())) keys[i] = 0;
            }
            if (lane_id() == place) own = expert, own_key = top;
        }
        return {own, float_of(own_key >> 31 ? own_key ^ 1u << 31 : ~own_key)};
    }

    // A whole warp calls it, with the row's logits. Lane i gets pick i.
    DEVICE Pick pick(int row, const float* logits) const {
        const Pick ranked =
            CHOSEN ? Pick{int(chosen[row * stride_of(USED) + least(lane_id(), USED - 1)]), 0} : rank(logits);
        float p = CHOSEN || BIASED ? score_of(logits[ranked.expert]) : ranked.weight;
        if (SCORING == SOFTMAX) p = exact_exp(scaled(p - shuffle(p, 0), SHARPNESS));
        float sum = shuffle(p, 0);
        UNROLL for (int place = 1; place < USED; place++)
            sum += shuffle(p, place);
        const float weight = scaled(p / sum, SCALE);
        return {ranked.expert, GAINED ? weight * gains[ranked.expert] : weight};
    }
};
