// Prompts: carries the state through the rows, one after another. A block takes a quarter of the values of a head.
// While it takes a chunk from shared memory, it loads the next.
//
// As delta.glsl.
#include "delta.glsl"

#define KEY_LOADS (2 * CHUNK * HEAD / 4 / THREADS)
#define FACTOR_FOURS (CHUNK * (DECAYS + SECTIONS) / 4)
#define FACTOR_LOADS CEIL_DIV(FACTOR_FOURS, THREADS)

shared vec4 keys[2 * CHUNK * HEAD / 4], factors[FACTOR_FOURS];
shared vec2 values[CHUNK * THREADS / 8];
vec4 fetched_keys[KEY_LOADS], fetched_factors[FACTOR_LOADS];
vec2 fetched_values;

void fetch(int chunk, int head) {
    const Address of_keys = key_chunk(chunk, key_head_of(head)) + 16 * THREAD, of_values = value_chunk(chunk, head);
    UNROLL for (int i = 0; i < KEY_LOADS; i++)
        fetched_keys[i] = f32x4(of_keys + 16 * THREADS * i);
    fetched_values = f32x2(value_at(of_values, THREAD / 16, HEAD, 32 * BLOCK_X + THREAD % 16 * 2));
    UNROLL for (int i = 0; i < FACTOR_LOADS; i++)
        fetched_factors[i] = f32x4(of_values + 4 * CHUNK * HEAD + 16 * min(i * THREADS + THREAD, FACTOR_FOURS - 1));
}

void put() {
    UNROLL for (int i = 0; i < KEY_LOADS; i++)
        keys[i * THREADS + THREAD] = fetched_keys[i];
    values[THREAD] = fetched_values;
    UNROLL for (int i = 0; i < FACTOR_LOADS; i++) {
        if (i * THREADS + THREAD < FACTOR_FOURS) factors[i * THREADS + THREAD] = fetched_factors[i];
    }
}

void main() {
    const Segment segment = SEGMENT(arg_segment);
    const int head = BLOCK_Y, value = 32 * BLOCK_X + THREAD / 8 * 2, chunks = CEIL_DIV(segment.rows, CHUNK);
    fetch(0, head);
    load_state(matrix_at(segment.slot, head, value), segment.position > 0);
    NO_UNROLL for (int chunk = 0; chunk < chunks; chunk++) {
        barrier();
        put();
        barrier();
        fetch(min(chunk + 1, chunks - 1), head);
        // Each of eight threads keeps the result of one row.
        vec2 kept = vec2(0);
        UNROLL for (int i = 0; i < CHUNK; i++) {
            const int at = SECTIONS * i + SECTION_OF(value);
#if BY_KEY
            const Keys decays = KEYS_IN(factors, 32 * i);
#else
            const Keys decays = all_keys(factors[at / 4][at % 4]);
#endif
            advance(decays, KEYS_IN(keys, 32 * (CHUNK + i)), values[16 * i + THREAD / 8],
                    factors[CHUNK * DECAYS / 4 + at / 4][at % 4]);
            const vec2 result = state_times(KEYS_IN(keys, 32 * i));
            kept = THREAD % 8 == i ? result : kept;
        }
        kept = add_skipped(kept, head, value, values[THREAD % 8 * 16 + THREAD / 8]);
        const int row = chunk * CHUNK + THREAD % 8;
        if (row < segment.rows) f32x2(value_at(arg_delta_out_values, row * VALUE_HEADS + head, HEAD, value)) = kept;
    }
    store_state(matrix_at(segment.slot, head, value));
}
