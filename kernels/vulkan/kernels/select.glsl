// The shape of one selection.
//
// HEADS; HEAD (its width); POOL (positions in a cell); SELECTED (the most cells that are kept).

// A row has its queries in f16, and then their weights. Heads are padded with zeros to a multiple of eight.
#define PADDED_HEADS (CEIL_DIV(HEADS, 8) * 8)

#ifdef arg_queries
Address query_at(int row, int head) {
    return item_at(arg_queries, row, PADDED_HEADS * (2 * HEAD + 4)) + 2 * HEAD * head;
}
Address weight_at(int row, int head) { return query_at(row, PADDED_HEADS) + 4 * head; }
#endif

#ifdef arg_ranks_all
// The scores of a row, as "ranks": unsigned numbers that fall as the scores rise.
Address rank_at(int row, int cell) {
    return value_at(arg_ranks_all, row - arg_ranks_first_row, arg_ranks_stride, cell);
}
#endif

int cells_at(int position) { return (position + 1) / POOL; }
