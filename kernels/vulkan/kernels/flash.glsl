// The arithmetic of attention, for a block's QUERIES queries. It is the same in decode and in a prompt.
//
// The entries that a query sees are cut into steps of KEYS. Each step is worked out by itself, with its largest score
// rounded up to a whole power of two. So a step that a query does not see changes nothing. A step's keys and then its
// values pass through shared memory, CHUNK columns at a time, while the next chunk is loaded.
//
// As kv.glsl; QUERIES; KEYS; CHUNK; KeyEncoding and ValueEncoding; MATRIX_M, if there are cooperative matrices. A head
// is padded with zeros to whole chunks. A rotary key, if ROTARY is its width, is one more. The kernel defines the
// functions that are declared here.
#include "powers.glsl"

#ifndef ROTARY
#define ROTARY 0
#define RotaryEncoding KV_F16
#endif

#define QUERY_WIDTH (HEAD + ROTARY)
#define CHUNKS CEIL_DIV(HEAD, CHUNK)
#define KEY_CHUNKS CEIL_DIV(QUERY_WIDTH, CHUNK)
#define KEY_LANES (THREADS / KEYS) // the threads that load one cell
#define LOADS CEIL_DIV(CHUNK / 8, KEY_LANES)
#define Cells Cell[2]

// The key, and the value or the rotary key, that one of a step's entries stands for. Each must hold numbers, even if no
// query sees it.
Cells cells_of(int step, int key);
// The first and the last of a step's entries that a query sees, which may lie beyond it.
ivec2 seen_keys(int step, int query);
// Where a query is, in f16.
Address query_at(int query);
// Takes one of the sums.
void emit(int query, int column, float sum);

// For each query: what the sums and the step are multiplied by.
shared float fades[QUERIES], factors[QUERIES];
// Eight threads weigh the scores of a query. Each knows its largest score and its mass.
#define OWN_QUERY (THREAD / 8)
vec2 own_mass;

uvec4 load_query(int query, int column) {
    return QUERY_WIDTH % CHUNK == 0 || column < QUERY_WIDTH ? u32x4(query_at(query) + 2 * column) : uvec4(0);
}

#ifdef MATRIX_M
#include "flash_matrices.glsl"
#else
#include "flash_scalars.glsl"
#endif

Cells cells, next_cells;
Fetched fetched[LOADS];

#define EACH_LOAD UNROLL for (int i = 0; i < LOADS; i++)
#define LOADED_COLUMN (8 * (i * KEY_LANES + THREAD % KEY_LANES))

void fetch(const int encoding, Cell cell, int chunk, const int width) {
    EACH_LOAD {
        const int column = chunk * CHUNK + LOADED_COLUMN;
        const bool inside =
            (CHUNK / 8 % KEY_LANES == 0 && width % CHUNK == 0) || (LOADED_COLUMN < CHUNK && column < width);
        fetched[i] = inside ? fetch_eight(encoding, cell, column) : Fetched(uvec4(0), uvec4(0));
    }
}

void put(const int encoding) {
    EACH_LOAD
        if (LOADED_COLUMN < CHUNK) put_eight(encoding, THREAD / KEY_LANES, LOADED_COLUMN, fetched[i]);
}

void weigh(int step, float scale) {
    if (OWN_QUERY >= QUERIES) return;
    const ivec2 range = seen_keys(step, OWN_QUERY);
    vec2 x[KEYS / 16];
    float top = NEGATIVE_INFINITY, total = 0;
    UNROLL for (int i = 0; i < KEYS / 16; i++) {
        const ivec2 keys = 16 * i + THREAD % 8 * 2 + ivec2(0, 1);
        x[i] =
            mix(vec2(NEGATIVE_INFINITY), scores_at(OWN_QUERY, keys.x), equal(max(min(keys, range.y), range.x), keys));
        if (range.y < range.x) x[i] = vec2(NEGATIVE_INFINITY);
        top = max(top, max(x[i].x, x[i].y));
    }
    top = max(ceil(eight_max(top) * scale), NO_SCORE);
    UNROLL for (int i = 0; i < KEYS / 16; i++) {
        const vec2 weights = exp2(fma(x[i], vec2(scale), vec2(-top)));
        total += weights.x + weights.y;
        put_weights(OWN_QUERY, 16 * i + THREAD % 8 * 2, weights);
    }
    const vec2 both = add_mass(own_mass, vec2(top, eight_sum(total)));
    if (THREAD % 8 == 0) fades[OWN_QUERY] = both.x, factors[OWN_QUERY] = both.y;
}

// Empties the sums.
void restart() {
    own_mass = vec2(NO_SCORE, 0);
    clear_sums();
}

void begin() {
    next_cells = cells_of(0, THREAD / KEY_LANES);
    fetch(KeyEncoding, next_cells[0], 0, HEAD);
    load_queries();
    restart();
}

// Takes one of `steps` steps, in order.
void take_step(int step, int steps, float scale) {
    cells = next_cells;
    if (step + 1 < steps) next_cells = cells_of(step + 1, THREAD / KEY_LANES);
    clear_scores();
    const Cell value = cells[ROTARY != 0 ? 0 : 1];
    UNROLL for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
        barrier();
        if (chunk < CHUNKS)
            put(KeyEncoding);
        else
            put(RotaryEncoding);
        put_queries(chunk);
        barrier();
        if (chunk + 1 < CHUNKS)
            fetch(KeyEncoding, cells[0], chunk + 1, HEAD);
        else if (chunk + 1 < KEY_CHUNKS)
            fetch(RotaryEncoding, cells[1], 0, ROTARY);
        else
            fetch(ValueEncoding, value, 0, HEAD);
        add_scores(chunk);
    }
    put_scores();
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        barrier();
        if (chunk == 0) weigh(step, scale);
        put(ValueEncoding);
        barrier();
        if (chunk + 1 < CHUNKS)
            fetch(ValueEncoding, value, chunk + 1, HEAD);
        else if (step + 1 < steps)
            fetch(KeyEncoding, next_cells[0], 0, HEAD);
        add_values(chunk);
    }
}
