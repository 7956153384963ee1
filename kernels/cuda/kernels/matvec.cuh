// The decode product: tiles of weights times up to eight rows, in the order that `strata_ops::exact` fixes.
//
// A block has eight warps. Each warp is one lane of that order: it takes every eighth span of 256 columns, turns the
// rows' values there into int8, and multiplies them with its tiles on the tensor cores, so eight rows cost little more
// than one. Where a matrix has fewer than eight spans, the warps form teams, each with tiles of its own. The lanes' sums
// meet in shared memory.
#pragma once
#include "tile.cuh"

constexpr int MATVEC_THREADS = 256;
constexpr int SPAN = 256;
constexpr int SPAN_GROUPS = SPAN / 32;

// One row's span, ready for quantized weights. The padding keeps rows in different banks.
struct alignas(16) QuantizedSpan {
    uint2 codes[SPAN_GROUPS][4]; // the two words that thread t of a quad needs
    float scales[SPAN_GROUPS];
    float sums[2 * SPAN_GROUPS]; // scale · Σ codes, for each run of the weight type
    u32 padding[16];
};

struct alignas(16) FloatSpan {
    float values[SPAN];
};

// Each lane brings eight consecutive values, so a quad has a group.
template <class W> DEVICE void stage(QuantizedSpan& span, const float (&x)[8]) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) bits = most(bits, bits_of(x[i]) & 0x7fffffff);
    UNROLL for (int mask = 1; mask < 4; mask *= 2) bits = most(bits, shuffle_xor(bits, mask));
    const float largest = float_of(bits);
    const float inverse = largest > 1e-30f ? 127 / largest : 0, scale = largest / 127;
    int sum = 0;
    UNROLL for (int w = 0; w < 2; w++) {
        u32 code[4];
        UNROLL for (int i = 0; i < 4; i++) code[i] = round_to_int(x[4 * w + i] * inverse);
        const u32 word = pick_bytes(pick_bytes(code[0], code[1], 0x40), pick_bytes(code[2], code[3], 0x40), 0x5410);
        uint2& pair = span.codes[quad_id()][in_quad() % 2 * 2 + w];
        (&pair.x)[in_quad() / 2] = word;
        sum = sum_of_bytes(word, sum);
    }
    if (in_quad() == 0) span.scales[quad_id()] = scale;
    if constexpr (W::BIAS) {
        constexpr int RUN_LANES = W::RUN / 8;
        UNROLL for (int mask = 1; mask < RUN_LANES; mask *= 2) sum += shuffle_xor(sum, mask);
        if (lane_id() % RUN_LANES == 0) span.sums[lane_id() / RUN_LANES] = scale * float(sum);
    }
}

template <class W> DEVICE void stage(FloatSpan& span, const float (&x)[8]) { store_values(span.values + 8 * lane_id(), x); }

// A lane's sums for one tile of quantized weights: rows 2g and 2g + 1 of the tile, with input rows 2t and 2t + 1.
template <class W, bool FLOAT = W::FLOAT> struct LaneSums {
    using Span = QuantizedSpan;
    static constexpr int AHEAD = SPAN_GROUPS; // groups that are loaded at once
    float sums[2][2] = {};

    DEVICE void add(const Fetched<W>& fetched, int group, const Span* spans, int rows) {
        const Group w[2] = {fetched.unpack(group, 0), fetched.unpack(group, 1)};
        const uint2 x = spans[least(quad_id(), rows - 1)].codes[group][in_quad()];
        constexpr int RUNS = 32 / W::RUN;
        UNROLL for (int h = 0; h < RUNS; h++) {
            int dots[4] = {};
            if constexpr (RUNS == 1)
                mma_s8_k32(dots, w[0].codes[0], w[1].codes[0], w[0].codes[1], w[1].codes[1], x.x, x.y);
            else
                mma_s8_k16(dots, w[0].codes[h], w[1].codes[h], h ? x.y : x.x);
            UNROLL for (int n = 0; n < 2; n++) {
                const Span& span = spans[least(2 * in_quad() + n, rows - 1)];
                UNROLL for (int r = 0; r < 2; r++) {
                    sums[n][r] = fmaf(w[r].scale[h] * span.scales[group], float(dots[2 * r + n]), sums[n][r]);
                    if constexpr (W::BIAS) sums[n][r] = fmaf(w[r].bias[h], span.sums[RUNS * group + h], sums[n][r]);
                }
            }
        }
    }

    DEVICE void store(float* out, int rows) {
        UNROLL for (int n = 0; n < 2; n++) {
            const int row = 2 * in_quad() + n;
            if (row < rows) store_values(out + row * TILE_ROWS + 2 * quad_id(), sums[n]);
        }
    }
};

// The same for float weights: thread t of a quad is chain t, for every input row.
template <class W> struct LaneSums<W, true> {
    using Span = FloatSpan;
    static constexpr int AHEAD = 256 / W::BYTES;
    float sums[MAX_WINDOW][2] = {};

    DEVICE void add(const Fetched<W>& fetched, int group, const Span* spans, int rows) {
        const Floats w[2] = {fetched.unpack(group, 0), fetched.unpack(group, 1)};
        UNROLL for (int row = 0; row < MAX_WINDOW; row++) {
            if (row >= rows) break;
            HALVES {
                float x[4];
                load_values(x, spans[row].values + 32 * group + 16 * h + 4 * in_quad());
                UNROLL for (int i = 0; i < 8; i++) sums[row][i % 2] = fmaf(w[i % 2].values[h][i / 2], x[i / 2], sums[row][i % 2]);
            }
        }
    }

    DEVICE void store(float* out, int rows) {
        UNROLL for (int row = 0; row < MAX_WINDOW; row++) {
            if (row >= rows) break;
            const float pair[2] = {lanes_sum<4>(sums[row][0]), lanes_sum<4>(sums[row][1])};
            if (in_quad() == 0) store_values(out + row * TILE_ROWS + 2 * quad_id(), pair);
        }
    }
};

// A matrix of OUTPUTS rows and COLUMNS columns, of which each warp takes DEPTH tiles.
template <class W, int COLUMNS, int OUTPUTS, int DEPTH> struct Matvec {
    using Sums = LaneSums<W>;
    using Span = typename Sums::Span;
    static constexpr int SPANS = ceil_div(COLUMNS, SPAN), LANES = least(SPANS, 8), TEAMS = 8 / LANES;
    static constexpr int TILES = ceil_div(OUTPUTS, TILE_ROWS), BLOCK_TILES = TEAMS * DEPTH;
    static constexpr int BLOCKS = ceil_div(TILES, BLOCK_TILES), TILE_BYTES = tile_bytes<W>(COLUMNS);

    static DEVICE bool has_group(int span, int group) { return COLUMNS % SPAN == 0 || span * SPAN + group * 32 < COLUMNS; }

    static DEVICE void fetch(Fetched<W> (&fetched)[Sums::AHEAD], const u8* tile, int span, int first) {
        UNROLL for (int i = 0; i < Sums::AHEAD; i++) {
            if (has_group(span, first + i)) fetched[i].fetch(tile + span * tile_bytes<W>(SPAN), first + i);
        }
    }

    static DEVICE void prefetch(const u8* tile, int span) {
        constexpr int BYTES = tile_bytes<W>(SPAN);
        UNROLL for (int at = 0; at < BYTES; at += 32 * 128) {
            const int within = at + 128 * lane_id();
            if (within < BYTES && span * BYTES + within < TILE_BYTES) prefetch_l2(tile + span * BYTES + within);
        }
    }

    // `input(row, column, x)` reads eight values, and `output(row, column, sum)` takes a result. The first weights are
    // on their way before the earlier kernels are awaited. Shared memory: 8 · rows · (sizeof(Span) + 64 · DEPTH) bytes.
    template <class Input, class Output>
    static DEVICE void run(const u8* weights, int block, int rows, Input input, Output output) {
        const int lane = warp_id() % LANES, team = warp_id() / LANES, first_tile = block * BLOCK_TILES;
        const auto tile = [&](int i) { return weights + u64(least(first_tile + team * DEPTH + i, TILES - 1)) * TILE_BYTES; };
        Span* spans = reinterpret_cast<Span*>(shared_memory()) + warp_id() * rows;
        float* partial = reinterpret_cast<float*>(shared_memory() + 8 * rows * sizeof(Span));

        Fetched<W> fetched[Sums::AHEAD];
        fetch(fetched, tile(0), lane, 0);
        if (W::FLOAT) prefetch(tile(0), lane);
        const auto prefetch_next = [&](int span, int i) { prefetch(tile((i + 1) % DEPTH), i + 1 < DEPTH ? span : span + 8); };
        prefetch_next(lane, 0);
        await_earlier_kernels();

        if (team < TEAMS) {
            Sums sums[DEPTH];
            NO_UNROLL for (int span = lane; span < SPANS; span += 8) {
                sync_warp();
                NO_UNROLL for (int row = 0; row < rows; row++) {
                    float x[8] = {};
                    if (has_group(span, quad_id())) input(row, span * SPAN + 8 * lane_id(), x);
                    stage<W>(spans[row], x);
                }
                sync_warp();
                UNROLL for (int i = 0; i < DEPTH; i++) {
                    if (i > 0 || span > lane) prefetch_next(span, i);
                    UNROLL for (int first = 0; first < SPAN_GROUPS; first += Sums::AHEAD) {
                        if (i > 0 || first > 0) fetch(fetched, tile(i), span, first);
                        UNROLL for (int g = 0; g < Sums::AHEAD; g++) {
                            if (has_group(span, first + g)) sums[i].add(fetched[g], first + g, spans, rows);
                        }
                    }
                }
                if (SPANS <= 8 || span + 8 >= SPANS) break;
                fetch(fetched, tile(0), span + 8, 0);
            }
            UNROLL for (int i = 0; i < DEPTH; i++) {
                sums[i].store(partial + ((team * DEPTH + i) * LANES + lane) * rows * TILE_ROWS, rows);
            }
        }
        __syncthreads();

        constexpr int BLOCK_OUTPUTS = BLOCK_TILES * TILE_ROWS;
        for (int item = threadIdx.x; item < rows * BLOCK_OUTPUTS; item += MATVEC_THREADS) {
            const int row = item / BLOCK_OUTPUTS, at = item % BLOCK_OUTPUTS, column = first_tile * TILE_ROWS + at;
            const float* lanes = partial + (at / TILE_ROWS * LANES * rows + row) * TILE_ROWS + at % TILE_ROWS;
            float sum = lanes[0];
            UNROLL for (int i = 1; i < LANES; i++) sum += lanes[i * rows * TILE_ROWS];
            if (column < OUTPUTS) output(row, column, sum);
        }
    }
};
