// A causal, depthwise convolution. Blocks along x take a row each, and a thread four channels.
//
// CONVOLVE works out the results, and KEEP saves the inputs in the ring. A decode batch does both at once, since the
// ring has room for a window beyond its reach. A prompt would overwrite what its first rows read, so it keeps
// afterwards.
//
// WIDTH; TAPS; DILATION; RING_ROWS; TIMES; GATED: the result is gated, and otherwise added.
#include "quantized.glsl"

void main() {
    // The threads beyond the row only take part in making the int8 form.
    const int row = arg_first_row + BLOCK_X, own = 4 * (BLOCK_Y * THREADS + THREAD), column = min(own, WIDTH - 4);
    const Segment segment = segment_of(row);
    const int index = row - segment.first_row, position = segment.position + index;
    const Address ring = arg_ring + segment.slot * arg_slot_bytes;
    vec4 x, sum = vec4(0);
    UNROLL for (int tap = CONVOLVE != 0 ? 0 : TAPS - 1; tap < TAPS; tap++) {
        const int back = (TAPS - 1 - tap) * DILATION;
        if (back <= index) {
            x = f32x4(value_at(arg_input, row - back, WIDTH, column));
            if (TIMES != 0) x *= f32x4(value_at(arg_times, row - back, WIDTH, column));
        } else {
            x = back <= position ? f32x4(value_at(ring, (position - back) % RING_ROWS, WIDTH, column)) : vec4(0);
        }
        UNROLL for (int k = 0; k < 4 * CONVOLVE; k++)
            sum[k] = fma(f32(value_at(arg_taps, column + k, TAPS, tap)), x[k], sum[k]);
    }
#if CONVOLVE && GATED
    store_activations(ACTIVATIONS(arg_out), row, WIDTH, own, f32x4(value_at(arg_gate, row, WIDTH, column)) * sum,
                      own < WIDTH);
#elif CONVOLVE
    if (own < WIDTH) f32x4(value_at(arg_stream, row, WIDTH, column)) += silu(sum);
#endif
    if (KEEP != 0 && own < WIDTH) f32x4(value_at(ring, position % RING_ROWS, WIDTH, column)) = x;
}
