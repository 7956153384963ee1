// Which of a launch's matrices a block of a decode product has. Blocks along x take them in turn.
//
// As matvec.glsl; PARTS; PARTS_0(i) and PARTS_1(i), the type and the outputs of each; PARTS_AFFINE(i).

int part, first_tile;

void find_part() {
    part = 0, first_tile = BLOCK_X * TILES;
    UNROLL for (int i = 0; i + 1 < PARTS; i++) {
        const int tiles = CEIL_DIV(PARTS_1(i), TILE_ROWS * TILES) * TILES;
        if (part == i && first_tile >= tiles) part++, first_tile -= tiles;
    }
}

// A slot beyond the matrix repeats its last tile.
Tile part_tile(int slot, int pitch) {
    const int type = PARTS_0(part), tile = min(first_tile + slot, (PARTS_1(part) - 1) / TILE_ROWS);
    return Tile(item_at(arg_parts_weights(part), tile, int(tile_bytes(type, pitch))), type);
}

// Four of the block's results, which lie within the matrix.
vec4 part_result(int row, int quad, int pitch) {
    const vec4 sums = result(row, quad, WIDTH);
    if (!PARTS_AFFINE(part)) return sums;
    return apply_affine(sums, PARTS_0(part), arg_parts_weights(part), PARTS_1(part), pitch,
                        first_tile * TILE_ROWS + 4 * quad);
}
