// Flash attention over any mask. It reads only the cells that are seen.
//
// A block takes QUERIES queries of one KV head, which are of one row if there is a selection. In decode, it takes one
// piece of what they see. In a prompt, it walks all. While each piece is one step, the sum of the pieces is what the
// registers hold. Once a longer piece needs those, the earlier sums wait in the place of their results.
//
// As mask.glsl and flash.glsl; DECODE.
#include "mask.glsl"

#include "flash.glsl"

POINTER(ToSharedF32, coherent, float, 4);
POINTER(ToSharedF32x4, coherent, vec4, 16);

Segment segment;
int kv_head, first_query, last_query;
// What the block walks in each of the two lists.
ivec2 own, pooled;

// Of one of the block's queries, of which those beyond the last repeat it: its row in the segment, its position, and
// its place among all heads of all rows.
int row_of(int query) { return min(first_query + query, last_query) / SHARING; }
int position_of(int query) { return segment.position + row_of(query); }
int index_of(int query) {
    return (segment.first_row + row_of(query)) * HEADS + kv_head * SHARING +
           min(first_query + query, last_query) % SHARING;
}
bool exists(int query) { return query < QUERIES && first_query + query <= last_query; }

int steps_in(ivec2 range) { return range.y < 0 ? 0 : range.y / KEYS - range.x / KEYS + 1; }
bool is_pooled(int step) { return POOL != 0 && step >= steps_in(own); }
int first_entry(int step) {
    return KEYS * (is_pooled(step) ? pooled.x / KEYS + step - steps_in(own) : own.x / KEYS + step);
}

// In a prompt, a window with nothing pooled beside it reaches at least to the horizon.
ivec2 sees(bool of_pool, int query) {
    ivec2 range = seen(of_pool, position_of(query));
#if WINDOW && !POOL && !DECODE
    range.y = max(range.y, arg_horizon);
#endif
    return range;
}

ivec2 seen_by_any(bool of_pool) { return ivec2(sees(of_pool, 0).x, sees(of_pool, QUERIES - 1).y); }

ivec2 seen_keys(int step, int query) { return sees(is_pooled(step), query) - first_entry(step); }
Address query_at(int query) { return item_at(arg_queries, index_of(query), 2 * QUERY_WIDTH); }

#if SELECTED
int selected(int index) {
    return int(f32(value_at(arg_selection, segment.first_row + row_of(0), STRIDE_OF(SELECTED), index)));
}
#endif

Cells cells_in(Address page, int key_offset, int value_offset, int cell, int count) {
    const Cell key = cell_at(KeyEncoding, page + key_offset, kv_head, cell, count);
    if (ROTARY != 0) return Cells(key, rotary_cell(page + value_offset, cell));
    return Cells(key, HAS_VALUES != 0 ? cell_at(ValueEncoding, page + value_offset, kv_head, cell, count) : key);
}

// Cells outside the range hold anything. Their place is taken by the nearest.
Cells cells_of(int step, int key) {
    const ivec2 range = is_pooled(step) ? pooled : own;
    int cell = clamp(first_entry(step) + key, range.x, range.y);
#if POOL
    if (is_pooled(step)) {
#if SELECTED
        cell = selected(cell);
#endif
        const Address page = TABLE_PAGE(arg_pooled, segment.slot, POOLED_PAGE(POOL, cell));
        return cells_in(page, arg_pooled_offsets(0), arg_pooled_offsets(1), cell % POOLED_CELLS(POOL),
                        POOLED_CELLS(POOL));
    }
#endif
#if BLOCK
    const int position = position_of(0);
    cell = (cell / BLOCK < seen_groups(position, BLOCK) ? selected(cell / BLOCK) : (position + 1) / BLOCK) * BLOCK +
           cell % BLOCK;
#endif
    return cells_in(page_at(segment.slot, cell / PAGE_CELLS), arg_pages_offsets(0), arg_pages_offsets(1),
                    cell % PAGE_CELLS, PAGE_CELLS);
}

// For each query: in decode, where its piece goes, or null. In a prompt, what its earlier sums and its last are
// multiplied by, and in the end its largest score and its mass.
#if DECODE
shared Address partials[QUERIES];

void emit(int query, int column, float sum) {
    if (partials[query] != NULL) f32(partials[query] + 4 * column) = sum;
}

void walk() {
    const bool of_pool = POOL != 0 && BLOCK_Y >= arg_partials_own;
    const ivec2 whole = seen_by_any(of_pool), none = ivec2(0, -1);
    const int count = count_pieces(of_pool, whole), back = BLOCK_Y - (of_pool ? arg_partials_own : 0);
    if (back >= count) return;
    // The largest pieces start first.
    const int piece = piece_of(of_pool, whole.y) - back;
    const ivec2 part =
        ivec2(max(whole.x, first_entry_of(of_pool, piece)), min(whole.y, first_entry_of(of_pool, piece + 1) - 1));
    own = of_pool ? none : part, pooled = of_pool ? part : none;
    begin();
    NO_UNROLL for (int step = 0; step < steps_in(part); step++)
        take_step(step, steps_in(part), arg_scale);
    if (THREAD % 8 == 0 && OWN_QUERY < QUERIES) {
        const ivec2 range = seen(of_pool, position_of(OWN_QUERY));
        const int index = piece - piece_of(of_pool, range.x);
        const bool counts = exists(OWN_QUERY) && index >= 0 && index < count_pieces(of_pool, range);
        partials[OWN_QUERY] = counts ? partial_at(index_of(OWN_QUERY), of_pool, index) : NULL;
        if (counts) f32x2(partials[OWN_QUERY] + 4 * HEAD) = own_mass;
    }
    barrier();
    emit_sums();
}
#else
shared vec2 notes[QUERIES];
bool waits;

void emit(int query, int column, float sum) {
    if (!exists(query)) return;
    const Address at = value_at(arg_results_out_values, index_of(query), HEAD, column);
    ToSharedF32(at).value = waits ? fma(sum, notes[query].y, ToSharedF32(at).value * notes[query].x) : sum;
}

void note(vec2 pair) {
    barrier();
    if (THREAD % 8 == 0 && OWN_QUERY < QUERIES) notes[OWN_QUERY] = pair;
    memoryBarrierBuffer();
    barrier();
}

bool starts_long_piece(int step) {
    const int entry = first_entry(step), piece = piece_of(is_pooled(step), entry);
    return first_entry_of(is_pooled(step), piece) == entry &&
           (waits || first_entry_of(is_pooled(step), piece + 1) > entry + KEYS);
}

void walk() {
    own = seen_by_any(false), pooled = seen_by_any(true), waits = false;
    const int steps = steps_in(own) + steps_in(pooled);
    vec2 whole = vec2(NO_SCORE, 0);
    begin();
    NO_UNROLL for (int step = 0; step < steps; step++) {
        take_step(step, steps, arg_scale);
        if (step + 1 < steps && !starts_long_piece(step + 1)) continue;
        note(add_mass(whole, own_mass));
        emit_sums();
        restart();
        waits = true;
    }
    note(whole);
    NO_UNROLL for (int first = 0; exists(first); first += BLOCK_HEADS) {
        const int query = min(first + THREAD / HEAD_LANES, QUERIES - 1), index = index_of(query);
        const bool real = exists(first + THREAD / HEAD_LANES);
        const vec4 x = real ? ToSharedF32x4(value_at(arg_results_out_values, index, HEAD, HEAD_COLUMN)).value : vec4(0);
        finish(x, notes[query].x, notes[query].y, load_gates(index), index, position_of(query), real);
    }
}
#endif

void main() {
#if defined(arg_segment_slot)
    segment = SEGMENT(arg_segment);
#elif defined(arg_batch)
    segment = batch_segment(arg_batch, BLOCK_Z);
#else
    segment = segment_at(BLOCK_Z);
#endif
    // In a prompt, the blocks with the most keys start first.
    const int in_row = CEIL_DIV(SHARING, QUERIES), count = segment.rows * SHARING;
    const int units = SELECTED != 0 ? segment.rows * in_row : CEIL_DIV(count, QUERIES),
              unit = units - 1 - BLOCK_X / KV_HEADS;
    if (unit < 0) return;
    kv_head = BLOCK_X % KV_HEADS;
    first_query = SELECTED != 0 ? unit / in_row * SHARING + unit % in_row * QUERIES : unit * QUERIES;
    last_query = min(first_query + QUERIES, SELECTED != 0 ? (unit / in_row + 1) * SHARING : count) - 1;
    walk();
}
