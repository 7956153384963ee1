// The sums of matmul.comp by cooperative matrices. A subgroup has OWN_ROWS rows of OWN_OUTPUTS outputs.
//
// Which thread has which element of a matrix is the driver's secret. But it is the same in all matrices of a type, so
// scales and running sums are kept as bits in the type of the integer sums. A stride of 0 repeats a row or a column.
//
// MATRIX_M, MATRIX_N and MATRIX_K; OWN_ROWS; OWN_OUTPUTS.

#define Inputs coopmat<int8_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

#define DOWN (OWN_ROWS / MATRIX_M)
#define ACROSS (OWN_OUTPUTS / MATRIX_N)
#define FIRST_ROW (gl_SubgroupID / (BLOCK_OUTPUTS / OWN_OUTPUTS) * OWN_ROWS)
#define FIRST_OUTPUT (gl_SubgroupID % (BLOCK_OUTPUTS / OWN_OUTPUTS) * OWN_OUTPUTS)
#define STEPS MOST(32 / RUNS / MATRIX_K, 1) // for a run
#define MATRIX_CHUNKS (MATRIX_M * MATRIX_N / 4)
#define ROOM MOST(CHUNKS, THREADS / SUBGROUP * MATRIX_CHUNKS)

// A matrix starts at an element of its array.
#if MATRIX_K >= 16
#define PIECES 1
shared uvec4 chunks[ROOM];
void put_chunk(uint at, uvec4 codes) { chunks[at] = codes; }
uvec4 chunk_at(uint at) { return chunks[at]; }
#else
#define PIECES 2
shared uvec2 chunks[2 * ROOM];
void put_chunk(uint at, uvec4 codes) { chunks[2 * at] = codes.xy, chunks[2 * at + 1] = codes.zw; }
uvec4 chunk_at(uint at) { return uvec4(chunks[2 * at], chunks[2 * at + 1]); }
#endif

Sums lane[DOWN][ACROSS], total[DOWN][ACROSS];

#define EACH_MATRIX                                                                                                    \
    UNROLL for (uint m = 0; m < DOWN; m++) UNROLL                                                                      \
        for (uint n = 0; n < ACROSS; n++)
#define EACH_ELEMENT UNROLL for (int e = 0; e < lane[0][0].length(); e++)

uint place_of_output(uint index) { return index; }
bool has_rows() { return FIRST_ROW < row_count; }

void begin() {
    EACH_MATRIX lane[m][n] = Sums(0), total[m][n] = Sums(floatBitsToInt(NEGATIVE_ZERO));
}

void multiply(uint group) {
    UNROLL for (uint run = 0; run < RUNS; run++) {
        Inputs x[DOWN][STEPS];
        Sums x_scales[DOWN], x_sums[DOWN];
        UNROLL for (uint m = 0; m < DOWN; m++) {
            const uint row = FIRST_ROW + m * MATRIX_M;
            const uint first = INPUT_START + row * INPUT_PITCH + 2 * group + (MATRIX_K < 32 ? run : 0);
            UNROLL for (uint k = 0; k < STEPS; k++)
                coopMatLoad(x[m][k], chunks, PIECES * first + k, PIECES * INPUT_PITCH, BY_ROW);
            coopMatLoad(x_scales[m], input_scales, INPUT_SCALES(group, 0) + row, 0, BY_COLUMN);
#if ANY_BIAS
            coopMatLoad(x_sums[m], input_scales, INPUT_SCALES(group, 1 + run) + row, 0, BY_COLUMN);
#endif
        }
        UNROLL for (uint n = 0; n < ACROSS; n++) {
            const uint column = FIRST_OUTPUT + n * MATRIX_N, first = column * WEIGHT_PITCH + GROUP_CHUNKS * group + run;
            Weights w[STEPS];
            Sums scales, biases;
            UNROLL for (uint k = 0; k < STEPS; k++)
                coopMatLoad(w[k], chunks, PIECES * first + k, PIECES * WEIGHT_PITCH, BY_COLUMN);
            coopMatLoad(scales, weight_scales, (WEIGHT_SCALES(group, run) + column) / 4, 0, BY_ROW);
#if ANY_BIAS
            coopMatLoad(biases, weight_scales, (WEIGHT_SCALES(group, RUNS + run) + column) / 4, 0, BY_ROW);
#endif
            UNROLL for (uint m = 0; m < DOWN; m++) {
                Sums dots = Sums(NO_DOT);
                UNROLL for (uint k = 0; k < STEPS; k++)
                    dots = coopMatMulAdd(x[m][k], w[k], dots);
                EACH_ELEMENT {
                    const float term = scaled_dot(dots[e], intBitsToFloat(scales[e]));
                    float sum = fma(term, intBitsToFloat(x_scales[m][e]), intBitsToFloat(lane[m][n][e]));
#if ANY_BIAS
                    sum = fma(intBitsToFloat(biases[e]), intBitsToFloat(x_sums[m][e]), sum);
#endif
                    lane[m][n][e] = floatBitsToInt(sum);
                }
            }
        }
    }
}

void end_lane() {
    EACH_MATRIX {
        EACH_ELEMENT total[m][n][e] = floatBitsToInt(intBitsToFloat(total[m][n][e]) + intBitsToFloat(lane[m][n][e]));
        lane[m][n] = Sums(0);
    }
}

// Each matrix passes through shared memory, since its rows may belong anywhere.
void finish() {
    const uint own = gl_SubgroupID * MATRIX_CHUNKS, quads = MATRIX_N / 4;
    barrier();
    EACH_MATRIX {
        coopMatStore(total[m][n], chunks, PIECES * own, PIECES * quads, BY_ROW);
        subgroupBarrier();
        UNROLL for (uint first = 0; first < MATRIX_CHUNKS; first += SUBGROUP) {
            const uint at = first + gl_SubgroupInvocationID, column = FIRST_OUTPUT + n * MATRIX_N + at % quads * 4;
            if (at < MATRIX_CHUNKS)
                write_results(FIRST_ROW + m * MATRIX_M + at / quads, column, uintBitsToFloat(chunk_at(own + at)));
        }
        subgroupBarrier();
    }
}
