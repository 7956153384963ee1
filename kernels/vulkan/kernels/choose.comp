// Sums up rows of logits, so that greedy decoding need not fetch them. Blocks along x take a share of a row each, and
// write straight to the host: the largest logit, its token, and Σ exp(logit − largest), which is NaN if a logit is NaN
// or +∞.
#include "block_max.glsl"
#include "lanes.glsl"

#define EACH_FOUR                                                                                                      \
    for (int at = 4 * (BLOCK_X * THREADS + THREAD); at < arg_vocabulary; at += 4 * THREADS * int(gl_NumWorkGroups.x))

vec4 logits_at(int at) {
    const vec4 x = f32x4(value_at(arg_logits, BLOCK_Y, STRIDE_OF(arg_vocabulary), at));
    return mix(vec4(NEGATIVE_INFINITY), x, lessThan(at + ivec4(0, 1, 2, 3), ivec4(arg_vocabulary)));
}

void main() {
    float largest = -3e38, mass = 0;
    uint token = ~0u;
    EACH_FOUR {
        const vec4 x = logits_at(at);
        UNROLL for (int i = 0; i < 4; i++) {
            if (x[i] > largest) largest = x[i], token = at + i;
        }
    }
    const uvec2 best = block_max(token_key(token, largest), 0);
    largest = float_of_key(best.x);
    EACH_FOUR {
        const vec4 powers = exp2((logits_at(at) - largest) * LOG2_E);
        mass += (powers.x + powers.y) + (powers.z + powers.w);
    }
    mass = lanes_sum(mass, THREADS);
    const Address summary = arg_summaries + 16 * (BLOCK_Y * gl_NumWorkGroups.x + BLOCK_X);
    if (THREAD == 0) u32x4(summary) = uvec4(floatBitsToUint(largest), ~best.y, floatBitsToUint(mass), 0);
}
