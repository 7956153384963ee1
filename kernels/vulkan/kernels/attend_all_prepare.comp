// Normalises a row's queries, keys and values, and turns the first two, and stores all as f16. A block takes a row, and
// a thread two neighbouring pairs at a time.
//
// As turns.glsl; HEADS; SECTIONS; NORMED.
#include "turns.glsl"

#define HEAD (2 * PAIRS)
#define APART (PAIRS / SECTIONS)

shared vec2 angles[PAIRS];
shared float factors[3 * HEADS];

vec2 raw(int head, int column) {
    const Address part = head < HEADS ? arg_q : head < 2 * HEADS ? arg_k : arg_v;
    return f32x2(value_at(part, BLOCK_X, HEADS * HEAD, head % HEADS * HEAD + column));
}

vec2 normed(int head, int column) {
    const Address norm = head < HEADS ? arg_q_norm : head < 2 * HEADS ? arg_k_norm : arg_v_norm;
    return raw(head, column) * factors[head] * (norm != NULL ? f32x2(norm + 4 * column) : vec2(1));
}

void main() {
    if (THREAD < PAIRS) angles[THREAD] = angle_of(Turns(arg_turns_pairs, arg_turns_positions), THREAD, BLOCK_X, 0);
    for (int head = THREAD; head < 3 * HEADS; head += THREADS) {
        float squares = 0;
        for (int column = 0; NORMED != 0 && column < HEAD; column += 2)
            squares += dot(raw(head, column), raw(head, column));
        factors[head] = NORMED != 0 ? inversesqrt(squares / HEAD + arg_eps) : 1;
    }
    barrier();
    for (int item = THREAD; item < 3 * HEADS * PAIRS / 2; item += THREADS) {
        const int head = item / (PAIRS / 2), pair = item % (PAIRS / 2) * 2, column = pair + pair / APART * APART;
        const vec4 turn = head < 2 * HEADS ? vec4(angles[pair], angles[pair + 1]) : vec4(1, 0, 1, 0);
        const vec2 a = normed(head, column), b = normed(head, column + APART);
        const Address to = item_at(arg_out, BLOCK_X, 6 * HEADS * HEAD) + 2 * (head * HEAD + column);
        u32(to) = to_halves(fma(a, turn.xz, -b * turn.yw));
        u32(to + 2 * APART) = to_halves(fma(b, turn.xz, a * turn.yw));
    }
}
