// A prompt's product with quantized weights. A stage in shared memory holds STAGE groups of the block's weights,
// unpacked to bytes, and of its input. Each group's exact sums are made by cooperative matrices or by dot products, and
// are then scaled and added in f32.
//
// As matmul.glsl; STAGE; MATRIX_M, if there are cooperative matrices.
#include "matmul.glsl"

#define RUNS (1 + ANY_HALVES)
#define GROUPS (COLUMNS / 32)
#define WEIGHT_ITEMS (BLOCK_OUTPUTS / 4 * STAGE)
#define INPUT_ITEMS (BLOCK_ROWS * STAGE)

// A matrix that takes a whole group gets each half of one by itself, beside 16 zeros that lie between the two.
#if defined(MATRIX_M) && ANY_HALVES && MATRIX_K == 32
#define GROUP_CHUNKS 3
#else
#define GROUP_CHUNKS 2
#endif

// Codes lie in chunks of 16. An odd number of them from row to row puts neighbours in different banks.
#define WEIGHT_PITCH (STAGE * GROUP_CHUNKS | 1)
#define INPUT_PITCH (STAGE * 2 + 1)
#define INPUT_START (BLOCK_OUTPUTS * WEIGHT_PITCH)
#define CHUNKS (INPUT_START + BLOCK_ROWS * INPUT_PITCH)

// The bits of the scales and then of the biases, by group and run; and of the input's scales and then of its sums.
#define WEIGHT_SCALES(group, kind) (((group) * RUNS * (1 + ANY_BIAS) + (kind)) * BLOCK_OUTPUTS)
#define INPUT_SCALES(group, kind) (((group) * (1 + RUNS * ANY_BIAS) + (kind)) * BLOCK_ROWS)
shared uvec4 weight_scales[WEIGHT_SCALES(STAGE, 0) / 4];
shared uint input_scales[INPUT_SCALES(STAGE, 0)];

// An integer that is added to the bits of 1.5 · 2²³ is a float already, but for that offset. No scale has more than 19
// bits, so its product with the offset is exact, and a fused FMA then gives scale · dot.
#if FUSED && DOTS
#define NO_DOT 0x4b400000
float scaled_dot(int dot, float scale) { return fma(intBitsToFloat(dot), scale, -12582912.0 * scale); }
#else
#define NO_DOT 0
float scaled_dot(Dot dot, float scale) { return scale * float(dot); }
#endif

#ifdef MATRIX_M
#include "matmul_matrices.glsl"
#else
#include "matmul_dots.glsl"
#endif

// An item of the input is one group of a row: its halves, and its scales. Groups beyond the row repeat its last.
uvec4[3] load_input(uint first_group, uint item) {
    const uint group = min(first_group + item % STAGE, GROUPS - 1);
    const Address span = span_at(arg_input_spans, input_row(item / STAGE), COLUMNS, int(group / SPAN_GROUPS));
    const Address codes = span + group % SPAN_GROUPS * 32;
    return uvec4[](u32x4(codes), u32x4(codes + 16), u32x4(span + (SPAN + group % SPAN_GROUPS * 16)));
}

void put_input(uint item, uvec4 x[3]) {
    const uint own = item % STAGE, row = item / STAGE;
    HALVES put_chunk(INPUT_START + row * INPUT_PITCH + 2 * own + h, x[h]);
    UNROLL for (uint kind = 0; kind <= RUNS * ANY_BIAS; kind++)
        input_scales[INPUT_SCALES(own, kind) + row] = x[2][kind > 0 ? kind + ANY_HALVES : 0];
}

// An item of the weights is one group of four outputs.
Group load_weights(uint first_group, uint item) {
    return unpack(TYPE, tile_at(item / 4 / STAGE), min(first_group + item / 4 % STAGE, GROUPS - 1), item % 4);
}

void put_weights(uint item, Group w) {
    const uint own = item / 4 % STAGE, quad = item / 4 / STAGE * 4 + item % 4;
    UNROLL for (uint r = 0; r < 4; r++) {
        const uint first = place_of_output(4 * quad + r) * WEIGHT_PITCH + GROUP_CHUNKS * own;
        HALVES {
            const uvec4 codes =
                uvec4(w.codes[4 * h][r], w.codes[4 * h + 1][r], w.codes[4 * h + 2][r], w.codes[4 * h + 3][r]);
            put_chunk(first + h * (GROUP_CHUNKS - 1), codes);
        }
    }
    UNROLL for (uint run = 0; run < RUNS; run++) {
        weight_scales[WEIGHT_SCALES(own, run) / 4 + quad] = floatBitsToUint(w.scale[run]);
#if ANY_BIAS
        weight_scales[WEIGHT_SCALES(own, RUNS + run) / 4 + quad] = floatBitsToUint(w.bias[run]);
#endif
    }
}

#if WEIGHT_ITEMS == THREADS && INPUT_ITEMS == THREADS
// Each thread has an item of each, whose loads need not wait for the last stage to be done with.
void stage(uint first_group) {
    const uvec4 x[3] = load_input(first_group, THREAD);
    const Group w = load_weights(first_group, THREAD);
    barrier();
    put_input(THREAD, x);
    put_weights(THREAD, w);
}
#else
// The first threads take the weights. The others take the input, or all do if none is left.
#define FIRST_OF_INPUT (WEIGHT_ITEMS < THREADS ? WEIGHT_ITEMS : 0)

void stage(uint first_group) {
    barrier();
    UNROLL for (uint first = 0; first < WEIGHT_ITEMS; first += THREADS) {
        const uint item = first + THREAD;
        if (WEIGHT_ITEMS % THREADS == 0 || item < WEIGHT_ITEMS) put_weights(item, load_weights(first_group, item));
    }
    if (FIRST_OF_INPUT > 0 && THREAD < FIRST_OF_INPUT) return;
    UNROLL for (uint first = 0; first < INPUT_ITEMS; first += THREADS - FIRST_OF_INPUT) {
        const uint item = first + THREAD - FIRST_OF_INPUT;
        if (INPUT_ITEMS % (THREADS - FIRST_OF_INPUT) == 0 || item < INPUT_ITEMS)
            put_input(item, load_input(first_group, item));
    }
}
#endif

void main() {
    if (!find_task()) return;
#if GROUP_CHUNKS == 3
    for (uint item = THREAD; item < BLOCK_OUTPUTS * STAGE; item += THREADS)
        put_chunk(item / STAGE * WEIGHT_PITCH + item % STAGE * 3 + 1, uvec4(0));
#endif
    begin();
    NO_UNROLL for (uint column = 0; column < COLUMNS; column = stage_after(column, 32 * STAGE)) {
        stage(column / 32);
        barrier();
        if (has_rows()) {
            NO_UNROLL for (uint group = 0; group < STAGE; group++) {
                if (GROUPS % STAGE == 0 || column / 32 + group < GROUPS) multiply(group);
            }
            if (ends_lane(column, 32 * STAGE)) end_lane();
        }
    }
    finish();
}
