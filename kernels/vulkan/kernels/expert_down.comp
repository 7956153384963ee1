// Decode: the down product of every expert.
//
// As matvec.glsl; WIDTH; HIDDEN; DOWN (a type); DOWN_OFFSET; with a shared expert, SHARED_DOWN and SHARED_HIDDEN.
#include "jobs.glsl"
#include "matvec.glsl"

#define COLUMNS OF_JOB(HIDDEN, SHARED_HIDDEN)
#define MATRIX OF_JOB(job_weights + DOWN_OFFSET, arg_shared_weights)

Tile tile_of(int slot) {
    const int type = OF_JOB(DOWN, SHARED_DOWN), tile = min(BLOCK_X * TILES + slot, WIDTH / TILE_ROWS - 1);
    return Tile(item_at(MATRIX, tile, int(tile_bytes(type, COLUMNS))), type);
}

int input_row(int row) { return job_row(row); }

void main() {
    find_job();
    if (job_count == 0) return;
    const Address values = OF_JOB(arg_routed_hidden_values, arg_shared_hidden_values);
    multiply(Activations(values, OF_JOB(arg_routed_hidden_spans, arg_shared_hidden_spans)), COLUMNS, job_count);
    const int row = THREAD / (4 * TILES), quad = THREAD % (4 * TILES), column = BLOCK_X * TILES * TILE_ROWS + 4 * quad;
    if (row >= job_count || column >= WIDTH) return;
    vec4 sums = result(row, quad, COLUMNS);
    if (OF_JOB(DOWN_AFFINE, SHARED_DOWN_AFFINE))
        sums = apply_affine(sums, OF_JOB(DOWN, SHARED_DOWN), MATRIX, WIDTH, COLUMNS, column);
    f32x4(value_at(OF_JOB(arg_routed_out, arg_shared_out), job_row(row), WIDTH, column)) = sums;
}
