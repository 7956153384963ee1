// The products of flash.glsl by cooperative matrices, with operands in f16. A subgroup has MATRIX_M queries in its
// registers, and of those every SHARES-th matrix of scores, and of each chunk's sums.
//
// MATRIX_M, MATRIX_N and MATRIX_K.

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

// In eights of f16, and in pairs of f32. The padding puts neighbouring rows in different banks.
#define PITCH (CHUNK / 8 | 1)
#define WEIGHT_PITCH (KEYS / 8 + 1)
#define SCORE_PITCH (KEYS / 2 + 4)

#define SHARES (THREADS / SUBGROUP / (QUERIES / MATRIX_M))
#define FIRST_QUERY (gl_SubgroupID / SHARES * MATRIX_M)
#define OWN(count) CEIL_DIV(count / MATRIX_N, SHARES)
#define FIRST ((n * SHARES + gl_SubgroupID % SHARES) * MATRIX_N)
#define EACH_OWN(count)                                                                                                \
    UNROLL for (uint n = 0; n < OWN(count); n++)                                                                       \
        if (count / MATRIX_N % SHARES == 0 || FIRST < count)
#define EACH_CHUNK UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
#define EACH_ELEMENT UNROLL for (int e = 0; e < sums[0][0].length(); e++)

shared uvec4 tile[MOST(KEYS, QUERIES) * PITCH];
shared vec2 all_scores[MOST(QUERIES * SCORE_PITCH, MATRIX_M* MATRIX_N / 2)];
shared uint all_weights[QUERIES * WEIGHT_PITCH * 4];

Left queries[KEY_CHUNKS][CHUNK / MATRIX_K];
Sums scores[OWN(KEYS)], sums[CHUNKS][OWN(CHUNK)];

uint rounded(vec2 x) { return packFloat2x16(f16vec2(x)); }
vec2 scores_at(int query, int key) { return all_scores[query * SCORE_PITCH + key / 2]; }
void put_weights(int query, int key, vec2 weights) {
    all_weights[query * WEIGHT_PITCH * 4 + key / 2] = rounded(weights);
}
void put_queries(int chunk) {}

void load_queries() {
    uvec4 loaded[KEY_CHUNKS][CEIL_DIV(CHUNK, 64)];
#define EACH_EIGHT                                                                                                     \
    UNROLL for (int i = 0; i < CEIL_DIV(CHUNK, 64); i++)                                                               \
        if (OWN_QUERY < QUERIES && 8 * i + THREAD % 8 < CHUNK / 8)
    UNROLL for (int chunk = 0; chunk < KEY_CHUNKS; chunk++)
        EACH_EIGHT loaded[chunk][i] = load_query(OWN_QUERY, chunk * CHUNK + 64 * i + THREAD % 8 * 8);
    UNROLL for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
        if (chunk > 0) barrier();
        EACH_EIGHT tile[OWN_QUERY * PITCH + 8 * i + THREAD % 8] = loaded[chunk][i];
        barrier();
        UNROLL for (int k = 0; k < CHUNK / MATRIX_K; k++)
            coopMatLoad(queries[chunk][k], tile, FIRST_QUERY * PITCH + k * MATRIX_K / 8, PITCH, BY_ROW);
    }
}

void put_eight(const int encoding, int key, int column, Fetched fetched) {
    const Eight x = unpack_eight(encoding, fetched, column);
    tile[key * PITCH + column / 8] =
        encoding == KV_F16 ? fetched[0] : uvec4(rounded(x[0].xy), rounded(x[0].zw), rounded(x[1].xy), rounded(x[1].zw));
}

void clear_scores() {
    UNROLL for (int n = 0; n < OWN(KEYS); n++)
        scores[n] = Sums(0);
}
void clear_sums() {
    EACH_CHUNK UNROLL
        for (int n = 0; n < OWN(CHUNK); n++) sums[chunk][n] = Sums(0);
}

void add_scores(int chunk) {
    EACH_OWN(KEYS) {
        UNROLL for (int k = 0; k < CHUNK / MATRIX_K; k++) {
            if (chunk * CHUNK + k * MATRIX_K >= QUERY_WIDTH) break;
            Right keys;
            coopMatLoad(keys, tile, FIRST * PITCH + k * MATRIX_K / 8, PITCH, BY_COLUMN);
            scores[n] = coopMatMulAdd(queries[chunk][k], keys, scores[n]);
        }
    }
}

void put_scores() {
    EACH_OWN(KEYS) coopMatStore(scores[n], all_scores, FIRST_QUERY * SCORE_PITCH + FIRST / 2, SCORE_PITCH, BY_ROW);
}

void add_values(int chunk) {
    Left weights[KEYS / MATRIX_K];
    UNROLL for (int k = 0; k < KEYS / MATRIX_K; k++)
        coopMatLoad(weights[k], all_weights, FIRST_QUERY * WEIGHT_PITCH * 4 + k * MATRIX_K / 2, WEIGHT_PITCH * 4,
                    BY_ROW);
    // A stride of 0 repeats a column.
    Sums fade, factor;
    coopMatLoad(fade, fades, FIRST_QUERY, 0, BY_COLUMN);
    coopMatLoad(factor, factors, FIRST_QUERY, 0, BY_COLUMN);
    EACH_OWN(CHUNK) {
        Sums step = Sums(0);
        UNROLL for (int k = 0; k < KEYS / MATRIX_K; k++) {
            Right values;
            coopMatLoad(values, tile, k * MATRIX_K * PITCH + FIRST / 8, PITCH, BY_ROW);
            step = coopMatMulAdd(weights[k], values, step);
        }
        EACH_ELEMENT sums[chunk][n][e] = fma(step[e], factor[e], sums[chunk][n][e] * fade[e]);
    }
}

// A matrix that holds its elements' places tells a thread which it has. The whole block calls it.
void emit_sums() {
    for (int i = THREAD; i < MATRIX_M * MATRIX_N / 2; i += THREADS) all_scores[i] = vec2(2 * i, 2 * i + 1);
    barrier();
    Sums places;
    coopMatLoad(places, all_scores, 0, MATRIX_N / 2, BY_ROW);
    EACH_ELEMENT {
        const uint place = uint(places[e]);
        EACH_CHUNK
            EACH_OWN(CHUNK)
                emit(int(FIRST_QUERY + place / MATRIX_N), int(chunk * CHUNK + FIRST + place % MATRIX_N),
                     sums[chunk][n][e]);
    }
}
