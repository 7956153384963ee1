// What the forms of a prompt's product share. A block takes BLOCK_ROWS rows of the input and BLOCK_OUTPUTS outputs of
// one of the matrices of one type. It takes the lanes of `strata_ops::exact` one after another, so that a result has
// the bits of decode's. BAND neighbouring blocks share their weights, so that a small L2 holds them and the input.
//
// As weight_types.glsl; TYPE, and KIND, its place among the launch's types; MATRICES; COLUMNS; ADD: add to the output;
// GROUP_COUNT, PITCH and GROUP_STEP, as in project.comp. PAIRS_PER_ROW: if defined, blocks along y take a job each, and
// a pair's input is row pair / PAIRS_PER_ROW.
#include "quantized.glsl"
#include "weight_types.glsl"

#define SPANS CEIL_DIV(COLUMNS, SPAN)

shared int output_rows[BLOCK_ROWS]; // those beyond the last repeat it
int row_count, outputs, first_output;
Address weights, results;

// Says whether the block has work.
bool find_task() {
    int block = BLOCK_X / BAND;
    outputs = 0, first_output = 0, weights = NULL, results = NULL;
    UNROLL for (int i = 0; i < MATRICES; i++) {
        if (arg_matrices_kind(i) != KIND || block < 0) continue;
        outputs = arg_matrices_outputs(i), first_output = block * BLOCK_OUTPUTS;
        weights = arg_matrices_weights(i), results = arg_matrices_out(i);
        block -= CEIL_DIV(outputs, BLOCK_OUTPUTS);
    }
#ifdef PAIRS_PER_ROW
    const ivec4 job = ivec4(u32x4(item_at(arg_jobs, BLOCK_Y, 16))); // the expert, its first pair and their count
    row_count = job.z;
    if (row_count == 0) return false;
    const Address expert = u64(item_at(arg_experts, job.x, 8));
    if (expert == NULL) return false;
    weights += expert;
    for (int row = THREAD; row < BLOCK_ROWS; row += THREADS)
        output_rows[row] = i32(item_at(arg_pairs, job.y + min(row, row_count - 1), 4));
#else
    const int first_row = (BLOCK_Y * BAND + BLOCK_X % BAND) * BLOCK_ROWS;
    row_count = min(arg_rows - first_row, BLOCK_ROWS);
    if (row_count <= 0) return false;
    weights = item_at(weights, BLOCK_Z, int(tile_bytes(TYPE, GROUP_STEP)));
    for (int row = THREAD; row < BLOCK_ROWS; row += THREADS)
        output_rows[row] = (first_row + min(row, row_count - 1)) * GROUP_COUNT + BLOCK_Z;
#endif
    barrier();
    return true;
}

int input_row(uint row) {
#ifdef PAIRS_PER_ROW
    return int(uint(output_rows[row]) / PAIRS_PER_ROW);
#else
    return output_rows[row];
#endif
}

// One of the block's tiles. Those beyond the matrix repeat its last.
Address tile_at(uint tile) {
    return item_at(weights, min(first_output / TILE_ROWS + int(tile), (outputs - 1) / TILE_ROWS),
                   int(tile_bytes(TYPE, PITCH)));
}

// Stages of `size` columns go through each span of a lane, and then through the next lane. These say whether the stage
// at a column is its lane's last, and where the next starts: beyond the row, after the last of all.
bool ends_span(uint column, uint size) { return (column + size) % SPAN == 0 || column + size >= COLUMNS; }
bool ends_lane(uint column, uint size) { return ends_span(column, size) && column / SPAN + 8 >= SPANS; }

uint stage_after(uint column, uint size) {
    const uint span = column / SPAN;
    if (!ends_span(column, size)) return column + size;
    return SPAN * (span + 8 < SPANS ? span + 8 : span % 8 < 7 ? span % 8 + 1 : SPANS);
}

void write_results(uint row, uint first, vec4 sums) {
    if (row >= row_count || first_output + first >= outputs) return;
    if (PARTS_AFFINE(KIND)) sums = apply_affine(sums, TYPE, weights, outputs, PITCH, first_output + int(first));
    const Address to = value_at(results, output_rows[row], STRIDE_OF(outputs), first_output + int(first));
    f32x4(to) = ADD != 0 ? fma(vec4(arg_scale), sums, f32x4(to)) : sums;
}
