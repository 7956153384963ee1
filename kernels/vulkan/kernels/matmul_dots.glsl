// The sums of matmul.comp by dot products. A thread has four outputs of eight rows.

#define QUADS (BLOCK_OUTPUTS / 4)
#define QUAD (uint(THREAD) % QUADS)
#define FIRST_ROW (uint(THREAD) / QUADS * 8)

shared uvec4 chunks[CHUNKS];
vec4 lane[8], total[8];

void put_chunk(uint at, uvec4 codes) { chunks[at] = codes; }
// Neighbouring threads read neighbouring places.
uint place_of_output(uint index) { return index % 4 * QUADS + index / 4; }
bool has_rows() { return FIRST_ROW < row_count; }

void begin() {
    UNROLL for (int row = 0; row < 8; row++)
        lane[row] = vec4(0), total[row] = vec4(NEGATIVE_ZERO);
}

void multiply(uint group) {
    UNROLL for (uint run = 0; run < RUNS; run++) {
        Dot dots[8][4];
        UNROLL for (uint i = 0; i < 32; i++)
            dots[i / 4][i % 4] = Dot(NO_DOT);
        UNROLL for (uint h = run; h < run + 2 / RUNS; h++) {
            uvec4 w[4];
            UNROLL for (uint r = 0; r < 4; r++)
                w[r] = chunks[(r * QUADS + QUAD) * WEIGHT_PITCH + 2 * group + h];
            UNROLL for (uint row = 0; row < 8; row++) {
                const uvec4 x = chunks[INPUT_START + (FIRST_ROW + row) * INPUT_PITCH + 2 * group + h];
                UNROLL for (uint i = 0; i < 16; i++)
                    dots[row][i % 4] = add_dot(w[i % 4][i / 4], x[i / 4], dots[row][i % 4]);
            }
        }
        const vec4 scales = uintBitsToFloat(weight_scales[WEIGHT_SCALES(group, run) / 4 + QUAD]);
        UNROLL for (uint row = 0; row < 8; row++) {
            const float x_scale = uintBitsToFloat(input_scales[INPUT_SCALES(group, 0) + FIRST_ROW + row]);
            UNROLL for (uint r = 0; r < 4; r++)
                lane[row][r] = fma(scaled_dot(dots[row][r], scales[r]), x_scale, lane[row][r]);
#if ANY_BIAS
            const vec4 biases = uintBitsToFloat(weight_scales[WEIGHT_SCALES(group, RUNS + run) / 4 + QUAD]);
            lane[row] = fma(biases, vec4(uintBitsToFloat(input_scales[INPUT_SCALES(group, 1 + run) + FIRST_ROW + row])),
                            lane[row]);
#endif
        }
    }
}

void end_lane() {
    UNROLL for (int row = 0; row < 8; row++)
        total[row] += lane[row], lane[row] = vec4(0);
}

void finish() {
    UNROLL for (uint row = 0; row < 8; row++)
        write_results(FIRST_ROW + row, 4 * QUAD, total[row]);
}
