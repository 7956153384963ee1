// Prompts: all of the delta rule that does not depend on the state. 32 threads convolve one head of queries, keys or
// values over a chunk of rows. The rows that fill up the last chunk leave the state as it is.
//
// As delta.glsl.
#include "delta.glsl"

void main() {
    const Segment segment = SEGMENT(arg_segment);
    // The threads beyond the last head only take part in the sums.
    const int own = BLOCK_X * (THREADS / 32) + THREAD / 32, part = min(own, CHANNELS / HEAD - 1);
    const int head = part - 2 * KEY_HEADS, first_row = BLOCK_Y * CHUNK, column = THREAD % 32 * 4,
              channel = part * HEAD + column;
    vec4 x[TAPS - 1 + CHUNK];
    UNROLL for (int i = 0; i < TAPS - 1 + CHUNK; i++) {
        const int row = min(first_row + i + 1 - TAPS, segment.rows - 1);
        x[i] = i < TAPS - 1 ? input_or_history(segment, row, channel) : load_input(row, channel);
    }
    const mat4 taps = load_taps(channel);
    const vec4 bias = load_bias(channel);
    const Address to = head >= 0 ? value_chunk(BLOCK_Y, head)
                                 : key_chunk(BLOCK_Y, part % KEY_HEADS) + part / KEY_HEADS * 4 * CHUNK * HEAD;
    UNROLL for (int i = 0; i < CHUNK; i++) {
        const vec4 y = convolve(taps, bias, x[i], x[i + 1], x[i + 2], x[i + 3]);
        const float factor = unit_factor(y);
        if (own == part)
            f32x4(to + 4 * (i * HEAD + column)) = first_row + i >= segment.rows ? vec4(0) : head < 0 ? y * factor : y;
    }
    if (head < 0 || own != part) return;
    NO_UNROLL for (int item = THREAD % 32; item < CHUNK * DECAYS; item += 32) {
        const int i = item / DECAYS, row = first_row + i;
        f32(to + 4 * (CHUNK * HEAD + item)) = row < segment.rows ? decay_of(row, head * DECAYS + item % DECAYS) : 1;
        if (item % DECAYS < SECTIONS)
            f32(to + 4 * (CHUNK * (HEAD + DECAYS) + SECTIONS * i + item % DECAYS)) =
                row < segment.rows ? strength_of(row, head, item % DECAYS) : 0;
    }
}
