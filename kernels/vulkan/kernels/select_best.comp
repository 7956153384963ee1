// Keeps the cells of lowest rank. A block takes a row. It finds the rank of the last cell that is kept by a radix
// select, in three passes of 11 bits, and then writes the cells in order.
//
// As select.glsl.
#include "select.glsl"

#define BINS 2048
#define OWN_BINS (BINS / THREADS)

shared int bins[BINS], totals[THREADS / SUBGROUP], found_wanted;
shared uint found_limit;

// The sum over the threads before this one, and over all. The whole block calls it.
int sum_before(int value, out int total) {
    int before = subgroupExclusiveAdd(value);
    barrier();
    if (gl_SubgroupInvocationID == SUBGROUP - 1) totals[gl_SubgroupID] = before + value;
    barrier();
    total = 0;
    for (int i = 0; i < THREADS / SUBGROUP; i++) {
        if (i == gl_SubgroupID) before += total;
        total += totals[i];
    }
    return before;
}

void main() {
    const int row = arg_ranks_first_row + BLOCK_X;
    const Segment segment = segment_of(row);
    const int count = cells_at(segment.position + row - segment.first_row);
    const Address to = value_at(arg_out, row, STRIDE_OF(SELECTED), 0);
    if (count <= SELECTED) {
        for (int cell = THREAD; cell < count; cell += THREADS) f32(to + 4 * cell) = cell;
        return;
    }
    // The leading bits of the last rank that is kept, and how many are kept of the cells that share them.
    uint limit = 0;
    int wanted = SELECTED, total;
    NO_UNROLL for (int pass = 0; pass < 3; pass++) {
        const int shift = max(21 - 11 * pass, 0), first_bin = OWN_BINS * THREAD;
        const uint known = ~(~0u >> 11 * pass);
        UNROLL for (int i = 0; i < OWN_BINS; i++)
            bins[first_bin + i] = 0;
        barrier();
        PARTLY_UNROLL for (int cell = 4 * THREAD; cell < count; cell += 4 * THREADS) {
            const uvec4 ranks = u32x4(rank_at(row, cell));
            UNROLL for (int i = 0; i < 4; i++) {
                if (cell + i < count && (ranks[i] & known) == limit) atomicAdd(bins[(ranks[i] >> shift) % BINS], 1);
            }
        }
        barrier();
        int own = 0;
        UNROLL for (int i = 0; i < OWN_BINS; i++)
            own += bins[first_bin + i];
        int left = wanted - sum_before(own, total);
        UNROLL for (int i = 0; i < OWN_BINS; i++) {
            if (left > 0 && left <= bins[first_bin + i])
                found_limit = limit | uint(first_bin + i) << shift, found_wanted = left;
            left -= bins[first_bin + i];
        }
        barrier();
        limit = found_limit, wanted = found_wanted;
    }
    // The low half of a count is of the cells that are better than the limit, and the high half of those that tie.
    ivec2 earlier = ivec2(0);
    NO_UNROLL for (int first = 0; first < count; first += 4 * THREADS) {
        const int cell = first + 4 * THREAD;
        const uvec4 ranks = u32x4(rank_at(row, min(cell, (count - 1) / 4 * 4)));
        ivec4 marks;
        UNROLL for (int i = 0; i < 4; i++)
            marks[i] = cell + i >= count || ranks[i] > limit ? 0 : ranks[i] < limit ? 1 : 0x10000;
        int before = sum_before(marks.x + marks.y + marks.z + marks.w, total);
        UNROLL for (int i = 0; i < 4; i++) {
            const int better = earlier.x + (before & 0xffff), ties = earlier.y + (before >> 16);
            if (marks[i] == 1 || (marks[i] != 0 && ties < wanted))
                f32(to + 4 * (better + min(ties, wanted))) = cell + i;
            before += marks[i];
        }
        earlier += ivec2(total & 0xffff, total >> 16);
    }
}
