// The decode product: TILES tiles of weights times up to eight rows, in the order that `strata_ops::exact` fixes.
//
// With quantized weights, a thread takes one group of four rows of a tile, so that a round has all its loads on their
// way at once. The exact terms meet in shared memory, where a few threads add each lane's in order. With float weights,
// a thread takes one chain of one lane of two rows.
//
// As weight_types.glsl; TILES; LANES (8, or the most spans if they are fewer); FLOAT_GROUPS, of which a thread loads
// its share at once. The kernel defines the functions that are declared here.
#include "quantized.glsl"
#include "weight_types.glsl"

struct Tile {
    Address weights;
    int type;
};

// One of the block's tiles, and the row of the input for one of its rows.
Tile tile_of(int slot);
int input_row(int row);
#ifdef OWN_INPUT
// Float inputs come from these. The whole block calls the first once, when its first weights are on their way.
void prepare_input();
vec4 input_at(int row, int column);
#endif

shared vec4 lane_sums[MAX_WINDOW][TILES][LANES][4];

#if QUANTIZED_TYPES > 0
#define ROUND_SPANS (THREADS / 32 / TILES)
#define RUNS (1 + ANY_HALVES)

shared vec4 terms[RUNS * (1 + ANY_BIAS)][THREADS], input_scales[THREADS / 4];

struct Input {
    uvec4 codes[2];
    vec4 scales;
};

Input load_input(Address spans, int row, int columns, uint group) {
    const Address span = span_at(spans, input_row(row), columns, int(group / SPAN_GROUPS));
    const Address codes = span + group % SPAN_GROUPS * 32;
    return Input(uvec4[](u32x4(codes), u32x4(codes + 16)), f32x4(span + (SPAN + group % SPAN_GROUPS * 16)));
}

// Adds the terms of a round's spans, from `first_span` on, to their lanes. A thread takes one row of one lane.
void add_terms(int row, uint first_span, uint groups) {
    const uint thread = THREAD, chains = LEAST(ROUND_SPANS, 8), slot = thread / TILE_ROWS / chains;
    const uint quad = thread / 4 % 4, r = thread % 4;
    if (slot >= TILES) return;
    const int type = tile_of(int(slot)).type;
    if (IS_FLOAT(type)) return;
    UNROLL for (uint turn = 0; turn < ROUND_SPANS; turn += 8) {
        const uint own = turn + thread / TILE_ROWS % chains, span = first_span + own;
        if (own >= ROUND_SPANS || span * SPAN_GROUPS >= groups) break;
        float sum = span < 8 ? 0 : lane_sums[row][slot][span % 8][quad][r];
        PARTLY_UNROLL for (uint j = 0; j < SPAN_GROUPS; j++) {
            if (groups % SPAN_GROUPS != 0 && span * SPAN_GROUPS + j >= groups) break;
            const uint at = (slot * ROUND_SPANS + own) * SPAN_GROUPS + j;
            UNROLL for (uint h = 0; h < RUNS; h++) {
                if (h > 0 && !HAS_HALVES(type)) break;
                sum = fma(terms[h][4 * at + quad][r], input_scales[at].x, sum);
#if ANY_BIAS
                const float x_sum = input_scales[at][HAS_HALVES(type) ? 2 + h : 1];
                if (HAS_BIAS(type)) sum = fma(terms[RUNS + h][4 * at + quad][r], x_sum, sum);
#endif
            }
        }
        lane_sums[row][slot][span % 8][quad][r] = sum;
    }
}

void multiply_quantized(Address spans, int columns, int rows) {
    const uint thread = THREAD, slot = thread / (32 * ROUND_SPANS), groups = columns / 32;
    const Tile tile = tile_of(int(LEAST(slot, TILES - 1)));
    NO_UNROLL for (uint first_span = 0; first_span * SPAN_GROUPS < groups; first_span += ROUND_SPANS) {
        // The threads beyond the row repeat its last group, and nothing adds their terms.
        const uint group = min(first_span * SPAN_GROUPS + thread / 4 % (SPAN_GROUPS * ROUND_SPANS), groups - 1);
        Input x = load_input(spans, 0, columns, group);
        Group w;
        if (!IS_FLOAT(tile.type)) w = unpack(tile.type, tile.weights, group, thread % 4);
        NO_UNROLL for (int row = 0; row < rows; row++) {
            vec4 dots[2];
            UNROLL for (int item = 0; item < 8; item++) {
                const int h = item / 4, r = item % 4;
                Dot sum = Dot(0);
                UNROLL for (int i = 0; i < 4; i++)
                    sum = add_dot(w.codes[4 * h + i][r], x.codes[h][i], sum);
                dots[h][r] = float(sum);
            }
            if (row > 0 || first_span > 0) barrier();
            terms[0][thread] = w.scale[0] * (HAS_HALVES(tile.type) ? dots[0] : dots[0] + dots[1]);
#if ANY_HALVES
            terms[1][thread] = w.scale[1] * dots[1];
#endif
#if ANY_BIAS
            UNROLL for (int h = 0; h < RUNS; h++) {
                if (row == 0) terms[RUNS + h][thread] = w.bias[h];
            }
#endif
            if (thread % 4 == 0) input_scales[thread / 4] = x.scales;
            if (row + 1 < rows) x = load_input(spans, row + 1, columns, group);
            barrier();
            add_terms(row, first_span, groups);
        }
    }
}
#endif

#if FLOAT_TYPES > 0
void multiply_floats(Address values, int columns, int rows) {
    const int groups = columns / 32;
    NO_UNROLL for (int first_item = 0; first_item < TILES * LANES * 32; first_item += THREADS) {
        const int item = first_item + THREAD, chain = item % 4, pair = item / 4 % 8, lane = item / 32 % LANES;
        const int slot = item / 32 / LANES;
        const Tile tile = tile_of(min(slot, TILES - 1));
#ifndef OWN_INPUT
        if (slot >= TILES || !IS_FLOAT(tile.type)) continue;
#endif
        vec2 sums[MAX_WINDOW];
        UNROLL for (int row = 0; row < MAX_WINDOW; row++)
            sums[row] = vec2(0);
        const int size = IS_F32(tile.type) ? 4 : 2;
        NO_UNROLL for (int first = lane * SPAN_GROUPS; first < groups;
                       first += FLOAT_GROUPS + ((first + FLOAT_GROUPS) % SPAN_GROUPS == 0 ? 7 * SPAN_GROUPS : 0)) {
            const Address start = tile.weights + uint(((32 * first + 4 * chain) * TILE_ROWS + 2 * pair) * size);
#define HAS_GROUP(j) (groups % FLOAT_GROUPS == 0 || first + (j) < groups)
#define COLUMN(i) (HAS_GROUP((i) / 8) ? (i) / 4 * 16 + (i) % 4 : 0)
            vec2 w[8 * FLOAT_GROUPS];
            if (IS_F32(tile.type)) {
                UNROLL for (int i = 0; i < 8 * FLOAT_GROUPS; i++)
                    w[i] = uintBitsToFloat(ToConstantU32x2(start + COLUMN(i) * TILE_ROWS * 4).value);
            } else {
                UNROLL for (int i = 0; i < 8 * FLOAT_GROUPS; i++)
                    w[i] = widen(tile.type, ToConstantU32(start + COLUMN(i) * TILE_ROWS * 2).value);
            }
#ifdef OWN_INPUT
            if (first == lane * SPAN_GROUPS) prepare_input();
#endif
            // The sums go round, so that the loop need not be unrolled to keep them in registers.
            NO_UNROLL for (int row = 0; row < rows; row++) {
                vec2 sum = sums[0];
                UNROLL for (int i = 0; i < 2 * FLOAT_GROUPS; i++) {
                    if (!HAS_GROUP(i / 2)) break;
#ifdef OWN_INPUT
                    const vec4 x = input_at(row, 32 * first + 4 * chain + 16 * i);
#else
                    const vec4 x = f32x4(value_at(values, input_row(row), columns, 32 * first + 4 * chain) + 64 * i);
#endif
                    UNROLL for (int k = 0; k < 4; k++)
                        sum = fma(w[4 * i + k], vec2(x[k]), sum);
                }
                UNROLL for (int i = 0; i < MAX_WINDOW; i++)
                    sums[i] = i + 1 == rows ? sum : sums[(i + 1) % MAX_WINDOW];
            }
        }
        UNROLL for (int row = 0; row < MAX_WINDOW; row++) {
            if (row >= rows) break;
            vec2 sum = sums[row] + subgroupShuffleXor(sums[row], 1);
            sum += subgroupShuffleXor(sum, 2);
            const vec2 next = subgroupShuffleXor(sum, 4);
            if (item % 8 == 0) lane_sums[row][slot][lane][pair / 2] = vec4(sum, next);
        }
    }
}
#endif

// Works out the lanes' sums. The whole block calls it.
void multiply(Activations x, int columns, int rows) {
#if FLOAT_TYPES > 0
    const bool any_float = IS_FLOAT(tile_of(0).type) || IS_FLOAT(tile_of(TILES - 1).type);
    if (any_float) multiply_floats(x.values, columns, rows);
#endif
#if QUANTIZED_TYPES > 0
    if (!IS_FLOAT(tile_of(0).type) || !IS_FLOAT(tile_of(TILES - 1).type)) multiply_quantized(x.spans, columns, rows);
#endif
    barrier();
}

// Outputs 4 · quad to 4 · quad + 3 of the block.
vec4 result(int row, int quad, int columns) {
    vec4 sum = lane_sums[row][quad / 4][0][quad % 4];
    UNROLL for (int lane = 1; lane < LANES; lane++) {
        if (lane * SPAN < columns) sum += lane_sums[row][quad / 4][lane][quad % 4];
    }
    return sum;
}
