// Keeps the cells of lowest rank. A block takes a row. It finds the rank of the last cell that is kept by a radix
// select, in three passes of 11 bits. Each warp then counts what it keeps of a run of cells, and writes them in order.
//
// As select.cuh; THREADS.
#include "select.cuh"

constexpr int WARPS = THREADS / 32, BINS = 2048, OWN_BINS = BINS / THREADS;

struct Args {
    Rows rows;
    Ranks ranks;
    float* out;
};

// The sum over this lane and those before it.
DEVICE int sum_through_lane(int value) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const int other = shuffle(value, (lane_id() - step) & 31);
        if (lane_id() >= step) value += other;
    }
    return value;
}

// The sum of the last lanes' values in the warps before this one. The whole block calls it.
DEVICE int sum_before_warp(int value, int (&totals)[WARPS]) {
    if (lane_id() == 31) totals[warp_id()] = value;
    __syncthreads();
    return shuffle(sum_through_lane(lane_id() < warp_id() ? totals[lane_id()] : 0), 31);
}

KERNEL(THREADS, 1) select_best(const Args args) {
    __shared__ int bins[BINS], totals[2][WARPS], found_wanted;
    __shared__ u32 found_limit;
    release_next_kernel();
    const int row = args.ranks.first_row + blockIdx.x;
    const Segment segment = args.rows.segment_of(row);
    const int count = cells_at(segment.position + row - segment.first_row);
    const auto fours = reinterpret_cast<const Packed<u32, 4>*>(args.ranks.of(row));
    float* out = args.out + u64(row) * stride_of(SELECTED);
    await_earlier_kernels();
    if (count <= SELECTED) {
        for (int cell = threadIdx.x; cell < count; cell += THREADS) out[cell] = cell;
        return;
    }

    // The leading bits of the last rank that is kept, and how many are kept of the cells that share them.
    u32 limit = 0;
    int wanted = SELECTED;
    NO_UNROLL for (int pass = 0; pass < 3; pass++) {
        const int shift = most(21 - 11 * pass, 0), first_bin = OWN_BINS * threadIdx.x;
        const u32 known = ~(~0u >> 11 * pass);
        UNROLL for (int i = 0; i < OWN_BINS; i++)
            bins[first_bin + i] = 0;
        __syncthreads();
        _Pragma("unroll 4") for (int cell = 4 * threadIdx.x; cell < count; cell += 4 * THREADS) {
            const Packed<u32, 4> ranks = fours[cell / 4];
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 rank = ranks.items[i];
                if (cell + i < count && (rank & known) == limit) atomic_add(&bins[(rank >> shift) % BINS], 1);
            }
        }
        __syncthreads();
        int own = 0;
        UNROLL for (int i = 0; i < OWN_BINS; i++)
            own += bins[first_bin + i];
        const int through = sum_through_lane(own);
        int left = wanted - (sum_before_warp(through, totals[0]) + through - own);
        UNROLL for (int bin = first_bin; bin < first_bin + OWN_BINS; bin++) {
            if (left > 0 && left <= bins[bin]) found_limit = limit | u32(bin) << shift, found_wanted = left;
            left -= bins[bin];
        }
        __syncthreads();
        limit = found_limit, wanted = found_wanted;
    }

    // Bit i tells whether cell + i is better than the limit, and bit 16 + i whether it ties.
    const auto compare = [&](int cell) {
        const Packed<u32, 4> ranks = fours[least(cell, count - 1) / 4];
        u32 bits = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            if (cell + i < count && ranks.items[i] <= limit) bits |= (ranks.items[i] < limit ? 1 : 0x10000) << i;
        }
        return bits;
    };
    const int length = ceil_div(count, 128 * WARPS) * 128;
    const int start = warp_id() * length, end = least(start + length, count);
    int better = 0, ties = 0;
    _Pragma("unroll 4") for (int first = start; first < end; first += 128) {
        const u32 bits = compare(first + 4 * lane_id());
        better += count_ones(bits & 0xffff), ties += count_ones(bits >> 16);
    }
    better = sum_before_warp(sum_through_lane(better), totals[0]);
    ties = sum_before_warp(sum_through_lane(ties), totals[1]);
    u32 next = compare(start + 4 * lane_id());
    NO_UNROLL for (int first = start; first < end; first += 128) {
        const int cell = first + 4 * lane_id();
        const u32 bits = next;
        next = compare(cell + 128);
        if (!warp_any(bits != 0)) continue;
        const int own = count_ones(bits & 0xffff) | count_ones(bits >> 16) << 16, through = sum_through_lane(own);
        int better_before = better + (through - own) % 0x10000, ties_before = ties + (through - own) / 0x10000;
        UNROLL for (int i = 0; i < 4; i++) {
            const bool is_better = bits >> i & 1, is_tie = bits >> (16 + i) & 1;
            if (is_better || (is_tie && ties_before < wanted))
                out[better_before + least(ties_before, wanted)] = cell + i;
            better_before += is_better, ties_before += is_tie;
        }
        better = shuffle(better_before, 31), ties = shuffle(ties_before, 31);
    }
}
