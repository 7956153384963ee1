// Normalises and turns the queries of a selection. Blocks along x take a row each, and blocks along y some heads.
//
// As select.glsl and heads.glsl.
#include "heads.glsl"
#include "select.glsl"

void main() {
    const int row = BLOCK_X, head = BLOCK_Y * BLOCK_HEADS + THREAD / HEAD_LANES;
    const Segment segment = segment_of(row);
    vec4 x = f32x4(value_at(arg_q, row * HEADS + min(head, HEADS - 1), HEAD, HEAD_COLUMN));
    if (arg_query_normed != 0) x = normalize_head(x, arg_query_weights, arg_query_eps);
    x = turn_head(x, Turns(arg_query_turns_pairs, arg_query_turns_positions), row,
                  segment.position + row - segment.first_row);
    if (head >= PADDED_HEADS) return;
    u32x2(query_at(row, head) + 2 * HEAD_COLUMN) = head < HEADS ? to_halves(x) : uvec2(0);
    if (HEAD_COLUMN == 0)
        f32(weight_at(row, head)) = head >= HEADS         ? 0
                                    : arg_weights != NULL ? f32(value_at(arg_weights, row, STRIDE_OF(HEADS), head))
                                                          : 1;
}
