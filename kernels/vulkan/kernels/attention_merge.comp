// Decode: adds up the pieces of one head of one row, in order, and finishes the result. A thread takes a column, and in
// each round also works out the factor of one piece.
//
// As mask.glsl.
#include "mask.glsl"

#define BATCH 32 // pieces whose loads are on their way together

shared vec2 weighed[THREADS]; // each piece's factor and its mass
shared float sums[HEAD];
int query, own, both;

// Those beyond the last repeat it.
Address piece_at(int piece) {
    piece = min(piece, both - 1);
    return POOL != 0 && piece >= own ? partial_at(query, true, piece - own) : partial_at(query, false, piece);
}

void main() {
    const int row = BLOCK_Y;
    query = row * HEADS + BLOCK_X;
    const vec4 gates = load_gates(query);
    const Segment segment = segment_of(row);
    const int position = segment.position + row - segment.first_row;
    own = count_pieces(false, seen(false, position)), both = own + count_pieces(true, seen(true, position));
    float sum = 0, mass = 0, largest = NO_SCORE;
    NO_UNROLL for (int first = 0; first < both; first += BATCH) {
        float x[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++)
            x[i] = f32(piece_at(first + i) + 4 * THREAD);
        if (first % THREADS == 0) {
            const vec2 part = f32x2(piece_at(first + THREAD) + 4 * HEAD);
            const float top = max(largest, lanes_max(part.x, THREADS)), fade = power_of_two(largest - top);
            sum *= fade, mass *= fade, largest = top;
            barrier();
            weighed[THREAD] = vec2(power_of_two(part.x - top), part.y);
            barrier();
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const vec2 part = weighed[first % THREADS + i];
            if (first + i < both) sum = fma(x[i], part.x, sum), mass = fma(part.y, part.x, mass);
        }
    }
    sums[THREAD] = sum;
    barrier();
    const vec4 four = vec4(sums[HEAD_COLUMN], sums[HEAD_COLUMN + 1], sums[HEAD_COLUMN + 2], sums[HEAD_COLUMN + 3]);
    finish(four, largest, mass, gates, query, position, THREAD < HEAD_LANES);
}
