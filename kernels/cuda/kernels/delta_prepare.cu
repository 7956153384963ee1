// Prompts: all of the delta rule that does not depend on the state, for one chunk of one key head and its value heads.
// A thread convolves two channels; then, unless BY_KEY, a warp for each value head solves the chunk. Rows outside the
// segment get zeros, which leave the state as it is.
//
// As delta.cuh.
#include "delta.cuh"

constexpr int SHARING = VALUE_HEADS / KEY_HEADS, THREADS = 256;

struct Args {
    Segment segment;
    Delta delta;
    KeyChunk* keys;     // [chunk][key head]
    ValueChunk* values; // [chunk][value head]
};

using Vectors = f16[CHUNK][HEAD + 8];
using Square = float[CHUNK][CHUNK + 1];

#if BY_KEY
DEVICE void write_decays(const Args& args, int head, int first_row, Mixing& out) {
    const Delta& op = args.delta;
    const int key = threadIdx.x % HEAD, index = head * HEAD + key;
    const float a = op.a[head], bias = op.dt_bias[index];
    UNROLL for (int turn = 0; turn < CHUNK * HEAD / THREADS; turn++) {
        const int i = (turn * THREADS + threadIdx.x) / HEAD, row = first_row + i;
        const bool real = row >= 0 && row < args.segment.rows;
        out.decays[i][key] = real ? expf(op.log_decay(row, index, a, bias)) : 1;
        if (key == 0) out.strengths[i] = real ? op.strength(row, head) : 0;
    }
}
#else
// dots[i][j] = a_i · b_j, by one warp.
DEVICE void dot_all(const Vectors& a, const Vectors& b, Square& dots) {
    const int lane = lane_id();
    float sums[2][4] = {};
    UNROLL for (int at = 0; at < HEAD; at += 16) {
        half2 x[4], y[4];
        load_matrices(x, &a[lane % 16][at + lane / 16 * 8]);
        load_matrices(y, &b[lane / 16 * 8 + lane % 8][at + lane / 8 % 2 * 8]);
        mma_f16(sums[0], x, y[0], y[1]);
        mma_f16(sums[1], x, y[2], y[3]);
    }
    UNROLL for (int i = 0; i < 8; i++)
        dots[quad_id() + i / 2 % 2 * 8][i / 4 * 8 + 2 * in_quad() + i % 2] = sums[i / 4][i % 4];
}

// Lanes j and j + 16 work out column j: the first that of T, from the keys' dots, and the second that of M T.
DEVICE void solve(const Args& args, int head, int first_row, const Square& qk, const Square& kk, Mixing& out) {
    const int j = lane_id() % CHUNK, row = first_row + j;
    const bool real = row >= 0 && row < args.segment.rows, mixes = lane_id() >= CHUNK;
    const float strength = real ? args.delta.strength(row, head) : 0;
    const float log_decay =
        real ? args.delta.log_decay(row, head, args.delta.a[head], args.delta.dt_bias[head]) * LOG2_E : 0;
    const Square& dots = mixes ? qk : kk;
    // Decays are applied a row at a time, since a difference of two long sums would lose the small ones.
    float faded[CHUNK], until = 0;
    UNROLL for (int i = 0; i < CHUNK; i++) {
        const float step = shuffle(log_decay, i), decay = fast_exp2(step);
        if (i <= j) until += step;
        float sum = 0;
        UNROLL for (int m = 0; m < i; m++) {
            faded[m] *= decay; // row m of the inverse, times exp(G_i − G_m)
            sum = fmaf(dots[i][m], faded[m], sum);
        }
        faded[i] = float(i == j) - shuffle(strength, i) * shuffle(sum, j);
        if (mixes) store_value(&out.to_out[i][j], fmaf(dots[i][i], faded[i], sum) * strength);
    }
    if (mixes) return;
    UNROLL for (int i = 0; i < CHUNK; i++)
        store_value(&out.to_state[i][j], faded[i] * strength);
    out.from_start[j] = fast_exp2(until);
}
#endif

KERNEL(THREADS, 3) delta_prepare(const Args args) {
    __shared__ Packed<float, HEAD> raw[2][CHUNK];
#if !BY_KEY
    __shared__ __align__(16) Vectors unit[2];
    __shared__ Square dots[2];
#endif
    const Delta& op = args.delta;
    const Segment& segment = args.segment;
    const int key_head = blockIdx.x, chunk = blockIdx.y, first_row = first_row_of(segment, chunk);
    KeyChunk& keys = args.keys[chunk * KEY_HEADS + key_head];
    const auto values = [&](int i) -> ValueChunk& {
        return args.values[chunk * VALUE_HEADS + i * KEY_HEADS + key_head];
    };

    // Parts are q, k and then each v.
    for (int part = threadIdx.x / (HEAD / 2); part < 2 + SHARING; part += THREADS / (HEAD / 2)) {
        const int column = threadIdx.x % (HEAD / 2) * 2, channel = (part * KEY_HEADS + key_head) * HEAD + column;
        float x[TAPS - 1 + CHUNK][2] = {}, taps[2][TAPS], window[2][TAPS - 1] = {};
        UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++) {
            const int row = first_row - (TAPS - 1) + i, position = segment.position + row;
            if (row >= 0 && row < segment.rows) load_values(x[i], op.input(u64(row), channel));
            if (row < 0 && row > -TAPS && position >= 0)
                load_values(x[i], op.memory.state(segment.slot).history[position % HISTORY] + channel);
        }
        UNROLL for (int c = 0; c < 2; c++)
            load_values(taps[c], op.taps(channel + c));
        UNROLL for (int i = 1 - TAPS; i < CHUNK; i++) {
            float y[2];
            UNROLL for (int c = 0; c < 2; c++) {
                y[c] = convolve(window[c], taps[c], x[i + TAPS - 1][c]);
                if (first_row + i < 0 || first_row + i >= segment.rows) y[c] = 0;
            }
            if (i < 0) continue;
            if (part < 2)
                store_values(raw[part][i].items + column, y);
            else
                store_values(values(part - 2).v[i] + column, y);
        }
    }
    __syncthreads();
    UNROLL for (int item = warp_id(); item < 2 * CHUNK; item += THREADS / 32) {
        const int part = item / CHUNK, i = item % CHUNK, column = 4 * lane_id();
        float x[4];
        load_values(x, raw[part][i].items + column);
        const float factor = 1 / sqrtf(warp_squares(x) + op.eps);
        UNROLL for (int c = 0; c < 4; c++)
            x[c] *= factor;
#if !BY_KEY
        store_values(unit[part][i] + column, x);
#endif
        store_values((part ? keys.k : keys.q)[i] + column, x);
    }
#if BY_KEY
    write_decays(args, key_head, first_row, values(0).mixing);
#else
    __syncthreads();
    if (warp_id() < 2) dot_all(unit[warp_id()], unit[1], dots[warp_id()]);
    __syncthreads();
    for (int i = warp_id(); i < SHARING; i += THREADS / 32) {
        solve(args, i * KEY_HEADS + key_head, first_row, dots[0], dots[1], values(i).mixing);
    }
#endif
}
