// What the two forms of a prompt's product share. A block takes ROWS rows of the input, which pass through two stages
// of shared memory. Each warp reads two tiles of weights straight into its registers, and takes the lanes of
// `strata_ops::exact` one after another, so that a result has the bits of decode's.
//
// As groups.cuh; COLUMNS; ROWS; RESIDENT: blocks for an SM; ADD: add to the output.
#pragma once
#include "groups.cuh"
#include "order.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, SPANS = ceil_div(COLUMNS, SPAN);

DEVICE bool ends_lane(int span) { return SPANS <= PRODUCT_LANES || span + PRODUCT_LANES >= SPANS; }

// After the last span comes any.
DEVICE int span_after(int span) {
    return ends_lane(span) ? least(span % PRODUCT_LANES + 1, SPANS - 1) : span + PRODUCT_LANES;
}

// One block's work.
struct Task {
    Activations input;
    const int* rows; // of the output, in shared memory; those beyond the last repeat it
    int count;
    const u8* weights;
    float* out;
    int outputs;
    int across; // the blocks that share these rows
    float scale;

#ifdef PAIRS_PER_ROW
    DEVICE u32 input_row(int i) const { return u32(rows[i]) / PAIRS_PER_ROW; }
#else
    DEVICE u32 input_row(int i) const { return u32(rows[i]); }
#endif

    template <class W> DEVICE const u8* tile(int index) const {
        return weights + group_offset<W>() + u64(least(index, (outputs - 1) / TILE_ROWS)) * tile_bytes<W>(PITCH);
    }

    // A thread has two neighbouring results in each of two tiles, for N of the rows. All that they are added to is
    // loaded before anything is stored.
    template <class W, int N, class RowOf>
    DEVICE void write(int first_tile, float (&sums)[N][2][2], RowOf row_of) const {
        const auto has = [&](int i, int tile) {
            return row_of(i) < count && (first_tile + tile) * TILE_ROWS < outputs;
        };
        float* to[N];
        UNROLL for (int i = 0; i < N; i++)
            to[i] =
                out + u64(u32(rows[row_of(i)])) * u32(stride_of(outputs)) + (first_tile * TILE_ROWS + 2 * pair_id<W>());
        UNROLL for (int item = 0; IS_AFFINE<W> && item < 4 * N; item++) {
            const int output =
                least(first_tile + item / 2 % 2, (outputs - 1) / TILE_ROWS) * TILE_ROWS + 2 * pair_id<W>();
            float& sum = sums[item / 4][item / 2 % 2][item % 2];
            sum = AffineMap<W>(weights, outputs, PITCH)(sum, output + item % 2);
        }
        UNROLL for (int item = 0; ADD && item < 2 * N; item++) {
            float before[2] = {}, (&sum)[2] = sums[item / 2][item % 2];
            if (has(item / 2, item % 2)) load_values(before, to[item / 2] + item % 2 * TILE_ROWS);
            sum[0] = fmaf(scale, sum[0], before[0]), sum[1] = fmaf(scale, sum[1], before[1]);
        }
        UNROLL for (int item = 0; item < 2 * N; item++) {
            if (has(item / 2, item % 2)) store_values(to[item / 2] + item % 2 * TILE_ROWS, sums[item / 2][item % 2]);
        }
    }
};

// One span of a warp's two tiles.
template <class W> struct Tiles {
    static constexpr int BYTES = tile_bytes<W>(SPAN);
    const u8* starts[2];
    int groups;

    DEVICE Tiles(const Task& task, int first_tile, int span)
        : starts{task.tile<W>(first_tile) + span * BYTES, task.tile<W>(first_tile + 1) + span * BYTES},
          groups(groups_in<COLUMNS>(span)) {}

    // Asks L2 for it.
    DEVICE void prefetch() const {
        const u8* start = lane_id() < 16 ? starts[0] : starts[1];
        const u32 last = BYTES * groups / SPAN_GROUPS - 1;
        UNROLL for (int round = 0; round < BYTES; round += 16 * 128)
            prefetch_l2(start + least(round + threadIdx.x % 16 * 128, last));
    }
};
