// Decode: the convolution, the delta rule and the gated norm, for one value head of one segment. The block keeps the
// matrix in its registers. A segment's own rows are only logged, and the next segment brings the matrix up to date from
// that log.
//
// As delta.glsl.
#include "delta.glsl"

// Each 32 threads prepare one of these for a row. They take turns at the rows.
#define QUERY 0
#define KEY 1
#define VALUE 2
#define DECAY 3
#define FOURS_OF(row, part) (((row) * 4 + (part)) * 32)

shared vec4 prepared[MAX_WINDOW * 4 * 32], earlier[MAX_WINDOW * LOGGED_FOURS];
shared float strengths[MAX_WINDOW][SECTIONS];

vec2 pair_of(vec4 four) { return THREAD / 8 % 2 == 0 ? four.xy : four.zw; }

void prepare(Segment segment, int head, int i) {
    const int part = THREAD / 32 % 4, column = THREAD % 32 * 4, row = segment.first_row + i;
    vec4 x = vec4(0);
    if (i < segment.rows && part != DECAY) {
        const int channel = (part * KEY_HEADS + (part == VALUE ? head : key_head_of(head))) * HEAD + column;
        vec4 window[TAPS];
        UNROLL for (int tap = 0; tap < TAPS; tap++)
            window[tap] = input_or_history(segment, i + tap + 1 - TAPS, channel);
        x = convolve(load_taps(channel), load_bias(channel), window[0], window[1], window[2], window[3]);
        if (part == VALUE || is_first(head)) f32x4(history_at(segment.slot, segment.position + i, channel)) = window[3];
    } else if (i < segment.rows) {
        const float strength = strength_of(row, head, THREAD % SECTIONS);
        UNROLL for (int k = 0; k < LEAST(DECAYS, 4); k++)
            x[k] = decay_of(row, head * DECAYS + (column + k) % DECAYS);
        if (THREAD % 32 < SECTIONS) strengths[i][THREAD % SECTIONS] = strength;
    }
    const float factor = unit_factor(x);
    prepared[FOURS_OF(i, part) + THREAD % 32] = part <= KEY ? x * factor : x;
}

void main() {
    const Segment segment = segment_at(BLOCK_Y);
    const int head = BLOCK_X, value = THREAD / 8 * 2, replayed = segment.held + segment.replay, own_row = THREAD / 32;
    const Address matrix = matrix_at(segment.slot, head, value);
    load_state(matrix, segment.position > 0);
    // The last threads go first, since the first have a row to prepare.
    NO_UNROLL for (int item = THREADS - 1 - THREAD; item < replayed * LOGGED_FOURS; item += THREADS)
        earlier[item] =
            f32x4(logged_at(segment.slot, head, item / LOGGED_FOURS, segment.held) + item % LOGGED_FOURS * 16);
    const vec4 gate = own_row < segment.rows ? load_gate(segment.first_row + own_row, head) : vec4(0);
    NO_UNROLL for (int first = 0; first < segment.rows; first += THREADS / 128)
        prepare(segment, head, first + THREAD / 128);
    barrier();
    NO_UNROLL for (int start = 0; start < replayed * LOGGED_FOURS; start += LOGGED_FOURS) {
        fade(DECAYS_IN(earlier, start + 64, SECTION_OF(value)));
        learn(KEYS_IN(earlier, start), pair_of(earlier[start + 32 + value / 4]));
    }
    store_state(matrix);
    // A row's result takes the place of the earlier rows.
    barrier();
    NO_UNROLL for (int i = 0; i < segment.rows; i++) {
        const vec2 given = pair_of(prepared[FOURS_OF(i, VALUE) + value / 4]);
        const vec2 delta = advance(DECAYS_IN(prepared, FOURS_OF(i, DECAY), SECTION_OF(value)),
                                   KEYS_IN(prepared, FOURS_OF(i, KEY)), given, strengths[i][SECTION_OF(value)]);
        const vec2 result = add_skipped(state_times(KEYS_IN(prepared, FOURS_OF(i, QUERY))), head, value, given);
        const Address logged = logged_at(segment.slot, head, i, segment.firm);
        if (THREAD % 8 == 0) f32x2(logged + 4 * (HEAD + value)) = delta, earlier[64 * i + THREAD / 8] = result.xyxy;
        if (THREAD < 32) f32x4(logged + 16 * THREAD) = prepared[FOURS_OF(i, KEY) + THREAD];
        if (4 * THREAD < DECAYS) f32x4(logged + 16 * (64 + THREAD)) = prepared[FOURS_OF(i, DECAY) + THREAD];
    }
    barrier();
    const int at = 2 * THREAD % (64 * MAX_WINDOW);
    finish(segment.first_row + own_row, head, vec4(earlier[at].xy, earlier[at + 1].xy), gate, own_row < segment.rows);
}
