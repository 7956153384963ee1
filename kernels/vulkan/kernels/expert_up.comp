// Decode: the hidden values of every expert. A block makes 32 of them, which is one group of int8, from two tiles of
// the gate and two of the up matrix.
//
// As matvec.glsl and activation.glsl; WIDTH; HIDDEN; USED; GATE and UP (types); UP_OFFSET; with a shared expert,
// SHARED_GATE, SHARED_UP and SHARED_HIDDEN.
#include "activation.glsl"
#include "jobs.glsl"
#include "matvec.glsl"

Tile tile_of(int slot) {
    const int type = slot < 2 ? OF_JOB(GATE, SHARED_GATE) : OF_JOB(UP, SHARED_UP);
    const Address matrix = OF_JOB(job_weights + slot / 2 * UP_OFFSET, arg_shared_weights(slot / 2));
    return Tile(item_at(matrix, 2 * BLOCK_X + slot % 2, int(tile_bytes(type, WIDTH))), type);
}

int input_row(int row) { return OF_JOB(job_row(row) / USED, job_row(row)); }

void main() {
    find_job();
    const int hidden = OF_JOB(HIDDEN, SHARED_HIDDEN), row = THREAD / 8, quad = THREAD % 8;
    if (job_count == 0 || 32 * BLOCK_X >= hidden) return;
    multiply(ACTIVATIONS(arg_input), WIDTH, job_count);
    if (row >= job_count) return;
    const Activations to =
        Activations(OF_JOB(arg_routed_values, arg_shared_values), OF_JOB(arg_routed_spans, arg_shared_spans));
    const vec4 x = activation(result(row, quad, WIDTH), result(row, 8 + quad, WIDTH));
    store_activations(to, job_row(row), hidden, 32 * BLOCK_X + 4 * quad, x, true);
}
