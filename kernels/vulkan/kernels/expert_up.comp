// Decode: the hidden values of every expert. A block makes 32 of them, which is one group of int8, from two tiles of
// the gate and two of any up matrix.
//
// As matvec.glsl and activation.glsl; WIDTH; HIDDEN; USED; GATE and, if there is one, UP (types); UP_OFFSET; with a
// shared expert, SHARED_GATE, SHARED_UP likewise, and SHARED_HIDDEN.
#include "activation.glsl"
#include "jobs.glsl"
#include "matvec.glsl"

// Matrix 0 is the gate.
#ifdef UP
#define OF_MATRIX(matrix, of_gate, of_up) ((matrix) == 0 ? of_gate : of_up)
#else
#define OF_MATRIX(matrix, of_gate, of_up) (of_gate)
#endif

int type_of(int matrix) { return OF_MATRIX(matrix, OF_JOB(GATE, SHARED_GATE), OF_JOB(UP, SHARED_UP)); }
Address start_of(int matrix) { return OF_JOB(job_weights + matrix * UP_OFFSET, arg_shared_weights(matrix)); }

Tile tile_of(int slot) {
    const int type = type_of(slot / 2);
    return Tile(item_at(start_of(slot / 2), 2 * BLOCK_X + slot % 2, int(tile_bytes(type, WIDTH))), type);
}

vec4 product(int matrix, int row, int quad) {
    const vec4 sums = result(row, 8 * matrix + quad, WIDTH);
    if (!OF_MATRIX(matrix, OF_JOB(GATE_AFFINE, SHARED_GATE_AFFINE), OF_JOB(UP_AFFINE, SHARED_UP_AFFINE))) return sums;
    return apply_affine(sums, type_of(matrix), start_of(matrix), OF_JOB(HIDDEN, SHARED_HIDDEN), WIDTH,
                        32 * BLOCK_X + 4 * quad);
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
    const vec4 x = activation(product(0, row, quad), TILES > 2 ? product(1, row, quad) : vec4(1));
    store_activations(to, job_row(row), hidden, 32 * BLOCK_X + 4 * quad, x, true);
}
