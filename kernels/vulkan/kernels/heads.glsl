// Work on whole heads, of which each thread holds four consecutive values. The whole block calls these together.
//
// As turns.glsl; HEAD (its width); ADJACENT; ROPE_OFFSET.
#include "lanes.glsl"
#include "turns.glsl"

#define HEAD_LANES (HEAD / 4)
#define BLOCK_HEADS (THREADS / HEAD_LANES)
#define HEAD_COLUMN (THREAD % HEAD_LANES * 4)

shared vec4 exchanged[THREADS];

void publish(vec4 x) {
    barrier();
    exchanged[THREAD] = x;
    barrier();
}

// `weights` may be null.
vec4 normalize_head(vec4 x, Address weights, float eps) {
    const vec4 weight = weights != NULL ? f32x4(weights + 4 * HEAD_COLUMN) : vec4(1);
    return x * rms_factor(add_products(x, x, 0), HEAD_LANES, HEAD, eps) * weight;
}

// Multiplies each run of `width` values by the Hadamard matrix.
vec4 hadamard(vec4 x, const int width) {
    x = x.xxzz + vec4(x.y, -x.y, x.w, -x.w);
    x = x.xyxy + vec4(x.zw, -x.zw);
    UNROLL for (int mask = 1; mask < width / 4; mask *= 2) {
        if (mask >= SUBGROUP) publish(x);
        const vec4 other = mask < SUBGROUP ? subgroupShuffleXor(x, mask) : exchanged[THREAD ^ mask];
        x = (THREAD & mask) != 0 ? other - x : x + other;
    }
    return x * inversesqrt(float(width));
}

// A negative cell turns it back.
vec4 turn_head(vec4 x, Turns turns, int row, int cell) {
#if PAIRS > 0
    if (ADJACENT == 0) publish(x);
    const vec4 before = x;
    UNROLL for (int i = 0; i < 4; i++) {
        const int at = HEAD_COLUMN + i - ROPE_OFFSET;
        if (at < 0 || at >= 2 * PAIRS) continue;
        const bool second = ADJACENT != 0 ? i % 2 == 1 : at >= PAIRS;
        const vec2 angle = angle_of(turns, ADJACENT != 0 ? at / 2 : second ? at - PAIRS : at, row, cell);
        const int partner = 4 * THREAD + i + (second ? -PAIRS : PAIRS);
        const float other = ADJACENT != 0 ? before[i ^ 1] : exchanged[partner / 4][partner % 4];
        x[i] = fma(x[i], angle.x, (second ? other : -other) * angle.y);
    }
#endif
    return x;
}
