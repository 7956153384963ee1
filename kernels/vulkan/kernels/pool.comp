// Pools the group that ends at a row into its cell, and saves the row in the ring. A block takes a row, and a thread
// four channels. Where a head has fewer than a block's threads, the others repeat them and store nothing.
//
// As heads.glsl; Encoding; POOL (positions in a group); OVERLAP; SCORED; VALUE_NORM; RING_ROWS; RING_STRIDE.
#include "heads.glsl"
#include "kv.glsl"

#define WIDE (HEAD * (1 + OVERLAP))

Segment segment;

Address in_ring(int side, int position, int column) {
    return value_at(arg_ring + segment.slot * arg_slot_bytes, position % RING_ROWS, RING_STRIDE, side * WIDE + column);
}

// Of the values, or of the scores.
vec4 input_at(int side, int position, int column) {
    if (position < segment.position) return f32x4(in_ring(side, position, column));
    return f32x4(value_at(arg_inputs(side), segment.first_row + position - segment.position, WIDE, column));
}

vec4 normed_values(int position, int column) {
    vec4 x[1 + OVERLAP];
    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i <= OVERLAP; i++) {
        x[i] = input_at(0, position, i * HEAD + HEAD_COLUMN);
        sum += (x[i].x + x[i].y) + (x[i].z + x[i].w);
    }
    const float mean = lanes_sum(sum, HEAD_LANES) * (1.0 / WIDE);
    UNROLL for (int i = 0; i <= OVERLAP; i++)
        x[i] -= mean, squares = add_products(x[i], x[i], squares);
    const vec4 own = (column < HEAD ? x[0] : x[OVERLAP]) * rms_factor(squares, HEAD_LANES, WIDE, arg_norm_eps);
    return fma(own, f32x4(arg_norm_weight + 4 * column), f32x4(arg_norm_bias + 4 * column));
}

void main() {
    const int row = arg_first_row + BLOCK_X * arg_row_step;
    segment = segment_of(row);
    const int position = segment.position + row - segment.first_row, start = position + 1 - POOL;
    const bool real = THREAD < HEAD_LANES;
    UNROLL for (int i = 0; i < (1 + SCORED) * (1 + OVERLAP); i++) {
        const int side = i / (1 + OVERLAP), column = i % (1 + OVERLAP) * HEAD + HEAD_COLUMN;
        if (arg_saves != 0 && real) f32x4(in_ring(side, position, column)) = input_at(side, position, column);
    }
    if (arg_pools == 0 || (position + 1) % POOL != 0) return;
    vec4 sum = vec4(0), mass = vec4(0), largest = vec4(-1e30);
    PARTLY_UNROLL for (int at = max(start - OVERLAP * POOL, 0); at <= position; at++) {
        const int column = (OVERLAP != 0 && at >= start ? HEAD : 0) + HEAD_COLUMN;
        const vec4 x = VALUE_NORM != 0 ? normed_values(at, column) : input_at(0, at, column);
        const vec4 score =
            SCORED != 0 ? input_at(1, at, column) + f32x4(value_at(arg_score_bias, at % POOL, WIDE, column)) : vec4(0);
        const vec4 top = max(largest, score), fade = exp2((largest - top) * LOG2_E),
                   weight = exp2((score - top) * LOG2_E);
        sum = fma(x, weight, sum * fade), mass = fma(mass, fade, weight), largest = top;
    }
    vec4 x = sum / mass;
    if (arg_key_normed != 0) x = normalize_head(x, arg_key_weights, arg_key_eps);
    x = turn_head(x, Turns(arg_key_turns_pairs, arg_key_turns_positions), row, start);
    const Encoded encoded = encode(Encoding, IS_ROTATED(Encoding) ? hadamard(x, HEAD) : x);
    const Address heads = TABLE_PAGE(arg_pages, segment.slot, position / PAGE_CELLS) + arg_pages_offsets(0);
    const Cell cell = cell_at(Encoding, heads, 0, position / POOL % POOLED_CELLS(POOL), POOLED_CELLS(POOL));
    if (real) store_cell(Encoding, cell, HEAD_COLUMN, encoded);
}
