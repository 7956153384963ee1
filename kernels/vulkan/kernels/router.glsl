// Chooses the experts of a block's rows and their weights, in the order of arithmetic that `strata_ops::exact` fixes.
//
// ROUTED_ROWS, the most in a block; EXPERTS; USED; SCORING; SHARPNESS; SCALE; and whether the router has each of its
// parts: BIASED, CHOSEN and GAINED.

#define SOFTMAX 0
#define SIGMOID 1
#define ROOT_SOFTPLUS 2
#define PER_LANE CEIL_DIV(EXPERTS, SUBGROUP)

// For each of the block's pairs.
shared int picked[ROUTED_ROWS * USED];
shared float scores[ROUTED_ROWS * USED];

// A softmax ranks by the logits themselves.
float score_of(int row, int expert) {
    const float logit = f32(value_at(arg_logits, row, STRIDE_OF(EXPERTS), expert));
    return SCORING == SIGMOID ? exact_sigmoid(logit) : SCORING == ROOT_SOFTPLUS ? root(exact_softplus(logit)) : logit;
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
    const float weight = divide(own, sum) * SCALE;
    return GAINED != 0 ? weight * f32(arg_router_gains + 4 * picked[pair]) : weight;
}
