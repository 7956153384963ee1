// Prompts: all of the delta rule that does not depend on the state. A warp convolves one head of queries, keys or
// values over a chunk of rows. The rows that fill up the last chunk leave the state as it is.
//
// As delta.cuh.
#include "delta.cuh"

constexpr int WARPS = 4;

using Args = Prepared;

KERNEL(32 * WARPS, 4) delta_prepare(const Args args) {
    const Delta& op = args.delta;
    const Segment& segment = args.segment;
    const int part = blockIdx.x * WARPS + warp_id(), head = part - 2 * KEY_HEADS, first_row = blockIdx.y * CHUNK;
    const int column = 4 * lane_id(), channel = part * HEAD + column;
    if (head >= VALUE_HEADS) return;
    float x[TAPS - 1 + CHUNK][4] = {}, taps[4][TAPS], bias[4], window[4][TAPS - 1] = {};
    UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++) {
        const int row = first_row - (TAPS - 1) + i, position = segment.position + row;
        if (row >= 0 && row < segment.rows) load_values(x[i], op.input(u64(row), channel));
        if (i < TAPS - 1 && row < 0 && position >= 0)
            load_values(x[i], op.memory.state(segment.slot).history[position % HISTORY] + channel);
    }
    UNROLL for (int c = 0; c < 4; c++)
        load_values(taps[c], op.taps(channel + c)), bias[c] = op.conv_bias(channel + c);
    KeyChunk& keys = args.keys[blockIdx.y * KEY_HEADS + part % KEY_HEADS];
    ValueChunk& values = args.values[blockIdx.y * VALUE_HEADS + most(head, 0)];
    UNROLL for (int i = 1 - TAPS; i < CHUNK; i++) {
        float y[4];
        UNROLL for (int c = 0; c < 4; c++)
            y[c] = convolve(window[c], taps[c], bias[c], x[i + TAPS - 1][c]);
        if (i < 0) continue;
        if (!MAMBA && head < 0) op.make_unit(y);
        UNROLL for (int c = 0; c < 4; c++)
            y[c] = first_row + i < segment.rows ? y[c] : 0;
        store_values((head >= 0 ? values.v : part < KEY_HEADS ? keys.q : keys.k)[i] + column, y);
    }
    if (head < 0) return;
    NO_UNROLL for (int item = lane_id(); item < CHUNK * DECAYS; item += 32) {
        const int i = item / DECAYS, row = first_row + i, index = head * DECAYS + item % DECAYS;
        values.decays[i][item % DECAYS] =
            row < segment.rows ? op.decay(row, index, op.a_of(index), op.dt_bias[index]) : 1;
        const int section = item % DECAYS;
        if (section < SECTIONS)
            values.strengths[i][section] =
                row < segment.rows ? op.strength(row, head * SECTIONS + section, op.dt_bias[index]) : 0;
    }
}
