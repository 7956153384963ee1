// Normalises and turns queries and keys, and stores keys and values in the cache. Blocks along x take a row each, and
// blocks along y some heads: of values, then of keys, and then of queries.
//
// As attention.glsl; BARE_Q_NORM and BARE_K_NORM (norms without weights); V_NORM; STAGED (whether `pages` is a prompt's
// copy of a window, whose own pages then get the last rows too); with ROTARY, ROTARY_PITCH: the width of a head's part,
// which ends in its rotary query.
#include "attention.glsl"

#define KV_BLOCKS CEIL_DIV(KV_HEADS, BLOCK_HEADS)

void store(const int encoding, int side, Segment segment, int position, Address page, int head, vec4 x) {
    const Encoded encoded = encode(encoding, x);
    if (head >= KV_HEADS) return;
    const int cell = position % PAGE_CELLS;
    store_cell(encoding, cell_at(encoding, page + arg_pages_offsets(side), head, cell, PAGE_CELLS), HEAD_COLUMN,
               encoded);
#if STAGED
    if (segment.rows - BLOCK_X > arg_window_count * PAGE_CELLS) return;
    const Address lasting = RING_PAGE(arg_window, segment.slot, position / PAGE_CELLS) + arg_pages_offsets(side);
    store_cell(encoding, cell_at(encoding, lasting, head, cell, PAGE_CELLS), HEAD_COLUMN, encoded);
#endif
}

#if ROTARY
// The first threads of a head turn its rotary part.
void store_rotary(bool is_query, int row, int head, int position, Address page) {
    if (HEAD_COLUMN >= ROTARY || head >= (is_query ? HEADS : KV_HEADS)) return;
    const vec4 x =
        f32x4(is_query ? value_at(arg_rotary_q, row * HEADS + head, ROTARY_PITCH, ROTARY_PITCH - ROTARY + HEAD_COLUMN)
                       : value_at(arg_rotary_k, row, ROTARY, HEAD_COLUMN));
    const Turns turns = Turns(arg_turns, arg_positions);
    const vec4 angles =
        vec4(angle_of(turns, HEAD_COLUMN / 2, row, position), angle_of(turns, HEAD_COLUMN / 2 + 1, row, position));
    const vec4 turned = fma(x, angles.xxzz, vec4(-x.y, x.x, -x.w, x.z) * angles.yyww);
    if (is_query)
        u32x2(item_at(arg_queries, row * HEADS + head, 2 * (HEAD + ROTARY)) + 2 * (HEAD + HEAD_COLUMN)) =
            to_halves(turned);
    else
        store_cell(RotaryEncoding, rotary_cell(page + arg_pages_offsets(1), position % PAGE_CELLS), HEAD_COLUMN,
                   encode(RotaryEncoding, turned));
}
#endif

void main() {
    const int row = BLOCK_X, block = BLOCK_Y - HAS_VALUES * KV_BLOCKS;
    const bool is_value = block < 0, is_query = block >= KV_BLOCKS;
    if (is_query && arg_queries == NULL) return;
    const int head = (is_value ? BLOCK_Y : is_query ? block - KV_BLOCKS : block) * BLOCK_HEADS + THREAD / HEAD_LANES;
    vec4 x = f32x4(
        is_query ? value_at(arg_q, row * HEADS + min(head, HEADS - 1), Q_PITCH, HEAD_COLUMN)
                 : value_at(is_value ? arg_v : arg_k, row * KV_HEADS + min(head, KV_HEADS - 1), HEAD, HEAD_COLUMN));
    const Segment segment = segment_of(row);
    const int position = segment.position + row - segment.first_row;
    const Address page = page_at(segment.slot, position / PAGE_CELLS);
    if (is_value) {
        if (V_NORM != 0) x = normalize_head(x, arg_v_norm, arg_v_eps);
        if (IS_ROTATED(ValueEncoding)) x = hadamard(x, 64);
        store(ValueEncoding, 1, segment, position, page, head, x);
        return;
    }
    const Address norm = is_query ? arg_q_norm : arg_k_norm;
    if (norm != NULL || (is_query ? BARE_Q_NORM : BARE_K_NORM) != 0)
        x = normalize_head(x, norm, is_query ? arg_q_eps : arg_k_eps);
#if ROTARY
    store_rotary(is_query, row, head, position, page);
#else
    x = turn_head(x, Turns(arg_turns, arg_positions), row, position);
#endif
    if (IS_ROTATED(KeyEncoding)) x = hadamard(x, HEAD);
    if (!is_query)
        store(KeyEncoding, 0, segment, position, page, head, x);
    else if (head < HEADS)
        u32x2(item_at(arg_queries, row * HEADS + head, 2 * (HEAD + ROTARY)) + 2 * HEAD_COLUMN) = to_halves(x);
}
