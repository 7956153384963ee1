// A prompt's product with quantized weights, on the int8 tensor cores. Each warp takes two tiles for all the rows.
// A stage holds a span of every row: the codes row by row, and then each kind of scale or sum for all rows.
//
// As matmul.cuh.
#pragma once
#include "matmul.cuh"

// For a block that has at most OWN rows.
template <class W, int OWN = ROWS> struct Int8Matmul {
    static constexpr int RUNS = Dots<W>::RUNS;
    static constexpr int FLOATS = SPAN_GROUPS * (1 + (W::BIAS ? RUNS : 0));
    // The padding puts neighbours in different banks.
    static constexpr int CODE_STRIDE = SPAN + 32, FLOAT_STRIDE = ROWS + 4;
    static constexpr int STAGE_BYTES = ROWS * CODE_STRIDE + 4 * FLOATS * FLOAT_STRIDE;
    static constexpr int AHEAD = RESIDENT == 2 && W::BLOCK == 32 && !W::BIAS ? 4 : 2; // groups on their way

    using Sums = float[OWN / 4][2][2]; // by row, tile and output

    static DEVICE u8* codes(int stage) { return shared_memory() + stage * STAGE_BYTES; }
    static DEVICE float* floats(int stage) { return reinterpret_cast<float*>(codes(stage) + ROWS * CODE_STRIDE); }

    // Eight threads copy a row. Of 16 rows' floats, the four that a thread multiplies by lie together.
    static DEVICE void copy(const Task& task, int span, int stage) {
        const u32 k = threadIdx.x % 8;
        UNROLL for (int round = 0; round < ceil_div(8 * OWN, THREADS); round++) {
            const u32 row = (round * THREADS + threadIdx.x) / 8;
            if (row >= task.count) break;
            const QuantizedSpan& from = task.input.spans[task.input_row(row) * SPANS + span];
            UNROLL for (int at = 0; at < SPAN; at += 128)
                copy_async(codes(stage) + row * CODE_STRIDE + at + 16 * k, from.codes[0] + at / 8 + 2 * k);
            float* to = floats(stage) + k * FLOAT_STRIDE + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
            copy_word_async(to, from.scales + k);
            UNROLL for (int at = SPAN_GROUPS; at < FLOATS; at += SPAN_GROUPS)
                copy_word_async(to + at * FLOAT_STRIDE,
                                (RUNS == 1 ? from.sums : from.half_sums) + at - SPAN_GROUPS + k);
        }
        commit_copies();
    }

    static DEVICE void multiply(Sums& lane, const Group (&w)[2][2], int stage, int group) {
        const u8* x = codes(stage) + quad_id() * CODE_STRIDE + 32 * group + 8 * in_quad();
        const float* kinds = floats(stage) + 4 * in_quad();
        UNROLL for (int m = 0; m < OWN / 16; m++) {
            float x_scales[4], x_sums[RUNS][4] = {};
            load_values(x_scales, kinds + group * FLOAT_STRIDE + 16 * m);
            UNROLL for (int run = 0; W::BIAS && run < RUNS; run++)
                load_values(x_sums[run], kinds + (SPAN_GROUPS + RUNS * group + run) * FLOAT_STRIDE + 16 * m);
            UNROLL for (int n = 2 * m; n < 2 * m + 2; n++) {
                const uint2 eight = *reinterpret_cast<const uint2*>(x + 8 * n * CODE_STRIDE);
                UNROLL for (int item = 0; item < 2 * RUNS; item++) {
                    const int tile = item % 2, run = item / 2;
                    const Dots<W> dots(w[tile], run, eight);
                    UNROLL for (int i = 0; i < 4; i++) {
                        const int row = n % 2 * 2 + i % 2;
                        dots.template add<true>(lane[2 * n + i % 2][tile][i / 2], i, w[tile][i / 2], run, x_scales[row],
                                                x_sums[run][row]);
                    }
                }
            }
        }
    }

    static DEVICE void run(const Task& task, int block) {
        const int first_tile = 2 * (block * WARPS + warp_id());
        const u8* const tiles[2] = {task.tile<W>(first_tile), task.tile<W>(first_tile + 1)};
        Fetched<W, false> fetched[AHEAD][2];
        const auto fetch = [&](int span, int group) {
            UNROLL for (int i = 0; i < 2; i++) {
                const u8* start = tiles[i] + span * tile_bytes<W>(SPAN);
                fetched[group % AHEAD][i].fetch(start, group < groups_in<COLUMNS>(span) ? group : 0);
            }
        };
        const bool busy = first_tile * TILE_ROWS < task.outputs;
        prefetch_span<W>(tiles, 0);
        UNROLL for (int group = 0; group < AHEAD; group++)
            fetch(0, group);
        __syncthreads();
        copy(task, 0, 0);

        Sums total, lane = {};
        UNROLL for (int i = 0; i < OWN; i++)
            total[i / 4][i / 2 % 2][i % 2] = -0.f;
        NO_UNROLL for (int turn = 0, span = 0, next; turn < SPANS; turn++, span = next) {
            next = span_after(span);
            if (turn + 1 < SPANS) prefetch_span<W>(tiles, next);
            wait_copies<0>();
            __syncthreads();
            if (turn + 1 < SPANS) copy(task, next, (turn + 1) % 2);
            if (!busy) continue;
            UNROLL for (int group = 0; group < SPAN_GROUPS; group++) {
                Group w[2][2];
                UNROLL for (int i = 0; i < 4; i++)
                    w[i / 2][i % 2] = fetched[group % AHEAD][i / 2].unpack(group, i % 2);
                fetch(group + AHEAD < SPAN_GROUPS ? span : next, (group + AHEAD) % SPAN_GROUPS);
                if (group < groups_in<COLUMNS>(span)) multiply(lane, w, turn % 2, group);
            }
            if (!ends_lane(span)) continue;
            UNROLL for (int i = 0; i < OWN; i++)
                total[i / 4][i / 2 % 2][i % 2] += lane[i / 4][i / 2 % 2][i % 2], lane[i / 4][i / 2 % 2][i % 2] = 0;
        }
        task.write<W>(first_tile, total, [&](int i) { return i / 2 * 8 + 2 * in_quad() + i % 2; });
    }
};
