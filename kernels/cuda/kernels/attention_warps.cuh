// The products of attention_prompt.cu, warp by warp. A page comes as CUTS tiles of keys, cut by cell, and then CUTS
// tiles of values, cut by column. While the warps multiply one tile, the next is loaded to registers; it is then
// unpacked into shared memory.
//
// As attention_block.cuh; CUTS. Shared memory: (128 + 2 · PARTS · 64 / CUTS) · HEAD f16 values.
#pragma once
#include "attention_block.cuh"

constexpr int PARTS = Keys::PARTS; // a tile has its rows once for each
constexpr int THREADS = 2 * QUERIES, RESIDENT = HEAD * PARTS == 64 ? 2 : 1, SLICES = HEAD / 32;

template <class Encoding, int CELLS, int COLUMNS> struct Tile {
    static constexpr int ROW_CHUNKS = COLUMNS / 8; // of 16 bytes
    static constexpr int LOADS = CELLS * ROW_CHUNKS / THREADS, LOAD_ROWS = THREADS / ROW_CHUNKS;
    typename Encoding::Fetched fetched[LOADS];

    // Chunks are shuffled within a row. One chunk of eight rows then lies in different banks, as do four of two rows.
    static DEVICE u8* chunk_at(int stage, u32 row, u32 chunk) {
        u8* tile = shared_memory() + 2 * (QUERIES * HEAD + stage % 2 * PARTS * CELLS * COLUMNS);
        return tile + row * 2 * COLUMNS + (chunk ^ (row % 2 * 4 + row % 8 / 2)) * 16;
    }

    // Cells beyond the last hold anything. Their place is taken by the last, which the mask then hides.
    DEVICE void fetch(const u8* head, int first_cell, int last_cell, int first_column) {
        UNROLL for (int i = 0; i < LOADS; i++) {
            const int cell = least<int>(first_cell + i * LOAD_ROWS + threadIdx.x / ROW_CHUNKS, last_cell);
            fetched[i] = Encoding::fetch(head, cell, first_column + threadIdx.x % ROW_CHUNKS * 8);
        }
    }

    DEVICE void store(int stage) const {
        UNROLL for (int i = 0; i < PARTS * LOADS; i++) {
            const Eight x = Encoding::unpack(fetched[i % LOADS], threadIdx.x % ROW_CHUNKS * 8, i / LOADS);
            u8* to = chunk_at(stage, i * LOAD_ROWS + threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS);
            x.store(to);
        }
    }
};

using KeyTile = Tile<Keys, KEYS / CUTS, HEAD>;
using ValueTile = Tile<Values, KEYS, HEAD / CUTS>;

// One of this thread's fragments of queries.
DEVICE Packed<half2, 4>& query_fragment(int index) {
    return reinterpret_cast<Packed<half2, 4>*>(shared_memory())[(warp_id() * 2 * SLICES + index) * 32 + lane_id()];
}

DEVICE void score_cut(Scores& scores, int cut) {
    constexpr int RUNS = KEYS / CUTS / 8;
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        const Packed<half2, 4> low = query_fragment(2 * slice), high = query_fragment(2 * slice + 1);
        UNROLL for (int run = 0; run < PARTS * RUNS; run++) {
            const u8* from = KeyTile::chunk_at(cut, 8 * run + quad_id(), 4 * slice + in_quad());
            const uint4 b = *reinterpret_cast<const uint4*>(from);
            mma_f16(scores[cut * RUNS + run % RUNS].items, low.items, b.x, b.y);
            mma_f16(scores[cut * RUNS + run % RUNS].items, high.items, b.z, b.w);
        }
    }
}

DEVICE void add_cut(Flash<HEAD>& flash, const Weights& weights, int cut) {
    constexpr int COUNT = HEAD / CUTS / 8;
    UNROLL for (int first = 0; first < COUNT; first += 4) {
        float step[4][4] = {};
        UNROLL for (int item = 0; item < KEYS / 16 * PARTS * 2; item++) {
            const int sixteen = item / 2 / PARTS, part = item / 2 % PARTS, n = item % 2 * 2;
            half2 b[4];
            const int row = part * KEYS + 16 * sixteen + lane_id() % 16;
            load_matrices_transposed(b, ValueTile::chunk_at(CUTS + cut, row, first + n + lane_id() / 16));
            mma_f16(step[n], weights.fragments[sixteen], b[0], b[1]);
            mma_f16(step[n + 1], weights.fragments[sixteen], b[2], b[3]);
        }
        UNROLL for (int n = 0; n < 4; n++)
            flash.add(cut * COUNT + first + n, step[n], weights);
    }
}

struct Products {
    const Block& block;
    KeyTile keys;
    ValueTile values;
    u8 *page = block.page(0), *next_page = block.page(KEYS);

    template <class Work> static DEVICE void run(const Block& block, Work work) {
        Products products = {block};
        products.fetch(0, 0);
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            load_query_slice(query_fragment(2 * slice).items, query_fragment(2 * slice + 1).items,
                             block.own_query(quad_id()), block.own_query(8 + quad_id()), 32 * slice);
        }
        products.begin(0, 0);
        work(products);
    }

    // The tiles of a page are its stages. Those beyond them are the next page's, or any after the last.
    DEVICE void fetch(int first, int stage) {
        const bool later = stage >= 2 * CUTS;
        const int last_cell = most(block.last - first - later * KEYS, 0), cut = stage % CUTS;
        u8* from = later ? next_page : page;
        if (stage / CUTS % 2)
            values.fetch(value_head(block.pages, from, block.kv_head), 0, last_cell, cut * HEAD / CUTS);
        else
            keys.fetch(key_head(block.pages, from, block.kv_head), cut * KEYS / CUTS, last_cell, 0);
    }

    DEVICE void begin(int first, int stage) {
        stage / CUTS % 2 ? values.store(stage) : keys.store(stage);
        fetch(first, stage + 1);
        __syncthreads();
    }

    DEVICE void score(int first, Scores& scores) {
        UNROLL for (int cut = 0; cut < CUTS; cut++)
            score_cut(scores, cut), begin(first, cut + 1);
    }

    DEVICE void add_values(int first, Flash<HEAD>& flash, const Weights& weights) {
        UNROLL for (int cut = 0; cut < CUTS; cut++)
            add_cut(flash, weights, cut), begin(first, CUTS + cut + 1);
        page = next_page, next_page = block.page(first + 2 * KEYS);
    }

    // Shared memory is free already.
    DEVICE void end() const {}
};
