// The decode product: tiles of weights times up to eight rows, in the order that `strata_ops::exact` fixes.
//
// Eight warps work together. Each is one lane of that order: it takes every eighth span of 256 columns. Where a matrix
// has fewer than eight spans, the warps form teams, each with tiles of its own. The lanes' sums meet in shared memory.
#pragma once
#include "order.cuh"

constexpr int MATVEC_THREADS = 256;

// One span of one tile of quantized weights. Thread t of a quad unpacks the scales of groups 2t and 2t + 1.
template <class W, int FLOAT_GROUPS, bool FLOAT = W::FLOAT> struct TileSpan {
    using Input = QuantizedSpan;
    static constexpr int RUNS = 32 / W::RUN;
    Fetched<W, true> codes[SPAN_GROUPS], scales[2];

    static DEVICE const Input* input(const Activations& x, int row, int columns) {
        return x.spans + row * ceil_div(columns, SPAN);
    }
    static DEVICE u32 own_group(int i, int groups) { return 2 * in_quad() + i < groups ? 2 * in_quad() + i : 0; }

    DEVICE void fetch(const u8* weights, int groups) {
        UNROLL for (int j = 0; j < SPAN_GROUPS; j++)
            codes[j].fetch(weights, j < groups ? j : 0);
        UNROLL for (int i = 0; i < 2; i++)
            scales[i].fetch(weights, own_group(i, groups));
    }

    // In shared memory, a row's chunks of 16 bytes are shuffled, so that those of eight rows lie in different banks.
    static DEVICE u32 place_of(u32 row, u32 at) { return at ^ 16 * row; }

    using Groups = Group[SPAN_GROUPS][2];
    using OwnGroups = Group[2][2];

    // The right operand of the tensor cores is the row's whole span, a group to a column. So of the product with group
    // j's weights only column j is wanted. It lands in the thread that has its scale, and the sum passes from one to
    // the next.
    static DEVICE void add_row(const Groups& w, const OwnGroups& own, int groups, const Input& span, float* sums,
                               bool resume) {
        const uint2 x = {span.codes[quad_id()][in_quad()], span.codes[quad_id()][4 + in_quad()]};
        float x_scales[2], x_sums[2 * RUNS] = {}, sum[2] = {};
        load_values(x_scales, span.scales + 2 * in_quad());
        if (W::BIAS) load_values(x_sums, (RUNS == 1 ? span.sums : span.half_sums) + 2 * RUNS * in_quad());
        if (resume && in_quad() == 0) load_values(sum, sums);
        UNROLL for (int j = 0; j < SPAN_GROUPS; j++) {
            const int i = j % 2;
            UNROLL for (int h = 0; h < RUNS; h++) {
                const Dots<W> dots(w[j], h, x);
                UNROLL for (int r = 0; r < 2 && j < groups; r++)
                    dots.template add<false>(sum[r], 2 * r + i, own[i][r], h, x_scales[i], x_sums[RUNS * i + h]);
            }
            UNROLL for (int r = 0; r < 2 && i == 1; r++)
                sum[r] = shuffle(sum[r], 4 * quad_id() + j / 2);
        }
        if (in_quad() == 0) store_values(sums, sum);
    }

    // The right operand is one group, a row to a column. Thread t of a quad gets rows 2t and 2t + 1.
    static DEVICE void add_rows(const Groups& w, const OwnGroups& own, int groups, const Input* spans, int rows,
                                float* sums, bool resume) {
        const auto place = [&](int wanted, const void* member) {
            const u32 row = least(wanted, rows - 1);
            return reinterpret_cast<const u8*>(spans + row) +
                   place_of(row, static_cast<const u8*>(member) - reinterpret_cast<const u8*>(spans));
        };
        float sum[2][2] = {}, *kept = sums + 2 * in_quad() * TILE_ROWS;
        UNROLL for (int n = 0; n < 2; n++) {
            if (resume && 2 * in_quad() + n < rows) load_values(sum[n], kept + n * TILE_ROWS);
        }
        UNROLL for (int t = 0; t < SPAN_GROUPS / 2; t++) {
            u32 x[4];
            load_matrices(x, place(lane_id() % 8, spans->codes[2 * t] + lane_id() / 8 * 4));
            float x_scales[2][2], x_sums[2][2 * RUNS] = {};
            UNROLL for (int n = 0; n < 2; n++) {
                const auto floats = [&](const float* member) {
                    return reinterpret_cast<const float*>(place(2 * in_quad() + n, member));
                };
                load_values(x_scales[n], floats(spans->scales + 2 * t));
                if (W::BIAS)
                    load_values(x_sums[n], floats((RUNS == 1 ? spans->sums : spans->half_sums) + 2 * RUNS * t));
            }
            UNROLL for (int item = 0; item < 2 * RUNS; item++) {
                const int i = item / RUNS, h = item % RUNS;
                const Dots<W> dots(w[2 * t + i], h, {x[2 * i], x[2 * i + 1]});
                UNROLL for (int r = 0; r < 2; r++) {
                    Group scales;
                    scales.scale[h] = shuffle(own[i][r].scale[h], 4 * quad_id() + t);
                    if (W::BIAS) scales.bias[h] = shuffle(own[i][r].bias[h], 4 * quad_id() + t);
                    UNROLL for (int n = 0; n < 2 && 2 * t + i < groups; n++)
                        dots.template add<false>(sum[n][r], 2 * r + n, scales, h, x_scales[n][i], x_sums[n][item]);
                }
            }
        }
        UNROLL for (int n = 0; n < 2; n++) {
            if (2 * in_quad() + n < rows) store_values(kept + n * TILE_ROWS, sum[n]);
        }
    }

    // `sums` has a lane's sum for each row and each of the tile's outputs. They start at zero unless `resume`.
    DEVICE void add(const u8*, int groups, const Input* spans, int rows, float* sums, bool resume) const {
        Groups w;
        OwnGroups own;
        UNROLL for (int i = 0; i < 2 * SPAN_GROUPS; i++)
            w[i / 2][i % 2] = codes[i / 2].unpack(i / 2, i % 2);
        UNROLL for (int i = 0; i < 4; i++)
            own[i / 2][i % 2] = scales[i / 2].unpack(own_group(i / 2, groups), i % 2);
        if (rows == 1)
            add_row(w, own, groups, *spans, sums + 2 * quad_id(), resume);
        else
            add_rows(w, own, groups, spans, rows, sums + 2 * quad_id(), resume);
    }

    static constexpr int SUMS = TILE_ROWS;
    static DEVICE float lane_sum(const float* sums, int output) { return sums[output]; }
};

// The same for float weights, of which GROUPS groups are in registers at a time. A thread's share is its chain.
template <class W, int GROUPS> struct TileSpan<W, GROUPS, true> {
    using Input = Packed<float, SPAN>;
    Fetched<W, true> fetched[GROUPS];

    static DEVICE const Input* input(const Activations& x, int row, int columns) {
        return reinterpret_cast<const Input*>(x.values + row * columns);
    }

    static DEVICE u32 place_of(u32, u32 at) { return at; }

    DEVICE void fetch(const u8* weights, int groups, int first = 0) {
        UNROLL for (int j = 0; j < GROUPS; j++)
            fetched[j].fetch(weights, first + j < groups ? first + j : 0);
    }

    DEVICE void add(const u8* weights, int groups, const Input* spans, int rows, float* sums, bool resume) {
        NO_UNROLL for (int first = 0; first < SPAN_GROUPS && first < groups; first += GROUPS) {
            if (first > 0) fetch(weights, groups, first);
            NO_UNROLL for (int row = 0; row < rows; row++) {
                float sum[2] = {}, *kept = sums + row * SUMS + share_id<W>() * TILE_ROWS + 2 * pair_id<W>();
                if (resume || first > 0) load_values(sum, kept);
                UNROLL for (int j = 0; j < GROUPS; j++) {
                    if (first + j >= groups) break;
                    const Floats w[2] = {fetched[j].unpack(0, 0), fetched[j].unpack(0, 1)};
                    HALVES {
                        float x[4];
                        load_values(x, spans[row].items + 32 * (first + j) + 16 * h + 4 * share_id<W>());
                        UNROLL for (int i = 0; i < 8; i++)
                            sum[i % 2] = fmaf(w[i % 2].values[h][i / 2], x[i / 2], sum[i % 2]);
                    }
                }
                store_values(kept, sum);
            }
        }
    }

    static constexpr int SUMS = 4 * TILE_ROWS;
    static DEVICE float lane_sum(const float* sums, int output) {
        return (sums[output] + sums[TILE_ROWS + output]) +
               (sums[2 * TILE_ROWS + output] + sums[3 * TILE_ROWS + output]);
    }
};

// A matrix of OUTPUTS rows and COLUMNS columns, of which each warp takes DEPTH tiles. A warp may keep FLOAT_BYTES bytes
// of each row of float weights in registers. The warps form teams unless WHOLE. It may be a slice of wider tiles.
// With IN_PAIRS, a warp has one tile and up to two spans, and loads both at once.
template <class W, int COLUMNS, int OUTPUTS, int DEPTH, int FLOAT_BYTES = 256, bool WHOLE = false,
          int TILE_COLUMNS = COLUMNS, bool IN_PAIRS = false>
struct Matvec {
    using Work = TileSpan<W, least(most(FLOAT_BYTES / W::BYTES, 1), SPAN_GROUPS)>;
    using Input = typename Work::Input;
    static constexpr int SPANS = ceil_div(COLUMNS, SPAN), LANES = least(SPANS, 8), TEAMS = WHOLE ? 1 : 8 / LANES;
    static constexpr int TILES = ceil_div(OUTPUTS, TILE_ROWS), BLOCK_TILES = TEAMS * DEPTH;
    static constexpr int BLOCKS = ceil_div(TILES, BLOCK_TILES), BLOCK_OUTPUTS = BLOCK_TILES * TILE_ROWS;
    static constexpr int TILE_BYTES = tile_bytes<W>(TILE_COLUMNS), SPAN_BYTES = tile_bytes<W>(SPAN);
    static constexpr int INPUTS = IN_PAIRS ? 16 : 8; // spans of a row in shared memory
    static constexpr int SHARED_BYTES_FOR_A_ROW = INPUTS * sizeof(Input) + 8 * DEPTH * Work::SUMS * sizeof(float);
    static_assert(!IN_PAIRS || (DEPTH == 1 && SPANS > 8 && SPANS <= 16));

    u8* shared;
    int rows;
    const Input* staged = nullptr; // the inputs by span and row, if `ready` puts them in shared memory itself

    DEVICE float* sums(int tile, int lane) const {
        return reinterpret_cast<float*>(shared + INPUTS * rows * sizeof(Input)) +
               (tile * LANES + lane) * rows * Work::SUMS;
    }

    static DEVICE AffineMap<W> affine(const u8* matrix) { return {matrix, OUTPUTS, TILE_COLUMNS}; }

    static DEVICE void prefetch(const u8* weights, int span) {
        if (span < SPANS) prefetch_range(weights, SPAN_BYTES * groups_in<COLUMNS>(span) / SPAN_GROUPS, lane_id(), 32);
    }

    // Starts a warp's copy of one span of each row.
    template <class RowOf> DEVICE void copy(Input* to, const Activations& x, RowOf row_of, int span) const {
        NO_UNROLL for (int row = 0; row < rows; row++) {
            const u8* from = reinterpret_cast<const u8*>(Work::input(x, row_of(row), COLUMNS) + span);
            UNROLL for (u32 round = 0; round < sizeof(Input); round += 16 * 32) {
                const u32 at = round + 16 * lane_id();
                if (at < (W::FLOAT ? 128 * groups_in<COLUMNS>(span) : sizeof(Input)))
                    copy_async(reinterpret_cast<u8*>(to + row) + Work::place_of(row, at), from + at);
            }
        }
    }

    static DEVICE void await_copies() { commit_copies(), wait_copies<0>(), sync_warp(); }

    // Works out the lanes' sums for a block of tiles, where input row i is `row_of(i)`. The first weights are on their
    // way before `ready` is called, which must await the inputs.
    template <class RowOf, class Ready>
    DEVICE void add(const u8* matrix, int block, const Activations& x, RowOf row_of, Ready ready) const {
        const int warp = warp_id() % 8, lane = warp % LANES, team = warp / LANES;
        if (team >= TEAMS) return ready();
        const auto weights = [&](int i, int span) {
            return matrix + u64(least(block * BLOCK_TILES + team * DEPTH + i, TILES - 1)) * TILE_BYTES +
                   span * SPAN_BYTES;
        };
        if (lane == 0)
            affine(matrix).prefetch(least((block * TEAMS + team) * DEPTH * TILE_ROWS + lane_id(), OUTPUTS - 1));
        Input* spans = reinterpret_cast<Input*>(shared) + warp * rows;
        if constexpr (IN_PAIRS) {
            const int later = least(lane + 8, SPANS - 1), groups = groups_in<COLUMNS>(later);
            Work first, second;
            first.fetch(weights(0, lane), SPAN_GROUPS), second.fetch(weights(0, later), groups);
            ready();
            copy(spans, x, row_of, lane), copy(spans + 8 * rows, x, row_of, later), await_copies();
            first.add(weights(0, lane), SPAN_GROUPS, spans, rows, sums(0, lane), false);
            if (lane + 8 < SPANS)
                sync_warp(), second.add(weights(0, later), groups, spans + 8 * rows, rows, sums(0, lane), true);
        } else {
            NO_UNROLL for (int item = 0; item < ceil_div(SPANS, 8) * DEPTH; item++) {
                const int i = item % DEPTH, span = lane + item / DEPTH * 8, next_span = lane + (item + 1) / DEPTH * 8;
                if (SPANS % LANES && span >= SPANS) break;
                const int groups = groups_in<COLUMNS>(span);
                Work work;
                work.fetch(weights(i, span), groups);
                if (W::FLOAT && item == 0) prefetch(weights(i, span), span);
                if (DEPTH > 1 || SPANS > 8) prefetch(weights((item + 1) % DEPTH, next_span), next_span);
                if (item == 0) ready();
                if (i == 0 && !staged) sync_warp(), copy(spans, x, row_of, span), await_copies();
                work.add(weights(i, span), groups, staged ? staged + span * rows : spans, rows,
                         sums(team * DEPTH + i, lane), SPANS > 8 && span >= 8);
            }
        }
    }

    // One of the block's outputs, once its warps have added and synchronised.
    DEVICE float result(const u8* matrix, int block, int row, int output) const {
        const auto lane_sum = [&](int lane) {
            return Work::lane_sum(sums(output / TILE_ROWS, lane) + row * Work::SUMS, output % TILE_ROWS);
        };
        float sum = lane_sum(0);
        UNROLL for (int lane = 1; lane < LANES; lane++)
            sum += lane_sum(lane);
        return affine(matrix)(sum, block * BLOCK_OUTPUTS + output);
    }

    // The whole product, in a block of eight warps: `output(row, column, sum)` takes each result.
    template <class RowOf, class Ready, class Output>
    DEVICE void run(const u8* matrix, int block, const Activations& x, RowOf row_of, Ready ready, Output output) const {
        add(matrix, block, x, row_of, ready);
        __syncthreads();
        NO_UNROLL for (u32 item = threadIdx.x; item < u32(rows * BLOCK_OUTPUTS); item += MATVEC_THREADS) {
            const int row = item / BLOCK_OUTPUTS, at = item % BLOCK_OUTPUTS, column = block * BLOCK_OUTPUTS + at;
            if (column < OUTPUTS) output(row, column, result(matrix, block, row, at));
        }
    }
};
