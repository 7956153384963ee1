// Which cells a row sees (see `strata_ops::AttentionMask`), and how its sums become its result.
//
// A row sees a range of "entries" in each of two lists: that of its own cache, and that of a pooled one. An entry is
// the number of a cell, unless a selection stands between. A range is its first and its last entry, which is -1 if it
// is empty.
//
// As attention.glsl. Each of these is 0 if there is none: WINDOW; BLOCK (positions in a selected block); POOL
// (positions in a cell of the pooled cache); SELECTED (the width of the selection). KEYS (the entries in a step);
// SINGLES and PIECE_BITS, as in `piece_of`.
#include "attention.glsl"
#include "powers.glsl"
#include "quantized.glsl"

#define BLOCK_SIZE MOST(BLOCK, 1)
#define POOL_SIZE MOST(POOL, 1)

// How many of the whole groups up to a position are seen.
int seen_groups(int position, int size) {
    return SELECTED != 0 ? min((position + 1) / size, SELECTED) : (position + 1) / size;
}

ivec2 seen(bool pooled, int position) {
    if (pooled) return ivec2(0, POOL != 0 ? seen_groups(position, POOL_SIZE) - 1 : -1);
    if (BLOCK != 0) return ivec2(0, seen_groups(position, BLOCK_SIZE) * BLOCK_SIZE + (position + 1) % BLOCK_SIZE - 1);
    return ivec2(WINDOW != 0 ? max(position + 1 - WINDOW, 0) : 0, position);
}

// Each list is cut into pieces at fixed entries, which decode takes side by side. The pieces of a window are a step
// each, and so are the first SINGLES of any list. Then they have eight steps, until each doubling of the list adds
// 2^PIECE_BITS of them.
#define SINGLES_BEYOND_EIGHTS (SINGLES - SINGLES / 8)

int piece_of(bool pooled, int entry) {
    const int step = entry / KEYS;
    if ((WINDOW != 0 && !pooled) || step < SINGLES) return step;
    const int doublings = max(findMSB(step) - 3 - PIECE_BITS, 0);
    return SINGLES_BEYOND_EIGHTS + (doublings << PIECE_BITS) + (step >> (3 + doublings));
}

int first_entry_of(bool pooled, int piece) {
    if ((WINDOW != 0 && !pooled) || piece < SINGLES) return KEYS * piece;
    const int index = piece - SINGLES_BEYOND_EIGHTS, doublings = max((index >> PIECE_BITS) - 1, 0);
    return KEYS * ((index - (doublings << PIECE_BITS)) << (3 + doublings));
}

int count_pieces(bool pooled, ivec2 range) {
    return range.y < 0 ? 0 : piece_of(pooled, range.y) - piece_of(pooled, range.x) + 1;
}

#ifdef arg_partials_all
// One head's attention over one piece: its sums, its largest score and its mass. Each head of each row has room for the
// pieces of its own cache and then for the pooled ones.
Address partial_at(int query, bool pooled, int index) {
    return item_at(arg_partials_all, query * arg_partials_both + (pooled ? arg_partials_own : 0) + index,
                   4 * HEAD + 16);
}
#endif

#ifdef arg_results_q
// What a thread's four results of a head are multiplied by. `query` counts all heads of all rows.
vec4 load_gates(int query) {
    return GATED != 0 ? sigmoid(f32x4(value_at(arg_results_q, query, Q_PITCH, HEAD + HEAD_COLUMN))) : vec4(1);
}

// Counts in the sink, undoes the rotation and the turn, and applies the gates. The whole block calls it.
void finish(vec4 sums, float largest, float mass, vec4 gates, int query, int position, bool real) {
    const int head = query % HEADS;
    if (arg_results_sinks != NULL) mass += exp2(fma(f32(arg_results_sinks + 4 * head), LOG2_E, -largest));
    if (IS_ROTATED(ValueEncoding)) sums = hadamard(sums, HAS_VALUES != 0 ? 64 : HEAD);
    if (HAS_VALUES == 0 && ROTARY == 0) sums = turn_head(sums, Turns(arg_results_turns, NULL), 0, -position);
    store_activations(ACTIVATIONS(arg_results_out), query / HEADS, HEADS * HEAD, head * HEAD + HEAD_COLUMN,
                      sums * (1 / mass) * gates, real);
}
#endif
