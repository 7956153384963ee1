// A causal, depthwise convolution. Blocks along x take a row each, and a thread four channels.
//
// CONVOLVE works out the results, and KEEP saves the inputs in the ring. A decode batch does both at once, since the
// ring has room for a window beyond its reach. A prompt would overwrite what its first rows read, so it keeps
// afterwards.
//
// WIDTH; THREADS; TAPS; DILATION; RING_ROWS; TIMES; GATED: the result is gated, and otherwise added.
#include "quantized.cuh"

struct Args {
    Rows rows;
    u8* ring; // slot 0's
    u64 slot_bytes;
    const float* input;
    const float* times;
    const float* taps;
    int first_row;
#if GATED
    const float* gate;
    Activations out;
#else
    float* stream;
#endif
};

KERNEL(THREADS, 1) convolution(const Args args) {
    release_next_kernel();
    const int row = args.first_row + blockIdx.x, own = 4 * (blockIdx.y * THREADS + threadIdx.x);
    // The lanes beyond the row only take part in making the int8 form.
    const int column = least(own, WIDTH - 4);
    const Segment segment = args.rows.segment_of(row);
    const int index = row - segment.first_row, position = segment.position + index;
    const auto in_ring = [&](int back) {
        return reinterpret_cast<float*>(args.ring + segment.slot * args.slot_bytes) +
               (position - back) % RING_ROWS * WIDTH + column;
    };
    const auto back_of = [](int tap) { return (TAPS - 1 - tap) * DILATION; };
    float taps[TAPS][4], x[TAPS][4] = {};
    UNROLL for (int j = 0; CONVOLVE && j < TAPS; j++) {
        load_values(taps[j], args.taps + TAPS * column + 4 * j);
        if (back_of(j) > index && back_of(j) <= position) load_values(x[j], in_ring(back_of(j)));
    }
    await_earlier_kernels();

    UNROLL for (int j = CONVOLVE ? 0 : TAPS - 1; j < TAPS; j++) {
        if (back_of(j) > index) continue;
        const u64 at = u64(row - back_of(j)) * WIDTH + column;
        float times[4];
        load_values(x[j], args.input + at);
        if (TIMES) load_values(times, args.times + at);
        UNROLL for (int k = 0; TIMES && k < 4; k++)
            x[j][k] *= times[k];
    }
#if CONVOLVE
    float sum[4] = {}, y[4];
    UNROLL for (int i = 0; i < 4 * TAPS; i++)
        sum[i / TAPS] = fmaf(taps[i / 4][i % 4], x[i % TAPS][i / TAPS], sum[i / TAPS]);
#if GATED
    load_values(y, args.gate + u64(row) * WIDTH + column);
    UNROLL for (int k = 0; k < 4; k++)
        y[k] *= sum[k];
    args.out.store(row, WIDTH, own, y, own < WIDTH);
#else
    if (own < WIDTH) {
        load_values(y, args.stream + u64(row) * WIDTH + column);
        UNROLL for (int k = 0; k < 4; k++)
            y[k] += silu(sum[k]);
        store_values(args.stream + u64(row) * WIDTH + column, y);
    }
#endif
#endif
    if (KEEP && own < WIDTH) store_values(in_ring(0), x[TAPS - 1]);
}
