// The prompt product: f16 rows times weights, on the tensor cores, straight from the quantized tiles.
//
// A block takes TOKENS rows, which pass through shared memory 64 columns a step. Each of its WARPS warps has one or two
// tiles of weights to itself: it loads them ahead, unpacks them to f16 in registers, and uses them for all the rows. A
// row's sum runs over the columns in order, so it does not depend on the block's shape or on the other rows.
//
// As groups.cuh; COLUMNS; WARPS; ADD: add to the output.
// GATED: the tiles are the same rows of a gate and an up matrix, and the result is as in activation.cuh.
#pragma once
#include "activation.cuh"
#include "groups.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int STEP = 64, STEPS = ceil_div(COLUMNS, STEP);
constexpr int ROW_BYTES = 2 * STEP + 32; // the padding puts four rows in different banks
constexpr int PREFETCH_STEPS = 8;

DEVICE bool has_group(int group) { return COLUMNS % STEP == 0 || 32 * group < COLUMNS; }

// Float weights may end in half a group. The weights behind it are loaded, but never multiplied.
DEVICE bool has_fragment(int fragment) { return COLUMNS % 32 == 0 || 16 * fragment < COLUMNS; }

// One tile's weights for the next AHEAD steps. Step i is at place i mod AHEAD.
template <class W, int AHEAD> struct Operand {
    const u8* tile;
    Fetched<W, false> fetched[AHEAD][2];

    DEVICE void fetch(int place, u32 step) {
        UNROLL for (u32 i = 0; i < 2; i++)
            fetched[place][i].fetch(tile, has_group(2 * step + i) ? 2 * step + i : 2 * step);
    }

    DEVICE void prefetch(int step) const {
        constexpr int BYTES = tile_bytes<W>(256) / 4;
        const int at = step * BYTES + 128 * lane_id();
        if (128 * lane_id() < BYTES && at < tile_bytes<W>(COLUMNS)) prefetch_l2(tile + at);
    }

    // Four fragments of 16 columns. Thread t holds columns 4t to 4t + 3 of each, and reads the same of the rows.
    DEVICE void unpack(int place, u32 step, half2 (&a)[4][4]) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const auto group = fetched[place][i / 2].unpack(2 * step + i / 2, i % 2);
            HALVES {
                UNROLL for (int pair = 0; pair < 2; pair++)
                    a[i / 2 * 2 + h][2 * pair + i % 2] = to_half2(group, h, pair);
            }
        }
    }

    static DEVICE half2 to_half2(const Floats& group, int h, int pair) {
        return make_half2(group.values[h][2 * pair], group.values[h][2 * pair + 1]);
    }

    static DEVICE half2 to_half2(const Group& group, int h, int pair) {
        const half2 codes = bytes_to_half2<128>(group.codes[h] ^ 128 * ONES, pair);
        const half2 scale = make_half2(group.scale[h], group.scale[h]);
        return W::BIAS ? half2_fma(codes, scale, make_half2(group.bias[h], group.bias[h])) : half2_mul(codes, scale);
    }
};

// The steps of one tile that fit in a thin block's registers. Floats, and the scales of long blocks, take more of them.
template <class W> constexpr int FITTING = W::FLOAT || W::BLOCK == 256 ? 3 : 4;

// W0 and W1 are the types of a warp's tiles.
//
// A block of 32 rows is thin. It is for products too small to fill the card, whose time is that of one block's steps.
// Its warps have one tile where they can, and spend the registers that this frees on loading further ahead.
template <class W0, class W1, class Out, int OUTPUTS, int TOKENS> struct Matmul {
    static constexpr bool THIN = TOKENS == 32, TWO = GATED || !THIN;
    static constexpr int ROWS = TOKENS, TILES = ceil_div(OUTPUTS, TILE_ROWS), WARP_TILES = GATED || THIN ? 1 : 2;
    static constexpr int ACROSS = ceil_div(TILES, WARPS* WARP_TILES), STAGES = THIN ? 6 : 3;
    static constexpr int AHEAD = THIN ? least(FITTING<W0>, FITTING<W1>) / (1 + TWO) : 1;

    const f16* input;
    void* out;
    float scale;
    int* out_rows; // TOKENS places in shared memory

    // Lists the output rows of one run of a chunk's rows, and gives their number.
    DEVICE int take_rows(int rows, u32 run) const {
        const int count = least<int>(rows - run * TOKENS, TOKENS);
        for (int i = threadIdx.x; i < TOKENS; i += THREADS) out_rows[i] = group_row(run * TOKENS + least(i, count - 1));
        return count;
    }

    DEVICE void write(int row, int tile, float first, float second) const {
        Out* to = static_cast<Out*>(out) + u64(row) * stride_of(OUTPUTS) + tile * TILE_ROWS + 2 * quad_id();
        float values[2] = {first, second};
        if (ADD) {
            load_values(values, to);
            values[0] = fmaf(scale, first, values[0]);
            values[1] = fmaf(scale, second, values[1]);
        }
        store_values(to, values);
    }

    // One of the ACROSS blocks, for `count` listed rows. Output row i takes input row i / OUTS_FOR_AN_INPUT.
    template <int OUTS_FOR_AN_INPUT = 1>
    DEVICE void run(const u8* first_weights, const u8* second_weights, u32 block, int count) const {
        const int warp = block * WARPS + warp_id(), tiles[2] = {WARP_TILES * warp, WARP_TILES * warp + WARP_TILES - 1};
        Operand<W0, AHEAD> first = {first_weights + group_offset<W0>() +
                                    u64(least(tiles[0], TILES - 1)) * tile_bytes<W0>(PITCH)};
        Operand<W1, AHEAD> second = {second_weights + group_offset<W1>() +
                                     u64(least(tiles[1], TILES - 1)) * tile_bytes<W1>(PITCH)};
        const auto fetch = [&](int place, int step) {
            first.fetch(place, least(step, STEPS - 1));
            if (TWO) second.fetch(place, least(step, STEPS - 1));
        };
        const auto prefetch = [&](int step) {
            first.prefetch(step + AHEAD - 1);
            if (TWO) second.prefetch(step + AHEAD - 1);
        };
        UNROLL for (int step = 0; step < AHEAD; step++)
            fetch(step, step);
        UNROLL for (int step = 1; step < PREFETCH_STEPS; step++)
            prefetch(step);
        __syncthreads();

        // Eight threads copy a row's step.
        constexpr int COPIES = TOKENS * 8 / THREADS;
        u32 sources[COPIES];
        UNROLL for (int i = 0; i < COPIES; i++) {
            sources[i] = out_rows[(i * THREADS + threadIdx.x) / 8] / OUTS_FOR_AN_INPUT * COLUMNS + threadIdx.x % 8 * 8;
        }
        const auto copy_step = [&](int step) {
            u8* to = shared_memory() + step % STAGES * TOKENS * ROW_BYTES + threadIdx.x / 8 * ROW_BYTES +
                     threadIdx.x % 8 * 16;
            UNROLL for (int i = 0; i < COPIES; i++) {
                if (step < STEPS && i * THREADS / 8 < count && has_group(2 * step + threadIdx.x % 8 / 4) &&
                    has_fragment(4 * step + threadIdx.x % 8 / 2)) {
                    copy_async(to + i * THREADS / 8 * ROW_BYTES, input + sources[i] + step * STEP);
                }
            }
            commit_copies();
        };
        UNROLL for (int step = 0; step < STAGES - 1; step++)
            copy_step(step);

        const int busy = tiles[0] < TILES ? count : 0;
        float sums[TOKENS / 8][2][4] = {};
        NO_UNROLL for (int start = 0; start < STEPS; start += AHEAD) {
            UNROLL for (int place = 0; place < AHEAD; place++) {
                const int step = start + place;
                if (STEPS % AHEAD && step >= STEPS) break;
                half2 a[2][4][4];
                first.unpack(place, step, a[0]);
                if (TWO) second.unpack(place, step, a[1]);
                fetch(place, step + AHEAD);
                prefetch(step + PREFETCH_STEPS);
                wait_copies<STAGES - 2>();
                __syncthreads();
                copy_step(step + STAGES - 1);
                multiply(sums, a, step, busy);
            }
        }

        UNROLL for (int n = 0; n < TOKENS / 8; n++) {
            UNROLL for (int i = 0; i < 2; i++) {
                const int token = 8 * n + 2 * in_quad() + i;
                if (token >= busy) continue;
                const float (&x)[4] = sums[n][0], (&y)[4] = sums[n][1];
                if (GATED) {
                    write(out_rows[token], tiles[0], activation<false>(x[i], y[i]),
                          activation<false>(x[2 + i], y[2 + i]));
                } else {
                    write(out_rows[token], tiles[0], x[i], x[2 + i]);
                    if (TWO && tiles[1] < TILES) write(out_rows[token], tiles[1], y[i], y[2 + i]);
                }
            }
        }
    }

    static DEVICE void multiply(float (&sums)[TOKENS / 8][2][4], const half2 (&a)[2][4][4], int step, int busy) {
        const u8* rows = shared_memory() + (step % STAGES * TOKENS + quad_id()) * ROW_BYTES + 8 * in_quad();
        UNROLL for (int run = 0; run < TOKENS / 32; run++) {
            if (32 * run >= busy) break;
            UNROLL for (int k = 0; k < 4; k++) {
                if ((k >= 2 && !has_group(2 * step + 1)) || !has_fragment(4 * step + k)) break;
                UNROLL for (int n = 4 * run; n < 4 * run + 4; n++) {
                    const uint2 b = *reinterpret_cast<const uint2*>(rows + 8 * n * ROW_BYTES + 32 * k);
                    mma_f16(sums[n][0], a[0][k], b.x, b.y);
                    if (TWO) mma_f16(sums[n][1], a[1][k], b.x, b.y);
                }
            }
        }
    }
};
