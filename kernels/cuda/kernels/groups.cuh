// A product may be cut into groups, which blocks along z take. Each has a row of the input and of the output to itself.
// They are the groups of `ProjectGroups`, or slices of the columns of one matrix, which add_slices.cu then adds.
//
// GROUP_COUNT; PITCH: the columns of a whole tile; GROUP_STEP: from one group's weights to the next, in columns of a
// tile.
#pragma once
#include "tile.cuh"

DEVICE int group_row(int row) { return GROUP_COUNT > 1 ? row * GROUP_COUNT + blockIdx.z : row; }

template <class W> DEVICE u64 group_offset() {
    return GROUP_COUNT > 1 ? blockIdx.z * u64(tile_bytes<W>(GROUP_STEP)) : 0;
}
