// The shape, weights and state of one delta-rule operation.
//
// KEY_HEADS; VALUE_HEADS; INPUTS: 1, or 3 where queries, keys and values come apart; BY_KEY: each key has a decay of
// its own; GATE (a function); FLOOR, if defined, bounds the logarithm of the decay; GROUPED: the order of heads is not
// `HeadOrder::Tiled`; JOINED: it is `HeadOrder::Joined`; MAMBA: the update is that.
#include "lanes.glsl"
#include "quantized.glsl"

#define HEAD 128
#define TAPS 4
#define CHANNELS ((2 * KEY_HEADS + VALUE_HEADS) * HEAD)
#define SECTIONS (1 + MAMBA) // of a head's values, which have rates of their own
#define SECTION_OF(value) ((value) / (HEAD / SECTIONS))
#define DECAYS (BY_KEY != 0 ? HEAD : SECTIONS) // of one head
#define GROUP (VALUE_HEADS / KEY_HEADS)
#define QUERY_SCALE 0.08838834764 // 1 / sqrt(HEAD)

// A sequence's state has a matrix for each head, by value and key; the convolution's inputs by position, for a window
// and the taps before it; and a log of tentative rows. A row of a log is its effect on one head: a key, a delta and the
// decays. It reaches the matrix with the next batch, so that a step can be run again.
#define HISTORY (MAX_WINDOW + TAPS - 1)
#define LOGGED_FOURS (2 * HEAD / 4 + CEIL_DIV(DECAYS, 4))

Address state_of(int slot) { return arg_delta_memory_states + slot * arg_delta_memory_slot_bytes; }

Address history_at(int slot, int position, int channel) {
    return value_at(state_of(slot) + 4 * VALUE_HEADS * HEAD * HEAD, position % HISTORY, CHANNELS, channel);
}

// Of a segment's row `i`, when `firm` of its rows are.
Address logged_at(int slot, int head, int i, int firm) {
    if (i < firm)
        return item_at(arg_delta_memory_held + slot * arg_delta_memory_slot_bytes, head * MAX_WINDOW + i,
                       16 * LOGGED_FOURS);
    return item_at(history_at(slot, 0, HISTORY * CHANNELS), head * (MAX_WINDOW - 1) + i - firm, 16 * LOGGED_FOURS);
}

int key_head_of(int head) { return GROUPED != 0 ? head / GROUP : head % KEY_HEADS; }
// Whether a value head is the first of its key head.
bool is_first(int head) { return GROUPED != 0 ? head % GROUP == 0 : head < KEY_HEADS; }
// Which of the inputs holds a channel.
int input_of(int channel) { return min(channel / (KEY_HEADS * HEAD), INPUTS - 1); }

// In a joined buffer, the channels of z count after all others.
vec4 load_input(int row, int channel) {
#if JOINED
    const int part = channel / HEAD, head = part - 2 * KEY_HEADS;
    const int key = head < 0 ? part % KEY_HEADS : head % VALUE_HEADS / GROUP;
    const int within = head < 0 ? part / KEY_HEADS : 2 + head / VALUE_HEADS * GROUP + head % GROUP;
    return f32x4(value_at(arg_delta_qkv(0), (row * KEY_HEADS + key) * (2 + 2 * GROUP) + within, HEAD, channel % HEAD));
#else
    const int which = input_of(channel), width = INPUTS == 1 ? CHANNELS : (which < 2 ? KEY_HEADS : VALUE_HEADS) * HEAD;
    return f32x4(value_at(arg_delta_qkv(which), row, width, channel - which * KEY_HEADS * HEAD));
#endif
}

// The inputs at a row of a segment, which may lie before its first.
vec4 input_or_history(Segment segment, int index, int channel) {
    if (index >= 0) return load_input(segment.first_row + index, channel);
    return segment.position + index < 0 ? vec4(0) : f32x4(history_at(segment.slot, segment.position + index, channel));
}

// A column for each tap, of four channels.
mat4 load_taps(int channel) {
    const Address at = arg_delta_conv(input_of(channel)) + 16 * (channel - input_of(channel) * KEY_HEADS * HEAD);
    return transpose(mat4(f32x4(at), f32x4(at + 16), f32x4(at + 32), f32x4(at + 48)));
}

#if MAMBA
vec4 load_bias(int channel) {
    return f32x4(arg_delta_mamba_conv_bias(input_of(channel)) + 4 * (channel - input_of(channel) * KEY_HEADS * HEAD));
}

// Adds to a result what passes by the state.
vec2 add_skipped(vec2 read, int head, int value, vec2 given) {
    return fma(vec2(f32(arg_delta_mamba_skip + 4 * (head * SECTIONS + SECTION_OF(value)))), given, read);
}
#else
#define load_bias(channel) vec4(0)
#define add_skipped(read, head, value, given) (read)
#endif

vec4 convolve(mat4 taps, vec4 bias, vec4 a, vec4 b, vec4 c, vec4 d) {
    const vec4 sum = fma(taps[3], d, fma(taps[2], c, fma(taps[1], b, taps[0] * a)));
    return silu(MAMBA != 0 ? sum + bias : sum);
}

// What makes a query or a key a unit vector. Each of 32 threads has four values, and the whole block calls it.
float unit_factor(vec4 x) { return MAMBA != 0 ? 1 : inversesqrt(lanes_sum(add_products(x, x, 0), 32) + arg_delta_eps); }

int grouped_beta(int head) { return head + head / GROUP * GROUP; }

// `index` counts the decays of all heads.
float rate_of(int row, int index) {
    const Address at = GROUPED != 0 && MAMBA == 0
                           ? value_at(arg_delta_alpha, row, STRIDE_OF(2 * VALUE_HEADS), grouped_beta(index) + GROUP)
                           : value_at(arg_delta_alpha, row, STRIDE_OF(VALUE_HEADS * DECAYS), index);
    return f32(at) + f32(arg_delta_dt_bias + 4 * index);
}

float decay_of(int row, int index) {
    const float x = rate_of(row, index), a = f32(arg_delta_a + 4 * (BY_KEY != 0 ? index / HEAD : index));
#ifdef FLOOR
    return exact_exp(FLOOR / (1 + exact_exp(a * x)));
#else
    return exact_exp(a * exact_softplus(x));
#endif
}

float strength_of(int row, int head, int section) {
    if (MAMBA != 0) return exact_softplus(rate_of(row, head * SECTIONS + section));
    return sigmoid(f32(value_at(arg_delta_beta, row, STRIDE_OF((1 + GROUPED) * VALUE_HEADS),
                                GROUPED != 0 ? grouped_beta(head) : head)));
}

// The gates and the norm's weights of a thread's four values of a head.
vec4 load_gate(int row, int head) {
    const int column = THREAD % 32 * 4;
    const vec4 z = JOINED != 0 ? load_input(row, CHANNELS + head * HEAD + column)
                               : f32x4(value_at(arg_delta_z, row * VALUE_HEADS + head, HEAD, column));
    return MAMBA != 0 ? GATE(z) : f32x4(arg_delta_norm + 4 * column) * GATE(z);
}

// 32 threads gate one head's result, after the norm of a delta rule, which also applies QUERY_SCALE. The whole block
// calls it.
void finish(int row, int head, vec4 x, vec4 gate, bool real) {
    const float factor =
        MAMBA != 0 ? 1 : QUERY_SCALE * rms_factor(add_products(x, x, 0), 32, HEAD * HEAD, arg_delta_norm_eps);
    store_activations(ACTIVATIONS(arg_delta_out), row, VALUE_HEADS * HEAD, head * HEAD + THREAD % 32 * 4,
                      x * factor * gate, real);
}

// ---- A thread's part of a matrix: sixteen keys of two values. Eight threads have all keys. Decode and prompts share
// this arithmetic.

#define Keys vec4[4]
#define EACH_RUN UNROLL for (int run = 0; run < 4; run++)
#define BOTH UNROLL for (int n = 0; n < 2; n++)
// The thread's keys of a vector that starts at an index of an array of fours.
#define KEYS_IN(array, start)                                                                                          \
    Keys(array[(start) + THREAD % 8], array[(start) + 8 + THREAD % 8], array[(start) + 16 + THREAD % 8],               \
         array[(start) + 24 + THREAD % 8])

vec4 state[2][4];

Address matrix_at(int slot, int head, int value) {
    return value_at(state_of(slot), head * HEAD + value, HEAD, THREAD % 8 * 4);
}

void load_state(Address at, bool exists) {
    BOTH
        EACH_RUN state[n][run] = exists ? f32x4(at + 4 * (HEAD * n + 32 * run)) : vec4(0);
}
void store_state(Address at) {
    BOTH
        EACH_RUN f32x4(at + 4 * (HEAD * n + 32 * run)) = state[n][run];
}

vec2 state_times(Keys x) {
    vec2 shares;
    BOTH {
        vec4 sums = state[n][0] * x[0];
        EACH_RUN
            if (run > 0) sums = fma(state[n][run], x[run], sums);
        shares[n] = (sums.x + sums.y) + (sums.z + sums.w);
    }
    return eight_sum(shares);
}

void fade(Keys decays) {
    BOTH
        EACH_RUN state[n][run] *= decays[run];
}
void learn(Keys key, vec2 delta) {
    BOTH
        EACH_RUN state[n][run] = fma(key[run], vec4(delta[n]), state[n][run]);
}

Keys all_keys(float x) { return Keys(vec4(x), vec4(x), vec4(x), vec4(x)); }

#if BY_KEY
#define DECAYS_IN(array, start, section) KEYS_IN(array, start)
#else
#define DECAYS_IN(array, start, section) all_keys(array[start][section])
#endif

// Takes a row, and gives its delta. With one decay for the head, the state fades while the dots are being summed.
vec2 advance(Keys decays, Keys key, vec2 given, float strength) {
    if (BY_KEY != 0) fade(decays);
    const vec2 known = MAMBA != 0 ? vec2(0) : state_times(key);
    if (BY_KEY == 0) fade(decays);
    const vec2 delta = strength * (MAMBA != 0 ? given : fma(vec2(BY_KEY != 0 ? -1 : -decays[0].x), known, given));
    learn(key, delta);
    return delta;
}

// ---- A prompt's rows are prepared in chunks. One of keys has the queries and then the keys of a key head. One of
// values has the values, the decays and the strengths of a value head.

#define CHUNK 8
#ifdef arg_keys
Address key_chunk(int chunk, int head) { return item_at(arg_keys, chunk * KEY_HEADS + head, 4 * 2 * CHUNK * HEAD); }
Address value_chunk(int chunk, int head) {
    return item_at(arg_values, chunk * VALUE_HEADS + head, 4 * CHUNK * (HEAD + DECAYS + SECTIONS));
}
#endif
