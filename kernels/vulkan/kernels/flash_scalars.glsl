// The products of flash.glsl in f32, with chunks of 64 columns. A thread has every sixteenth query, and of those the
// scores of every sixteenth key, and the sums of four columns of each chunk.

#define PITCH (CHUNK / 4 + 1)
#define OWN_QUERIES (QUERIES / 16)
#define EACH_QUERY UNROLL for (int q = 0; q < OWN_QUERIES; q++)
#define EACH_KEY UNROLL for (int k = 0; k < KEYS / 16; k++)
#define ROW (16 * q + THREAD / 16)

shared vec4 tile[KEYS * PITCH];
// It holds a chunk of the queries, then their scores, and then their weights.
shared vec2 of_queries[QUERIES * 2 * PITCH];

float scores[OWN_QUERIES][KEYS / 16];
vec4 sums[CHUNKS][OWN_QUERIES];
uvec4 queries[KEY_CHUNKS];

vec4 four_of_query(int query, int four) {
    return vec4(of_queries[2 * (query * PITCH + four)], of_queries[2 * (query * PITCH + four) + 1]);
}
vec2 scores_at(int query, int key) { return of_queries[2 * query * PITCH + key / 2]; }
void put_weights(int query, int key, vec2 weights) { of_queries[2 * query * PITCH + key / 2] = weights; }

void load_queries() {
    UNROLL for (int chunk = 0; chunk < KEY_CHUNKS; chunk++)
        queries[chunk] = load_query(OWN_QUERY % QUERIES, chunk * CHUNK + THREAD % 8 * 8);
}

void put_queries(int chunk) {
    UNROLL for (int i = 0; i < 4; i++) {
        if (OWN_QUERY < QUERIES) put_weights(OWN_QUERY, THREAD % 8 * 8 + 2 * i, unpackHalf2x16(queries[chunk][i]));
    }
}

void put_eight(const int encoding, int key, int column, Fetched fetched) {
    const Eight x = unpack_eight(encoding, fetched, column);
    tile[key * PITCH + column / 4] = x[0], tile[key * PITCH + column / 4 + 1] = x[1];
}

void clear_scores() {
    EACH_QUERY
        EACH_KEY scores[q][k] = 0;
}

void clear_sums() {
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        EACH_QUERY sums[chunk][q] = vec4(0);
}

void add_scores(int chunk) {
    PARTLY_UNROLL for (int four = 0; four < LEAST(CHUNK, QUERY_WIDTH - chunk * CHUNK) / 4; four++) {
        EACH_QUERY
            EACH_KEY
                scores[q][k] =
                    add_products(four_of_query(ROW, four), tile[(16 * k + THREAD % 16) * PITCH + four], scores[q][k]);
    }
}

void put_scores() {
    barrier();
    EACH_QUERY
        EACH_KEY {
            const float next = subgroupShuffleXor(scores[q][k], 1);
            if (THREAD % 2 == 0) put_weights(ROW, 16 * k + THREAD % 16, vec2(scores[q][k], next));
        }
}

void add_values(int chunk) {
    vec4 step[OWN_QUERIES];
    EACH_QUERY step[q] = vec4(0);
    PARTLY_UNROLL for (int four = 0; four < KEYS / 4; four++) {
        EACH_QUERY {
            const vec4 weights = four_of_query(ROW, four);
            UNROLL for (int k = 0; k < 4; k++)
                step[q] = fma(vec4(weights[k]), tile[(4 * four + k) * PITCH + THREAD % 16], step[q]);
        }
    }
    EACH_QUERY sums[chunk][q] = fma(step[q], vec4(factors[ROW]), sums[chunk][q] * fades[ROW]);
}

void emit_sums() {
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        EACH_QUERY UNROLL
            for (int i = 0; i < 4; i++) emit(ROW, chunk * CHUNK + THREAD % 16 * 4 + i, sums[chunk][q][i]);
    }
}
