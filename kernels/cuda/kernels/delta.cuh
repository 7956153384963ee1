// The shape, weights and state of one delta-rule operation.
//
// KEY_HEADS; VALUE_HEADS; INPUTS: 1, or 3 where queries, keys and values come apart; BY_KEY: each key
// has a decay of its own; GATE (a function); FLOOR, if defined, bounds the logarithm of the decay;
// GROUPED: the order of heads is not `HeadOrder::Tiled`; JOINED: it is `HeadOrder::Joined`; MAMBA: the update is that.
#pragma once
#include "quantized.cuh"

constexpr int HEAD = 128, TAPS = 4;
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD;
constexpr int SECTIONS = MAMBA ? 2 : 1;          // of a head's values, which have rates of their own
constexpr int DECAYS = BY_KEY ? HEAD : SECTIONS; // of one head
constexpr float QUERY_SCALE = 0.08838834764f;    // 1 / sqrt(HEAD)

// The convolution's inputs are kept by position, for a window and the taps before it. Taking rows back then costs
// nothing, and no block overwrites what another still reads.
constexpr int HISTORY = MAX_WINDOW + TAPS - 1;

// A decoded row's effect on one head. It reaches the state with the next batch, so that a step can be run again.
struct alignas(16) Logged {
    float key[HEAD];
    float delta[HEAD];
    float decay[DECAYS];
};

// One sequence's state.
struct State {
    float matrix[VALUE_HEADS][HEAD][HEAD]; // [value][key]
    float history[HISTORY][CHANNELS];
    Logged log[VALUE_HEADS][MAX_WINDOW - 1]; // of tentative rows
};

// One layer's states, of all sequences.
struct Memory {
    u8* states;
    u8* held; // the log of firm rows
    u64 slot_bytes;

    DEVICE State& state(int slot) const { return *reinterpret_cast<State*>(states + slot * slot_bytes); }

    // Of a segment's row `i`, when `firm` of its rows are.
    DEVICE Logged& logged(int slot, int head, int i, int firm) const {
        Logged* of_firm = reinterpret_cast<Logged*>(held + slot * slot_bytes) + head * MAX_WINDOW;
        return i < firm ? of_firm[i] : state(slot).log[head][i - firm];
    }
};

constexpr int GROUP = VALUE_HEADS / KEY_HEADS;

DEVICE int key_of(int head) { return GROUPED ? head / GROUP : head % KEY_HEADS; }

// Whether a value head is the first of its key head.
DEVICE bool is_first(int head) { return GROUPED ? head % GROUP == 0 : head < KEY_HEADS; }

struct Delta {
    Memory memory;
    const float* qkv[INPUTS];
    const float* z;
    const float* alpha;
    const float* beta;
    Activations out;
    const float* conv[INPUTS];
    const float* a;
    const float* dt_bias;
    const float* norm;
    float eps;
    float norm_eps;
#if MAMBA
    struct {
        const float* conv_bias[INPUTS];
        const float* skip;
    } mamba;

    DEVICE float conv_bias(int channel) const { return *place_of(mamba.conv_bias, channel, 1); }
    DEVICE float skip(int section) const { return mamba.skip[section]; }
#else
    DEVICE float conv_bias(int) const { return 0; }
    DEVICE float skip(int) const { return 0; }
#endif

    // The place of a channel in whichever input holds it. Each channel has `size` items there.
    template <class T> static DEVICE const T* place_of(const T* const (&inputs)[INPUTS], int channel, int size) {
        const T* place = inputs[0] + size * channel;
        UNROLL for (int i = 1; i < INPUTS; i++) {
            if (channel >= i * KEY_HEADS * HEAD) place = inputs[i] + size * (channel - i * KEY_HEADS * HEAD);
        }
        return place;
    }

    DEVICE const float* taps(int channel) const { return place_of(conv, channel, TAPS); }

    // In a joined buffer, the channels of z count after all others.
    template <class Row> DEVICE const float* input(Row row, int channel) const {
        if (JOINED) {
            const int part = channel / HEAD, head = part - 2 * KEY_HEADS;
            const int key = head < 0 ? part % KEY_HEADS : head % VALUE_HEADS / GROUP;
            const int within = head < 0 ? part / KEY_HEADS : 2 + head / VALUE_HEADS * GROUP + head % GROUP;
            return qkv[0] + (((row * KEY_HEADS + key) * (2 + 2 * GROUP) + within) * HEAD + channel % HEAD);
        }
        if (INPUTS == 1) return qkv[0] + (row * CHANNELS + channel);
        return place_of(qkv, channel, 1) + row * (channel < 2 * KEY_HEADS * HEAD ? KEY_HEADS : VALUE_HEADS) * HEAD;
    }

    template <class Row> DEVICE const float* gates(Row row, int head) const {
        return JOINED ? input(row, CHANNELS + head * HEAD) : z + (row * VALUE_HEADS + head) * HEAD;
    }

    static DEVICE int grouped_beta(int row, int head) {
        return row * stride_of(2 * VALUE_HEADS) + head + head / GROUP * GROUP;
    }

    // `index` counts the decays of all heads.
    DEVICE float rate(int row, int index, float bias) const {
        return alpha[GROUPED && !MAMBA ? grouped_beta(row, index) + GROUP
                                       : row * stride_of(VALUE_HEADS * DECAYS) + index] +
               bias;
    }

    DEVICE float a_of(int index) const { return a[BY_KEY ? index / HEAD : index]; }
    static DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

    DEVICE float decay(int row, int index, float head_a, float bias) const {
        const float x = rate(row, index, bias);
#ifdef FLOOR
        return expf(FLOOR / (1 + expf(head_a * x)));
#else
        return expf(head_a * softplus(x));
#endif
    }

    // `section` counts those of all heads.
    DEVICE float strength(int row, int section, float bias) const {
        if (MAMBA) return softplus(rate(row, section, bias));
        return sigmoid(beta[GROUPED ? grouped_beta(row, section) : row * stride_of(VALUE_HEADS) + section]);
    }

    // For a query or a key, of which each lane of a warp has four values.
    DEVICE void make_unit(float (&x)[4]) const {
        const float factor = 1 / sqrtf(warp_squares(x) + eps);
        UNROLL for (int i = 0; i < 4; i++)
            x[i] *= factor;
    }

    DEVICE void load_norm(float (&weight)[4]) const {
        if (!MAMBA) load_values(weight, norm + 4 * lane_id());
    }

    // A warp gates one head's result, after the norm of a delta rule, which also applies QUERY_SCALE. Each lane has
    // four values.
    DEVICE void finish(int row, int head, float (&x)[4], const float (&gate)[4], const float (&weight)[4]) const {
        const float factor = QUERY_SCALE / sqrtf(warp_squares(x) / (HEAD * HEAD) + norm_eps);
        UNROLL for (int i = 0; i < 4; i++)
            x[i] = (MAMBA ? x[i] : x[i] * factor * weight[i]) * GATE(gate[i]);
        out.store(row, VALUE_HEADS * HEAD, head * HEAD + 4 * lane_id(), x);
    }
};

// Slides a channel's window of inputs on by one, and gives the convolution's result.
DEVICE float convolve(float (&window)[TAPS - 1], const float (&taps)[TAPS], float bias, float x) {
    const float sum = fmaf(taps[3], x, fmaf(taps[2], window[2], fmaf(taps[1], window[1], taps[0] * window[0])));
    window[0] = window[1], window[1] = window[2], window[2] = x;
    return silu(MAMBA ? sum + bias : sum);
}

// The sum over the threads that have the same place in their quads. It waits for two rounds of shuffles, not three.
DEVICE float quads_sum(float value) {
    value += shuffle_xor(value, 4);
    return (value + shuffle_xor(value, 8)) + (shuffle_xor(value, 16) + shuffle_xor(value, 24));
}

// A thread's part of a state: sixteen keys of two values. A warp has eight values. Decode and prompts section this
// arithmetic.
struct StateRows {
    using Keys = float[4][4];
    Keys s[2];

    static DEVICE int first_value(int warp) { return 8 * warp + 2 * in_quad(); }
    static DEVICE int section_of(int value) { return value / (HEAD / SECTIONS); }
    static DEVICE int key_at(int run) { return 32 * run + 4 * quad_id(); }

    static DEVICE void load_keys(Keys& x, const float* vector) {
        UNROLL for (int run = 0; run < 4; run++)
            load_values(x[run], vector + key_at(run));
    }

    DEVICE void load(const float (*rows)[HEAD]) { load_keys(s[0], rows[0]), load_keys(s[1], rows[1]); }

    DEVICE void store(float (*rows)[HEAD]) const {
        UNROLL for (int i = 0; i < 8; i++)
            store_values(rows[i / 4] + key_at(i % 4), s[i / 4][i % 4]);
    }

    // `quads_sum` completes it.
    DEVICE void share_of_dot(float (&shares)[2], const float* vector) const {
        Keys x;
        load_keys(x, vector);
        UNROLL for (int n = 0; n < 2; n++) {
            float sums[2] = {};
            UNROLL for (int i = 0; i < 16; i++)
                sums[i % 2] = fmaf(s[n][i / 4][i % 4], x[i / 4][i % 4], sums[i % 2]);
            shares[n] = sums[0] + sums[1];
        }
    }

    DEVICE void fade(const float* decays) {
        Keys x;
        if (BY_KEY) load_keys(x, decays);
        UNROLL for (int i = 0; i < 32; i++)
            s[i / 16][i / 4 % 4][i % 4] *= BY_KEY ? x[i / 4 % 4][i % 4] : *decays;
    }

    DEVICE void learn(const float* key, const float (&delta)[2]) {
        Keys x;
        load_keys(x, key);
        UNROLL for (int i = 0; i < 32; i++)
            s[i / 16][i / 4 % 4][i % 4] = fmaf(x[i / 4 % 4][i % 4], delta[i / 16], s[i / 16][i / 4 % 4][i % 4]);
    }

    // Takes a row. With one decay for the head, the state fades while the dots are being summed.
    DEVICE void advance(float (&delta)[2], const float* decays, const float* key, const float* values, float strength) {
        float known[2], given[2];
        load_values(given, values);
        if (BY_KEY) fade(decays);
        if (!MAMBA) share_of_dot(known, key);
        if (!BY_KEY) fade(decays);
        UNROLL for (int n = 0; n < 2; n++)
            delta[n] = strength * (MAMBA ? given[n] : fmaf(BY_KEY ? -1 : -*decays, quads_sum(known[n]), given[n]));
        learn(key, delta);
    }
};

// ---- A prompt's rows are prepared in chunks.
constexpr int CHUNK = 8;

struct alignas(16) KeyChunk {
    float q[CHUNK][HEAD];
    float k[CHUNK][HEAD];
};

struct alignas(16) ValueChunk {
    float v[CHUNK][HEAD];
    float decays[CHUNK][DECAYS];
    float strengths[CHUNK][SECTIONS];
};

struct Prepared {
    Segment segment;
    Delta delta;
    KeyChunk* keys;     // [chunk][key head]
    ValueChunk* values; // [chunk][value head]
};
