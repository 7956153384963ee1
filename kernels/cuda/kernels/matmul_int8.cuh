// A prompt's product with quantized weights, on the int8 tensor cores. Each warp takes two tiles for all the rows.
// A stage holds a span of every row: its codes, and each kind of scale or sum for all rows.
//
// As matmul.cuh. With REPEATS there may be too few blocks across a matrix, so that each goes on to further tiles.
#pragma once
#include "matmul.cuh"

// For a block that has at most OWN rows.
template <class W, int OWN = ROWS> struct Int8Matmul {
    static constexpr int RUNS = Dots<W>::RUNS;
    static constexpr int FLOATS = SPAN_GROUPS * (1 + (W::BIAS ? RUNS : 0));
    // The padding puts neighbours in different banks.
    static constexpr int FLOAT_STRIDE = ROWS + 4;
    static constexpr int AHEAD = RESIDENT == 2 && W::BLOCK == 32 && !W::BIAS ? 4 : 2; // groups on their way

    using Sums = float[OWN / 4][2][2]; // by row, tile and output

    // Of rows from `first` on, which is a multiple of eight.
    static DEVICE u8* codes(int stage, int first, u32 row, int half, u32 chunk) {
        return swizzled<ROWS>(shared_memory() + stage * ROWS * SPAN, row, chunk) + (half * ROWS + first) * 128;
    }
    static DEVICE float* floats(int stage) {
        return reinterpret_cast<float*>(shared_memory() + 2 * ROWS * SPAN) + stage * FLOATS * FLOAT_STRIDE;
    }

    // Eight threads copy a row. Of 16 rows' floats, the four that a thread multiplies by lie together.
    static DEVICE void copy(const Task& task, int span, int stage) {
        const u32 row = threadIdx.x / 8, k = threadIdx.x % 8;
        const QuantizedSpan* from[OWN / 16];
        UNROLL for (int i = 0; i < OWN / 16; i++)
            from[i] = task.input.spans + (task.input_row(16 * i + row) * SPANS + span);
        float* to = floats(stage) + k * FLOAT_STRIDE + row % 8 / 2 * 4 + row / 8 * 2 + row % 2;
        UNROLL for (int i = 0; i < OWN / 16; i++) {
            UNROLL for (int half = 0; half < 2; half++)
                copy_async(codes(stage, 16 * i, row, half, k), from[i]->codes[4 * half] + 4 * k);
            copy_word_async(to + 16 * i, from[i]->scales + k);
            const float* sums = RUNS == 1 ? from[i]->sums : from[i]->half_sums;
            UNROLL for (int at = SPAN_GROUPS; at < FLOATS; at += SPAN_GROUPS)
                copy_word_async(to + 16 * i + at * FLOAT_STRIDE, sums + at - SPAN_GROUPS + k);
        }
        commit_copies();
    }

    // Takes so many rows at a time: first their dots, and then the sums.
    static constexpr int PIECE = least(OWN, 32);

    static DEVICE void multiply(Sums& lane, const Group (&w)[2][2], int stage, int group) {
        const u32 own_row = lane_id() / 16 * 8 + lane_id() % 8, own_chunk = group % 4 * 2 + lane_id() / 8 % 2;
        UNROLL for (int item = 0; item < OWN / PIECE * RUNS; item++) {
            const int first = item / RUNS * PIECE, run = item % RUNS;
            const float* kinds = floats(stage) + first + 4 * in_quad();
            float x_scales[PIECE / 16][4], x_sums[PIECE / 16][4] = {};
            u32 x[PIECE / 16][4];
            UNROLL for (int m = 0; m < PIECE / 16; m++) {
                load_values(x_scales[m], kinds + group * FLOAT_STRIDE + 16 * m);
                if (W::BIAS) load_values(x_sums[m], kinds + (SPAN_GROUPS + RUNS * group + run) * FLOAT_STRIDE + 16 * m);
            }
            UNROLL for (int m = 0; m < PIECE / 16; m++)
                load_matrices(x[m], codes(stage, first + 16 * m, own_row, group / 4, own_chunk));
            Dots<W> dots[2][PIECE / 8];
            UNROLL for (int i = 0; i < PIECE / 4; i++) {
                const int tile = i / (PIECE / 8), n = i % (PIECE / 8);
                dots[tile][n] = Dots<W>(w[tile], run, {x[n / 2][n % 2 * 2], x[n / 2][n % 2 * 2 + 1]});
            }
            UNROLL for (int i = 0; i < PIECE; i++) {
                const int row = i / 4, tile = i / 2 % 2, r = i % 2;
                dots[tile][row / 2].template add<true>(lane[first / 4 + row][tile][r], 2 * r + row % 2, w[tile][r], run,
                                                       x_scales[row / 4][row % 4], x_sums[row / 4][row % 4]);
            }
            // This keeps the assembler from running so far ahead that registers spill.
            sync_warp();
        }
    }

    static DEVICE void run(const Task& task, int block) {
        Fetched<W, false> fetched[AHEAD][2];
        const auto fetch = [&](const Tiles<W>& tiles, int group) {
            UNROLL for (int i = 0; i < 2; i++)
                fetched[group % AHEAD][i].fetch(tiles.starts[i], group < tiles.groups ? group : 0);
        };
        const auto first_tile = [](int of_block) { return 2 * (of_block * WARPS + warp_id()); };
        Tiles<W> tiles(task, first_tile(block), 0);
        tiles.prefetch();
        UNROLL for (int group = 0; group < AHEAD; group++)
            fetch(tiles, group);
        __syncthreads();
        copy(task, 0, 0);

        int stage = 0;
        NO_UNROLL for (bool goes_on = true; goes_on; block += task.across) {
            goes_on = REPEATS && (block + task.across) * 2 * WARPS * TILE_ROWS < task.outputs;
            // An input of two spans stays in the two stages.
            const bool copies_again = goes_on && SPANS != 2, is_staged = REPEATS && SPANS == 2 && block >= task.across;
            Sums total, lane = {};
            UNROLL for (int i = 0; i < OWN; i++)
                total[i / 4][i / 2 % 2][i % 2] = -0.f;
            NO_UNROLL for (int turn = 0, span = 0, next; turn < SPANS; turn++, span = next, stage ^= 1) {
                const bool is_last = turn + 1 == SPANS, starts_again = is_last && goes_on;
                next = starts_again ? 0 : span_after(span);
                const Tiles<W> coming(task, first_tile(block + starts_again * task.across), next);
                coming.prefetch();
                if (!is_staged) {
                    wait_copies<0>();
                    __syncthreads();
                    if (!is_last || copies_again) copy(task, next, stage ^ 1);
                }
                UNROLL for (int group = 0; group < SPAN_GROUPS; group++) {
                    Group w[2][2];
                    UNROLL for (int i = 0; i < 4; i++)
                        w[i / 2][i % 2] = fetched[group % AHEAD][i / 2].unpack(group, i % 2);
                    fetch(group + AHEAD < SPAN_GROUPS ? tiles : coming, (group + AHEAD) % SPAN_GROUPS);
                    if (group < tiles.groups) multiply(lane, w, stage, group);
                }
                tiles = coming;
                if (!ends_lane(span)) continue;
                UNROLL for (int i = 0; i < OWN; i++)
                    total[i / 4][i / 2 % 2][i % 2] += lane[i / 4][i / 2 % 2][i % 2], lane[i / 4][i / 2 % 2][i % 2] = 0;
            }
            task.write<W>(first_tile(block), total, [&](int i) { return i / 2 * 8 + 2 * in_quad() + i % 2; });
        }
    }
};
