// The shape, weights and state of one delta-rule operation.
//
// KEY_HEADS; VALUE_HEADS; Local (a type); INPUTS: 1, or 3 where queries, keys and values come apart; BY_KEY: each key
// has a decay of its own; GATE (a function); FLOOR, if defined, bounds the logarithm of the decay.
#pragma once
#include "quantized.cuh"

constexpr int HEAD = 128, TAPS = 4;
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD;
constexpr int DECAYS = BY_KEY ? HEAD : 1;     // of one head
constexpr float QUERY_SCALE = 0.08838834764f; // 1 / sqrt(HEAD)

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

struct Delta {
    Memory memory;
    const Local* qkv[INPUTS];
    const Local* z;
    const Local* alpha;
    const Local* beta;
    Output<Local> out;
    const float* conv[INPUTS];
    const float* a;
    const float* dt_bias;
    const float* norm;
    float eps;
    float norm_eps;

    // The place of a channel in whichever input holds it. Each channel has `size` items there.
    template <class T> static DEVICE const T* place_of(const T* const (&inputs)[INPUTS], int channel, int size) {
        const T* place = inputs[0] + size * channel;
        UNROLL for (int i = 1; i < INPUTS; i++) {
            if (channel >= i * KEY_HEADS * HEAD) place = inputs[i] + size * (channel - i * KEY_HEADS * HEAD);
        }
        return place;
    }

    DEVICE const float* taps(int channel) const { return place_of(conv, channel, TAPS); }

    template <class Row> DEVICE const Local* input(Row row, int channel) const {
        if (INPUTS == 1) return qkv[0] + (row * CHANNELS + channel);
        return place_of(qkv, channel, 1) + row * (channel < 2 * KEY_HEADS * HEAD ? KEY_HEADS : VALUE_HEADS) * HEAD;
    }

    // `index` counts the decays of all heads.
    DEVICE float log_decay(int row, int index, float head_a, float bias) const {
        const float x = load_value(alpha + row * stride_of(VALUE_HEADS * DECAYS) + index) + bias;
#ifdef FLOOR
        return FLOOR / (1 + expf(head_a * x));
#else
        return head_a * (x > 20 ? x : log1pf(expf(x)));
#endif
    }

    DEVICE float strength(int row, int head) const {
        return sigmoid(load_value(beta + row * stride_of(VALUE_HEADS) + head));
    }

    // A warp normalises and gates one head's result, which still lacks QUERY_SCALE. Each lane has four values.
    DEVICE void finish(int row, int head, float (&x)[4], const float (&gate)[4], const float (&weight)[4]) const {
        const float factor = QUERY_SCALE / sqrtf(warp_squares(x) / (HEAD * HEAD) + norm_eps);
        UNROLL for (int i = 0; i < 4; i++)
            x[i] = x[i] * factor * weight[i] * GATE(gate[i]);
        out.store(row, VALUE_HEADS * HEAD, head * HEAD + 4 * lane_id(), x);
    }
};

// Slides a channel's window of inputs on by one, and gives the convolution's result.
DEVICE float convolve(float (&window)[TAPS - 1], const float (&taps)[TAPS], float x) {
    const float sum = fmaf(taps[3], x, fmaf(taps[2], window[2], fmaf(taps[1], window[1], taps[0] * window[0])));
    window[0] = window[1], window[1] = window[2], window[2] = x;
    return silu(sum);
}

// ---- Prompts go in chunks, which start at multiples of CHUNK in the sequence. With G the running sum of log decays:
//
//   A_ij = β_i (k_i · k_j) exp(G_i − G_j) for j < i        T = (I + A)⁻¹ diag(β)
//   M_ij = (q_i · k_j) exp(G_i − G_j) for j ≤ i            R = V − exp(G) K S
//   O = exp(G) Q S + M T R                                 S ← exp(G_last) S + Kᵀ exp(G_last − G) T R
//
// A chunk of 16 is one tensor-core step, and its triangular inverse fits in registers. T is multiplied into its left
// neighbours in f32, since rounding T R to f16 on the way would add to the error of every result.
constexpr int CHUNK = 16;

struct alignas(16) KeyChunk {
    f16 q[CHUNK][HEAD];
    f16 k[CHUNK][HEAD];
};

#if BY_KEY
// Decays by key have no such form, so the rows of a chunk are taken one after another.
struct alignas(16) Mixing {
    float decays[CHUNK][HEAD];
    float strengths[CHUNK];
};
#else
struct alignas(16) Mixing {
    f16 to_out[CHUNK][CHUNK];   // M T
    f16 to_state[CHUNK][CHUNK]; // exp(G_last − G) T
    float from_start[CHUNK];    // exp(G)
};
#endif

struct alignas(16) ValueChunk {
    f16 v[CHUNK][HEAD];
    Mixing mixing;
};

// The arguments of the kernels that carry the state through the chunks.
struct Prepared {
    Segment segment;
    Delta delta;
    const KeyChunk* keys;
    const ValueChunk* values;
    int chunks;
};

// The row of the segment at which a chunk starts. The first chunk's may be negative.
DEVICE int first_row_of(const Segment& segment, int chunk) { return CHUNK * chunk - segment.position % CHUNK; }
