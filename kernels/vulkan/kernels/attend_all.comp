// Flash attention in which every row sees all rows. A block takes QUERIES rows of one head.
//
// As flash.glsl; HEADS; RUN: 0, or the rows that see only each other.
#define KeyEncoding KV_F16
#define ValueEncoding KV_F16
#include "kv.glsl"

#include "flash.glsl"

#define WIDTH (HEADS * HEAD)
#define FIRST_ROW (arg_first_query + BLOCK_X * QUERIES)

shared float inverses[QUERIES];

// The place of rows beyond the last is taken by the last.
Address head_at(int row) { return item_at(arg_qkv, min(row, arg_rows - 1), 6 * WIDTH) + 2 * HEAD * BLOCK_Y; }

Address query_at(int query) { return head_at(FIRST_ROW + query); }

ivec2 seen_keys(int step, int query) {
    const int first = RUN != 0 ? min(FIRST_ROW + query, arg_rows - 1) / MOST(RUN, 1) * RUN : 0;
    return ivec2(first, (RUN != 0 ? min(first + RUN, arg_rows) : arg_rows) - 1) - step * KEYS;
}

Cells cells_of(int step, int key) {
    const Address at = head_at(step * KEYS + key);
    return Cells(Cell(at + 2 * WIDTH, NULL), Cell(at + 4 * WIDTH, NULL));
}

void emit(int query, int column, float sum) {
    if (FIRST_ROW + query < arg_rows && column < HEAD)
        f32(value_at(arg_out, FIRST_ROW + query, WIDTH, BLOCK_Y * HEAD + column)) = sum * inverses[query];
}

void main() {
    begin();
    NO_UNROLL for (int step = 0; step * KEYS < arg_rows; step++)
        take_step(step, CEIL_DIV(arg_rows, KEYS), arg_scale);
    if (THREAD % 8 == 0 && OWN_QUERY < QUERIES) inverses[OWN_QUERY] = 1 / own_mass.y;
    barrier();
    emit_sums();
}
