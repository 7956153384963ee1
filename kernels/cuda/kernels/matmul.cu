// Prompts: f16 rows times weights, on the tensor cores, straight from the quantized tiles.
//
// A block takes TOKENS rows, which pass through shared memory 64 columns a step. Each of its WARPS warps has two tiles
// of weights to itself: it loads them a step ahead, unpacks them to f16 in registers, and uses them for all the rows. A
// row's sum runs over the columns in order, so it does not depend on the block's shape or on the other rows.
//
// COLUMNS; OUTPUTS; W0 and W1 (the tiles' types); Out (a type); WARPS; TOKENS.
// GATED: the tiles are the same rows of a gate and an up matrix, and the result is their SwiGLU.
// ADD: add to the output.
// PAIRS_PER_ROW: if defined, blocks along y take a job each; a pair's input is row pair / PAIRS_PER_ROW.
#include "routing.cuh"
#include "tile.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int STEP = 64, STEPS = ceil_div(COLUMNS, STEP), STAGES = 3;
constexpr int ROW_BYTES = 2 * STEP + 32; // the padding puts four rows in different banks
constexpr int TILES = ceil_div(OUTPUTS, TILE_ROWS);
constexpr int PREFETCH_STEPS = 8;

struct Args {
    const f16* input;
    Out* out;
    u64 weights[2]; // addresses; with jobs, offsets in the expert
    int rows;
    float scale;
    const PromptJob* jobs;
    const int* pairs;
    const u8* const* experts;
};

DEVICE bool has_group(int group) { return COLUMNS % STEP == 0 || 32 * group < COLUMNS; }

// One tile's weights for a step.
template <class W> struct Operand {
    const u8* tile;
    Fetched<W, false> fetched[2];

    DEVICE void fetch(u32 step) {
        UNROLL for (u32 i = 0; i < 2; i++) fetched[i].fetch(tile, has_group(2 * step + i) ? 2 * step + i : 2 * step);
    }

    DEVICE void prefetch(int step) const {
        constexpr int BYTES = tile_bytes<W>(256) / 4;
        const int at = step * BYTES + 128 * lane_id();
        if (128 * lane_id() < BYTES && at < tile_bytes<W>(COLUMNS)) prefetch_l2(tile + at);
    }

    // Four fragments of 16 columns. Thread t holds columns 4t to 4t + 3 of each, and reads the same of the rows.
    DEVICE void unpack(u32 step, half2 (&a)[4][4]) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const auto group = fetched[i / 2].unpack(2 * step + i / 2, i % 2);
            HALVES {
                UNROLL for (int pair = 0; pair < 2; pair++) a[i / 2 * 2 + h][2 * pair + i % 2] = to_half2(group, h, pair);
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

DEVICE void write(const Args& args, int row, int tile, float first, float second) {
    Out* out = args.out + u64(row) * stride_of(OUTPUTS) + tile * TILE_ROWS + 2 * quad_id();
    float values[2] = {first, second};
    if (ADD) {
        load_values(values, out);
        values[0] = fmaf(args.scale, first, values[0]);
        values[1] = fmaf(args.scale, second, values[1]);
    }
    store_values(out, values);
}

KERNEL(THREADS, TOKENS > 64 ? 256 / THREADS : 384 / THREADS) matmul(const Args args) {
    __shared__ int out_rows[TOKENS];
#ifdef PAIRS_PER_ROW
    const PromptJob job = args.jobs[blockIdx.y];
    if (job.count == 0) return;
    const int count = job.count;
    const u8* base = args.experts[job.expert];
    for (int i = threadIdx.x; i < TOKENS; i += THREADS) out_rows[i] = args.pairs[job.first + least(i, count - 1)];
#else
    constexpr int PAIRS_PER_ROW = 1;
    const int count = least<int>(args.rows - blockIdx.y * TOKENS, TOKENS);
    const u8* base = nullptr;
    for (int i = threadIdx.x; i < TOKENS; i += THREADS) out_rows[i] = blockIdx.y * TOKENS + least(i, count - 1);
#endif
    const int warp = blockIdx.x * WARPS + warp_id();
    const int tiles[2] = {GATED ? warp : 2 * warp, GATED ? warp : 2 * warp + 1};
    Operand<W0> first = {base + args.weights[0] + u64(least(tiles[0], TILES - 1)) * tile_bytes<W0>(COLUMNS)};
    Operand<W1> second = {base + args.weights[1] + u64(least(tiles[1], TILES - 1)) * tile_bytes<W1>(COLUMNS)};
    first.fetch(0);
    second.fetch(0);
    UNROLL for (int step = 1; step < PREFETCH_STEPS; step++) first.prefetch(step), second.prefetch(step);
    __syncthreads();

    // Eight threads copy a row's step.
    constexpr int COPIES = TOKENS * 8 / THREADS;
    u32 sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
        sources[i] = out_rows[(i * THREADS + threadIdx.x) / 8] / PAIRS_PER_ROW * COLUMNS + threadIdx.x % 8 * 8;
    }
    const auto copy_step = [&](int step) {
        u8* to = shared_memory() + step % STAGES * TOKENS * ROW_BYTES + threadIdx.x / 8 * ROW_BYTES + threadIdx.x % 8 * 16;
        UNROLL for (int i = 0; i < COPIES; i++) {
            if (step < STEPS && i * THREADS / 8 < count && has_group(2 * step + threadIdx.x % 8 / 4)) {
                copy_async(to + i * THREADS / 8 * ROW_BYTES, args.input + sources[i] + step * STEP);
            }
        }
        commit_copies();
    };
    UNROLL for (int step = 0; step < STAGES - 1; step++) copy_step(step);

    const int busy = tiles[0] < TILES ? count : 0;
    float sums[TOKENS / 8][2][4] = {};
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
        half2 a[2][4][4];
        first.unpack(step, a[0]);
        second.unpack(step, a[1]);
        first.fetch(least(step + 1, STEPS - 1));
        second.fetch(least(step + 1, STEPS - 1));
        first.prefetch(step + PREFETCH_STEPS);
        second.prefetch(step + PREFETCH_STEPS);
        wait_copies<STAGES - 2>();
        __syncthreads();
        copy_step(step + STAGES - 1);

        const u8* rows = shared_memory() + (step % STAGES * TOKENS + quad_id()) * ROW_BYTES + 8 * in_quad();
        UNROLL for (int run = 0; run < TOKENS / 32; run++) {
            if (32 * run >= busy) break;
            UNROLL for (int k = 0; k < 4; k++) {
                if (k >= 2 && !has_group(2 * step + 1)) break;
                UNROLL for (int n = 4 * run; n < 4 * run + 4; n++) {
                    const uint2 b = *reinterpret_cast<const uint2*>(rows + 8 * n * ROW_BYTES + 32 * k);
                    mma_f16(sums[n][0], a[0][k], b.x, b.y);
                    mma_f16(sums[n][1], a[1][k], b.x, b.y);
                }
            }
        }
    }

    UNROLL for (int n = 0; n < TOKENS / 8; n++) {
        UNROLL for (int i = 0; i < 2; i++) {
            const int token = 8 * n + 2 * in_quad() + i;
            if (token >= busy) continue;
            const float(&x)[4] = sums[n][0], (&y)[4] = sums[n][1];
            if (GATED) {
                write(args, out_rows[token], tiles[0], silu(x[i]) * y[i], silu(x[2 + i]) * y[2 + i]);
            } else {
                write(args, out_rows[token], tiles[0], x[i], x[2 + i]);
                if (tiles[1] < TILES) write(args, out_rows[token], tiles[1], y[i], y[2 + i]);
            }
        }
    }
}
