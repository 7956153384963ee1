// `strata_ops::sift`: a block takes a tile of a row of logits, and a thread 16 consecutive tokens. The sieve is read
// from the host's memory, and the results are written there.
#include "block_max.glsl"
#include "lanes.glsl"

#define OWN 16
#define TILE (THREADS * OWN)
#define FIRST (BLOCK_X * TILE + OWN * THREAD)
#define EACH_TOKEN UNROLL for (int i = 0; i < OWN; i++)

shared float changed[TILE], totals[THREADS / SUBGROUP];
float x[OWN];

uvec2 best_below(uvec2 ceiling) {
    uvec2 best = uvec2(0);
    EACH_TOKEN {
        const uvec2 key = token_key(FIRST + i, x[i]);
        if (is_less(key, ceiling) && is_less(best, key)) best = key;
    }
    return best;
}

// The sum over the threads before this one, and over all.
float sum_before(float value, out float total) {
    float before = subgroupExclusiveAdd(value);
    if (gl_SubgroupInvocationID == SUBGROUP - 1) totals[gl_SubgroupID] = before + value;
    barrier();
    total = 0;
    UNROLL for (int i = 0; i < THREADS / SUBGROUP; i++) {
        if (i == gl_SubgroupID) before += total;
        total += totals[i];
    }
    return before;
}

void apply_changes(int start, int end) {
    EACH_TOKEN changed[OWN * THREAD + i] = x[i];
    barrier();
    for (int i = start + THREAD; i < end; i += THREADS) {
        const uvec4 change = u32x4(arg_changes + 16 * i); // the token, its bias, its divisor and its penalty
        const vec3 by = uintBitsToFloat(change.yzw);
        const float logit = changed[change.x % TILE] + by.x;
        changed[change.x % TILE] = (logit > 0 ? divide(logit, by.y) : logit * by.y) - by.z;
    }
    barrier();
    EACH_TOKEN x[i] = changed[OWN * THREAD + i];
}

void main() {
    const uint allowed = arg_mask != NULL ? uint(u16(arg_mask + FIRST / OWN * 2)) : ~0u;
    UNROLL for (int i = 0; i < OWN; i += 4) {
        const vec4 four = FIRST < arg_vocabulary ? f32x4(item_at(arg_logits, FIRST + i, 4)) : vec4(0);
        x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
    const int start = arg_starts(BLOCK_X), end = arg_starts(BLOCK_X + 1);
    if (start < end) apply_changes(start, end);

    // A tile's results: the largest logit, two masses, the probed logit, and the drawn token with its logit.
    const Address tile = arg_tiles + 24 * BLOCK_X;
    const uvec2 lowest = arg_has_above != 0 ? token_key(arg_above_token, arg_above_logit) : uvec2(0);
    EACH_TOKEN {
        if (FIRST + i >= arg_vocabulary || (allowed >> i & 1u) == 0 || !is_less(lowest, token_key(FIRST + i, x[i])))
            x[i] = NEGATIVE_INFINITY;
        if (FIRST + i == arg_probe) f32(tile + 12) = x[i];
    }
    uvec2 own = best_below(uvec2(~0u)), top = block_max(own, 0);
    const float largest = max(float_of_key(top.x), -3.40282347e38);
    int turn = 1;
    NO_UNROLL for (int place = 0; place < arg_count; place++, turn ^= 1) {
        if (own == top) {
            u32x2(arg_best + 8 * (BLOCK_X * arg_count + place)) = uvec2(~top.y, floatBitsToUint(float_of_key(top.x)));
            own = best_below(top);
        }
        top = block_max(own, turn);
    }
    if (THREAD == 0) f32(tile) = largest;
    if (arg_inverse_temperature == 0) return;

    float weights[OWN], plain = 0, tempered = 0, total;
    EACH_TOKEN {
        plain += exp2((x[i] - largest) * LOG2_E);
        tempered += weights[i] = exp2((x[i] - largest) * arg_inverse_temperature * LOG2_E);
    }
    plain = lanes_sum(plain, THREADS);
    // The draw is the last token with a weight that starts no later than the share of the total.
    float before = sum_before(tempered, total);
    uvec2 drawn = uvec2(0);
    EACH_TOKEN {
        if (weights[i] > 0 && before <= arg_share * total) drawn = uvec2(FIRST + i, floatBitsToUint(x[i]));
        before += weights[i];
    }
    drawn = block_max(drawn, turn);
    if (THREAD == 0) f32(tile + 4) = plain, f32(tile + 8) = total, u32x2(tile + 16) = drawn;
}
