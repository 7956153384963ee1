// A prompt's product with float weights, in f32. A thread has the four chains of four outputs of four rows. A stage
// holds 32 columns, and the next is loaded meanwhile.
//
// As matmul.glsl.
#include "matmul.glsl"

#define STAGE 32
#define QUADS (BLOCK_OUTPUTS / 4)
#define WEIGHT_LOADS CEIL_DIV(STAGE* QUADS, THREADS)
#define INPUT_LOADS CEIL_DIV(BLOCK_ROWS* STAGE / 4, THREADS)

shared vec4 staged_weights[STAGE * QUADS], staged_input[BLOCK_ROWS][STAGE / 4 + 1];
uvec4 fetched_weights[WEIGHT_LOADS];
vec4 fetched_input[INPUT_LOADS];

// A row may end in half a stage. Its first half then fills the second too, and is not multiplied again.
uint within(uint column) { return COLUMNS % STAGE != 0 && column >= COLUMNS ? column - 16 : column; }

void fetch(uint first) {
    UNROLL for (uint i = 0; i < WEIGHT_LOADS; i++) {
        const uint item = (i * THREADS + THREAD) % (STAGE * QUADS), quad = item % QUADS;
        const Address at = tile_at(quad / 4) + (within(first + item / QUADS) * 4 + quad % 4) * 4 * BLOCK_BYTES(TYPE);
        fetched_weights[i] = IS_F32(TYPE) ? ToConstantU32x4(at).value : ToConstantU32x2(at).value.xyxy;
    }
    UNROLL for (uint i = 0; i < INPUT_LOADS; i++) {
        const uint item = (i * THREADS + THREAD) % (BLOCK_ROWS * 8), column = within(first + item % 8 * 4);
        fetched_input[i] = f32x4(value_at(arg_input_values, input_row(item / 8), COLUMNS, int(column)));
    }
}

void put() {
    UNROLL for (uint i = 0; i < WEIGHT_LOADS; i++) {
        const uvec4 w = fetched_weights[i];
        if (i * THREADS + THREAD < STAGE * QUADS)
            staged_weights[i * THREADS + THREAD] =
                IS_F32(TYPE) ? uintBitsToFloat(w) : vec4(widen(TYPE, w.x), widen(TYPE, w.y));
    }
    UNROLL for (uint i = 0; i < INPUT_LOADS; i++) {
        const uint item = i * THREADS + THREAD;
        if (item < BLOCK_ROWS * 8) staged_input[item / 8][item % 8] = fetched_input[i];
    }
}

void main() {
    if (!find_task()) return;
    const uint quad = uint(THREAD) % QUADS, first_row = uint(THREAD) / QUADS * 4;
    vec4 chains[4][4], totals[4];
    UNROLL for (int i = 0; i < 16; i++)
        chains[i / 4][i % 4] = vec4(0), totals[i % 4] = vec4(NEGATIVE_ZERO);
    fetch(0);
    NO_UNROLL for (uint column = 0; column < COLUMNS;) {
        const uint next = stage_after(column, STAGE);
        barrier();
        put();
        if (next < COLUMNS) fetch(next);
        barrier();
        UNROLL for (uint four = 0; four < STAGE / 4; four++) {
            if (COLUMNS % STAGE != 0 && column + 4 * four >= COLUMNS) break;
            UNROLL for (uint row = 0; row < 4; row++) {
                const vec4 x = staged_input[first_row + row][four];
                UNROLL for (uint k = 0; k < 4; k++)
                    chains[row][four % 4] =
                        fma(staged_weights[(4 * four + k) * QUADS + quad], vec4(x[k]), chains[row][four % 4]);
            }
        }
        if (ends_lane(column, STAGE)) {
            UNROLL for (int row = 0; row < 4; row++) {
                totals[row] += (chains[row][0] + chains[row][1]) + (chains[row][2] + chains[row][3]);
                chains[row][0] = chains[row][1] = chains[row][2] = chains[row][3] = vec4(0);
            }
        }
        column = next;
    }
    UNROLL for (uint row = 0; row < 4; row++)
        write_results(first_row + row, 4 * quad, totals[row]);
}
