// Scores the cells of an index. A block takes ROWS rows of a segment, and a thread a cell. The queries pass through
// shared memory, eight heads at a time.
//
// As select.glsl; Encoding; ROWS.
#include "kv.glsl"
#include "select.glsl"

shared vec4 queries[8 * HEAD / 4];

float score(Cell cell, int row) {
    float sum = 0;
    NO_UNROLL for (int first = 0; first < PADDED_HEADS; first += 8) {
        barrier();
        for (int i = THREAD; i < 8 * HEAD / 4; i += THREADS)
            queries[i] = from_halves(u32x2(query_at(row, first) + 8 * i));
        barrier();
        float dots[8] = float[](0, 0, 0, 0, 0, 0, 0, 0);
        PARTLY_UNROLL for (int column = 0; column < HEAD; column += 8) {
            const Eight key = unpack_eight(Encoding, fetch_eight(Encoding, cell, column), column);
            UNROLL for (int i = 0; i < 16; i++)
                dots[i / 2] = add_products(queries[(i / 2 * HEAD + column) / 4 + i % 2], key[i % 2], dots[i / 2]);
        }
        UNROLL for (int i = 0; i < 8; i++)
            sum = fma(max(dots[i], 0), f32(weight_at(row, first + i)), sum);
    }
    return sum;
}

void main() {
    const Segment segment = segment_at(BLOCK_Z);
    const int first_index = ROWS * BLOCK_Y, end_index = min(first_index + ROWS, segment.rows);
    const int count = cells_at(segment.position + end_index - 1);
    if (count <= SELECTED) return;
    NO_UNROLL for (int first = BLOCK_X * THREADS; first < count; first += THREADS * int(gl_NumWorkGroups.x)) {
        // Cells beyond the last hold anything, so it takes their place.
        const int own = min(first + THREAD, count - 1);
        const Address heads = TABLE_PAGE(arg_pages, segment.slot, POOLED_PAGE(POOL, own)) + arg_pages_offsets(0);
        const Cell cell = cell_at(Encoding, heads, 0, own % POOLED_CELLS(POOL), POOLED_CELLS(POOL));
        NO_UNROLL for (int row = segment.first_row + first_index; row < segment.first_row + end_index; row++) {
            const uint rank = ~key_of(score(cell, row));
            u32(rank_at(row, first + THREAD)) = rank;
        }
    }
}
