// Chooses the experts of a block's rows and their weights, in the order of arithmetic that `strata_ops::exact` fixes.
//
// ROUTED_ROWS, the most in a block; EXPERTS; USED; SCORING; SHARPNESS; SCALE; RENORMALIZED; EXPERT_GROUPS and
// USED_GROUPS; and whether the router has each of its parts: BIASED and CHOSEN.

#define SOFTMAX 0
#define SIGMOID 1
#define ROOT_SOFTPLUS 2
#define PER_LANE CEIL_DIV(EXPERTS, SUBGROUP)

// For each of the block's pairs.
shared int picked[ROUTED_ROWS * USED];
shared float scores[ROUTED_ROWS * USED];
// For each of its rows, the sum of a softmax that is not renormalized.
shared float totals[ROUTED_ROWS];

// A softmax ranks by the logits themselves.
float score_of(int row, int expert) {
    const float logit = f32(value_at(arg_logits, row, STRIDE_OF(EXPERTS), expert));
    return SCORING == SIGMOID ? exact_sigmoid(logit) : SCORING == ROOT_SOFTPLUS ? root(exact_softplus(logit)) : logit;
}

#define GROUP_OF(i) ((SUBGROUP * (i) + gl_SubgroupInvocationID) / (EXPERTS / EXPERT_GROUPS))

// Takes the experts of all but the best groups out of the running.
void drop_groups(inout uint keys[PER_LANE]) {
    const uint lane = gl_SubgroupInvocationID;
    uint worths[EXPERT_GROUPS], kept = 0;
    UNROLL for (uint group = 0; group < EXPERT_GROUPS; group++) {
        uint first = 0, second = 0;
        UNROLL for (uint i = 0; i < PER_LANE; i++) {
            const uint key = GROUP_OF(i) == group ? keys[i] : 0;
            second = max(second, min(first, key)), first = max(first, key);
        }
        const uint top = subgroupMax(first);
        const bool leads = subgroupMax(first == top ? lane : 0) == lane;
        worths[group] = key_of(float_of_key(top) + float_of_key(subgroupMax(leads ? second : first)));
    }
    UNROLL for (uint group = 0; group < EXPERT_GROUPS; group++) {
        uint better = 0;
        UNROLL for (uint other = 0; other < EXPERT_GROUPS; other++)
            better += uint(other < group ? worths[other] >= worths[group] : worths[other] > worths[group]);
        kept |= uint(better < USED_GROUPS) << group;
    }
    UNROLL for (uint i = 0; i < PER_LANE; i++) {
        if ((kept >> GROUP_OF(i) % 32 & 1u) == 0) keys[i] = 0;
    }
}

// A subgroup ranks a row.
void rank_row(int row, int first_pair) {
    const uint lane = gl_SubgroupInvocationID;
    uint keys[PER_LANE]; // 0 is below them all
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        const int expert = SUBGROUP * i + int(lane), known = min(expert, EXPERTS - 1);
        const float score = score_of(row, known) + (BIASED != 0 ? f32(arg_router_bias + 4 * known) : 0);
        keys[i] = expert < EXPERTS ? max(key_of(score), 1) : 0;
    }
#if EXPERT_GROUPS > 1
    drop_groups(keys);
#endif
    NO_UNROLL for (int place = 0; place < USED; place++) {
        uint best = 0, index = 0;
        UNROLL for (uint i = 0; i < PER_LANE; i++) {
            if (keys[i] > best) best = keys[i], index = SUBGROUP * i + lane;
        }
        const uint top = subgroupMax(best), expert = subgroupMin(best == top ? index : ~0u);
        UNROLL for (uint i = 0; i < PER_LANE; i++) {
            if (expert == SUBGROUP * i + lane) keys[i] = 0;
        }
        if (lane == 0) picked[first_pair + place] = int(expert), scores[first_pair + place] = float_of_key(top);
#if !RENORMALIZED && SCORING == SOFTMAX
        if (place > 0) continue;
        float total = 0;
        NO_UNROLL for (int other = int(lane % 8); other < EXPERTS; other += 8)
            total += exact_exp((score_of(row, other) - float_of_key(top)) * SHARPNESS);
        total = eight_sum(total);
        if (lane == 0) totals[first_pair / USED] = total;
#endif
    }
}

// Fills `picked`. The whole block calls it.
void pick(int first_row, int rows) {
#if !CHOSEN
    NO_UNROLL for (int row = int(gl_SubgroupID); row < rows; row += THREADS / SUBGROUP)
        rank_row(first_row + row, row * USED);
    barrier();
#endif
#if CHOSEN || BIASED
    NO_UNROLL for (int pair = THREAD; pair < rows * USED; pair += THREADS) {
        const int row = first_row + pair / USED;
        if (CHOSEN != 0) picked[pair] = int(f32(value_at(arg_router_chosen, row, STRIDE_OF(USED), pair % USED)));
        scores[pair] = score_of(row, picked[pair]);
    }
    barrier();
#endif
}

float weight_of(int pair) {
    const int first = pair / USED * USED;
    float own = 0, sum = 0;
    UNROLL for (int place = 0; place < USED; place++) {
        const float score = scores[first + place];
        const float p = SCORING == SOFTMAX ? exact_exp((score - scores[first]) * SHARPNESS) : score;
        sum += p, own = first + place == pair ? p : own;
    }
    if (RENORMALIZED == 0) sum = SCORING == SOFTMAX ? totals[pair / USED] : 1;
    return divide(own, sum) * SCALE;
}
