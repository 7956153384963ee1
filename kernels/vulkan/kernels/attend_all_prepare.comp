// Adds the bias to a row's queries, keys and values, and turns the first two, and stores all as f16. A block takes a
// row, and a thread two neighbouring pairs at a time.
//
// As turns.glsl; HEADS.
#include "turns.glsl"

#define HEAD (2 * PAIRS)

shared vec2 angles[PAIRS];

vec2 biased(int column) {
    return f32x2(value_at(arg_qkv, BLOCK_X, 3 * HEADS * HEAD, column)) +
           (arg_bias != NULL ? f32x2(arg_bias + 4 * column) : vec2(0));
}

void main() {
    if (THREAD < PAIRS) angles[THREAD] = angle_of(Turns(arg_turns_pairs, arg_turns_positions), THREAD, BLOCK_X, 0);
    barrier();
    for (int item = THREAD; item < 3 * HEADS * PAIRS / 2; item += THREADS) {
        const int head = item / (PAIRS / 2), pair = item % (PAIRS / 2) * 2, column = head * HEAD + pair;
        const vec4 turn = head < 2 * HEADS ? vec4(angles[pair], angles[pair + 1]) : vec4(1, 0, 1, 0);
        const vec2 a = biased(column), b = biased(column + PAIRS);
        const Address to = item_at(arg_out, BLOCK_X, 6 * HEADS * HEAD) + 2 * column;
        u32(to) = to_halves(fma(a, turn.xz, -b * turn.yw));
        u32(to + 2 * PAIRS) = to_halves(fma(b, turn.xz, a * turn.yw));
    }
}
