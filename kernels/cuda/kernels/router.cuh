// Chooses a row's experts and their weights, in the order of arithmetic that `strata_ops::exact` fixes.
//
// EXPERTS; USED; SCORING; SHARPNESS; SCALE; RENORMALIZED; EXPERT_GROUPS and USED_GROUPS; and whether the router has
// each of its parts: BIASED and CHOSEN.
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

constexpr int PER_LANE = ceil_div(EXPERTS, 32);

// Keys order as the floats do, and 0 is below them all.
DEVICE u32 key_of(float x) { return most(bits_of(x) >> 31 ? ~bits_of(x) : bits_of(x) | 1u << 31, 1u); }
DEVICE float float_of_key(u32 key) { return float_of(key >> 31 ? key ^ 1u << 31 : ~key); }

// Takes the experts of all but the best groups out of the running.
DEVICE void drop_groups(u32 (&keys)[PER_LANE]) {
    const auto group_of = [](int i) { return (32 * i + lane_id()) / (EXPERTS / EXPERT_GROUPS); };
    u32 own = 0; // what the group of the lane's number is worth
    UNROLL for (int group = 0; group < EXPERT_GROUPS; group++) {
        u32 first = 0, second = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const u32 key = group_of(i) == group ? keys[i] : 0;
            second = most(second, least(first, key)), first = most(first, key);
        }
        const u32 top = warp_max(first);
        const bool leads = warp_max(first == top ? lane_id() : 0) == lane_id();
        const u32 worth = key_of(float_of_key(top) + float_of_key(warp_max(leads ? second : first)));
        if (lane_id() == group) own = worth;
    }
    int better = 0;
    UNROLL for (int group = 0; group < EXPERT_GROUPS; group++) {
        const u32 other = shuffle(own, group);
        better += other > own || (other == own && group < lane_id());
    }
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        if (shuffle(better, group_of(i) % 32) >= USED_GROUPS) keys[i] = 0;
    }
}

struct Router {
    const float* bias;
    const float* chosen;

    DEVICE void prefetch(int threads) const {
        if (BIASED) prefetch_range(bias, 4 * EXPERTS, threadIdx.x, threads);
    }

    // Lane i gets the expert of rank i, and what it was ranked by.
    DEVICE Pick rank(const float* logits) const {
        u32 keys[PER_LANE];
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const int expert = 32 * i + lane_id();
            keys[i] = expert < EXPERTS ? key_of(score_of(logits[expert]) + (BIASED ? bias[expert] : 0.f)) : 0;
        }
        if (EXPERT_GROUPS > 1) drop_groups(keys);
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
        return {own, float_of_key(own_key)};
    }

    // A whole warp calls it, with the row's logits. Lane i gets pick i.
    DEVICE Pick pick(int row, const float* logits) const {
        const Pick ranked =
            CHOSEN ? Pick{int(chosen[row * stride_of(USED) + least(lane_id(), USED - 1)]), 0} : rank(logits);
        float p = CHOSEN || BIASED ? score_of(logits[ranked.expert]) : ranked.weight;
        const float top = shuffle(p, 0);
        const auto power = [&](float logit) { return exact_exp(scaled(logit - top, SHARPNESS)); };
        if (SCORING == SOFTMAX) p = power(p);
        float sum = RENORMALIZED ? shuffle(p, 0) : SCORING == SOFTMAX ? 0 : 1;
        UNROLL for (int place = 1; RENORMALIZED && place < USED; place++)
            sum += shuffle(p, place);
        if (!RENORMALIZED && SCORING == SOFTMAX) {
            for (int expert = lane_id() % 8; expert < EXPERTS; expert += 8) sum += power(logits[expert]);
            sum = lanes_sum<8>(sum);
        }
        return {ranked.expert, scaled(p / sum, SCALE)};
    }
};
