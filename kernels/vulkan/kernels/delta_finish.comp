// Prompts: the gated norm, in place, and the convolution's history. A block takes a row, and 32 threads a head at a
// time.
//
// As delta.glsl.
#include "delta.glsl"

void main() {
    const int row = BLOCK_X;
    NO_UNROLL for (int first = 0; first < VALUE_HEADS; first += THREADS / 32) {
        const int head = first + THREAD / 32;
        vec4 x = vec4(0), gate = vec4(0);
        if (head < VALUE_HEADS)
            x = f32x4(value_at(arg_delta_out_values, row * VALUE_HEADS + head, HEAD, THREAD % 32 * 4)),
            gate = load_gate(row, head);
        finish(row, head, x, gate, head < VALUE_HEADS);
    }
    if (row < arg_segment_rows - (TAPS - 1)) return;
    for (int channel = 4 * THREAD; channel < CHANNELS; channel += 4 * THREADS)
        f32x4(history_at(arg_segment_slot, arg_segment_position + row, channel)) = load_input(row, channel);
}
