// A prompt's product with float weights, in f32. All warps take the same two tiles, each for a share of the rows, and
// a thread's share of the columns is its chain. A stage holds STEP columns of every row.
//
// As matmul.cuh.
#pragma once
#include "matmul.cuh"

template <class W> struct FloatMatmul {
    static constexpr int OWN = ROWS / WARPS, STEP = 64, SPAN_STEPS = SPAN / STEP;

    static DEVICE float* values(int stage) { return reinterpret_cast<float*>(shared_memory()) + stage * ROWS * STEP; }

    // A row may end in half a group. The weights behind it are loaded, but never multiplied.
    static DEVICE bool has(int column) { return COLUMNS % SPAN == 0 || column < COLUMNS; }

    // Eight threads copy a row.
    static_assert(THREADS == 8 * 16 && ROWS % 16 == 0);
    static DEVICE void copy(const Task& task, int first_column, int stage) {
        const u32 row = threadIdx.x / 8, column = threadIdx.x % 8 * 4;
        const float* from[ROWS / 16];
        UNROLL for (int i = 0; i < ROWS / 16; i++)
            from[i] = task.input.values + u64(task.input_row(16 * i + row)) * COLUMNS + (first_column + column);
        UNROLL for (int i = 0; i < ROWS / 16; i++) {
            UNROLL for (int at = 0; at < STEP; at += 32) {
                if (has(first_column + column + at))
                    copy_async(values(stage) + (16 * i + row) * STEP + column + at, from[i] + at);
            }
        }
        commit_copies();
    }

    static DEVICE void multiply(float (&chains)[OWN][4], const Floats (&w)[4], int half, const float* rows) {
        UNROLL for (int row = 0; row < OWN; row++) {
            float x[4];
            load_values(x, rows + row * STEP + 16 * half + 4 * share_id<W>());
            UNROLL for (int i = 0; i < 16; i++)
                chains[row][i % 4] = fmaf(w[i % 4].values[half][i / 4], x[i / 4], chains[row][i % 4]);
        }
    }

    // The thread of chain t keeps the totals of every fourth row, from row t on.
    static DEVICE void add_lane(float (&total)[OWN / 4][2][2], float (&chains)[OWN][4]) {
        const auto join = [](float low, float high, int mask) {
            return (lane_id() & mask ? high : low) + shuffle_xor(lane_id() & mask ? low : high, mask);
        };
        UNROLL for (int i = 0; i < OWN; i++) {
            const auto chain = [&](int row) { return chains[i / 4 * 4 + row][i % 4]; };
            total[i / 4][i / 2 % 2][i % 2] += join(join(chain(0), chain(1), 8), join(chain(2), chain(3), 8), 16);
        }
        UNROLL for (int i = 0; i < 4 * OWN; i++)
            chains[i / 4][i % 4] = 0;
    }

    static DEVICE void run(const Task& task, int block) {
        const int first_row = warp_id() * OWN;
        const u8* const tiles[2] = {task.tile<W>(2 * block), task.tile<W>(2 * block + 1)};
        Fetched<W, false> fetched[2][2];
        const auto fetch = [&](int place, int column) {
            UNROLL for (int i = 0; i < 2; i++)
                fetched[place][i].fetch(tiles[i] + (has(column) ? column / 32 * tile_bytes<W>(32) : 0), 0);
        };
        if (first_row == 0) Tiles<W>(task, 2 * block, 0).prefetch();
        fetch(0, 0);
        __syncthreads();
        copy(task, 0, 0);

        float chains[OWN][4] = {}, total[OWN / 4][2][2];
        UNROLL for (int i = 0; i < OWN; i++)
            total[i / 4][i / 2 % 2][i % 2] = -0.f;
        NO_UNROLL for (u32 turn = 0, span = 0; turn < SPANS * SPAN_STEPS; turn++) {
            const bool ends_span = turn % SPAN_STEPS == SPAN_STEPS - 1;
            const int column = span * SPAN + turn % SPAN_STEPS * STEP;
            const int next = ends_span ? span_after(span) * SPAN : column + STEP;
            if (first_row == 0 && turn % SPAN_STEPS == 0) Tiles<W>(task, 2 * block, span_after(span)).prefetch();
            wait_copies<0>();
            __syncthreads();
            if (turn + 1 < SPANS * SPAN_STEPS) copy(task, next, (turn + 1) % 2);
            UNROLL for (int group = 0; group < 2; group++) {
                if (first_row >= task.count) break;
                fetch(1 - group, group ? next : column + 32);
                Floats w[4];
                UNROLL for (int i = 0; i < 4; i++)
                    w[i] = fetched[group][i / 2].unpack(0, i % 2);
                HALVES {
                    if (has(column + 32 * group + 16 * h))
                        multiply(chains, w, h, values(turn % 2) + first_row * STEP + 32 * group);
                }
            }
            if (ends_span && ends_lane(span)) add_lane(total, chains);
            if (ends_span) span = span_after(span);
        }
        task.write<W>(2 * block, total, [&](int i) { return first_row + 4 * i + share_id<W>(); });
    }
};
