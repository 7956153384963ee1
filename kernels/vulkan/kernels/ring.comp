// Moves rows between a stream and its sequence's ring, a block to a row.
//
// RING_ROWS; KEEP: 1 saves the last `kept` rows of each segment; 0 gives each row that of the position before.

void main() {
    const int row = BLOCK_X, bytes = 4 * arg_stride;
    const Segment segment = segment_of(row);
    const int index = row - segment.first_row, position = segment.position + index;
    const Address ring = arg_ring + segment.slot * arg_slot_bytes;
    Address from = item_at(arg_from, row, bytes) - (KEEP != 0 ? 0 : bytes), to = item_at(arg_to, row, bytes);
    if (KEEP != 0) {
        if (index < segment.rows - arg_kept) return;
        to = item_at(ring, position % RING_ROWS, bytes);
    } else if (arg_from == NULL || (index == 0 && arg_has_earlier_chunk == 0)) {
        from = item_at(ring, (position + RING_ROWS - 1) % RING_ROWS, bytes);
    }
    for (int at = 16 * THREAD; at < bytes; at += 16 * THREADS)
        u32x4(to + at) = KEEP != 0 || position > 0 ? u32x4(from + at) : uvec4(0);
}
