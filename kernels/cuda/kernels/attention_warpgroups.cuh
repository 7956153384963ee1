// The products of attention_prompt.cu on Hopper, whose tensor cores read shared memory once for four warps. Two such
// warpgroups take 64 queries each, at their own pace, and a third unpacks the cache for them.
//
// As attention_block.cuh. Shared memory: (128 + 4 · 64) · HEAD f16 values.
#pragma once
#include "attention_block.cuh"
#include "warpgroup.cuh"

constexpr int MULTIPLIERS = 2 * WARPGROUP, THREADS = MULTIPLIERS + WARPGROUP, RESIDENT = 1, SIXTEENS = HEAD / 16;

// Of a thread. Together they are the 168 that each starts with.
constexpr int MULTIPLYING_REGISTERS = 208, UNPACKING_REGISTERS = 88;

// Of queries or keys. Decode's products take the first four of each eight columns together, and then the others. So
// here those make up the two halves of a row.
template <int TILE_ROWS> DEVICE void store_sixteen(u8* tile, u32 row, u32 index, const Eight& a, const Eight& b) {
    UNROLL for (int h = 0; h < 2; h++) {
        const Eight fours = {{a.pairs[2 * h], a.pairs[2 * h + 1], b.pairs[2 * h], b.pairs[2 * h + 1]}};
        fours.store(swizzled<TILE_ROWS>(tile, row, SIXTEENS * h + index));
    }
}

// Where the keys or the values of a page pass through shared memory. Each have two tiles, for pages in turn.
template <bool OF_VALUES> struct Stage {
    u32 page;

    DEVICE u8* tile() const { return shared_memory() + 2 * HEAD * (QUERIES + (2 * OF_VALUES + page % 2) * KEYS); }
    DEVICE Barrier& barrier(bool of_filling) const {
        __shared__ Barrier all[2][2];
        return all[of_filling][page % 2];
    }

    DEVICE void prepare() const { barrier(true).expect(WARPGROUP), barrier(false).expect(MULTIPLIERS); }
    DEVICE void await_empty() const { barrier(false).await(int(page / 2) - 1); }
    DEVICE void filled() const { publish_shared(), barrier(true).arrive(); }
    DEVICE void await_full() const { barrier(true).await(page / 2); }
    DEVICE void emptied() const { barrier(false).arrive(); }
};

// An unpacking thread's share of a tile.
template <class Encoding, bool OF_VALUES> struct Share {
    static constexpr int LOAD_ROWS = WARPGROUP / SIXTEENS, LOADS = KEYS / LOAD_ROWS;
    typename Encoding::Fetched fetched[LOADS][2] = {};

    static DEVICE u32 row() { return threadIdx.x % WARPGROUP / SIXTEENS; }
    static DEVICE u32 index() { return threadIdx.x % SIXTEENS; }
    static DEVICE u32 chunk(int h) { return OF_VALUES ? SIXTEENS * h + index() : 2 * index() + h; }

    // Cells beyond the last are taken for zeros.
    DEVICE Share(const u8* head, int last_cell) {
        UNROLL for (int i = 0; i < 2 * LOADS; i++) {
            const int cell = i / 2 * LOAD_ROWS;
            const auto place = Encoding::place(head, row(), 8 * chunk(i % 2)).after(cell);
            if (cell <= last_cell - int(row())) fetched[i / 2][i % 2] = Encoding::load(place);
        }
    }

    DEVICE void store(Stage<OF_VALUES> stage) const {
        stage.await_empty();
        UNROLL for (int i = 0; i < LOADS; i++) {
            const auto eight = [&](int h) { return Encoding::unpack(fetched[i][h], 8 * chunk(h), 0); };
            u8* rows = stage.tile() + i * LOAD_ROWS * 128;
            if (!OF_VALUES) store_sixteen<KEYS>(rows, row(), index(), eight(0), eight(1));
            UNROLL for (int h = 0; OF_VALUES && h < 2; h++)
                eight(h).store(swizzled<KEYS>(rows, row(), chunk(h)));
        }
        stage.filled();
    }
};

DEVICE void unpack_pages(const Block& block) {
    u8* next = block.page(0);
    NO_UNROLL for (int first = 0; first <= block.last; first += KEYS) {
        u8* page = next;
        next = block.page(first + KEYS);
        // The mask hides the keys beyond the last, whatever they hold.
        Share<Keys, false>(key_head(block.pages, page, block.kv_head), KEYS).store({u32(first) / KEYS});
        Share<Values, true>(value_head(block.pages, page, block.kv_head), block.last - first)
            .store({u32(first) / KEYS});
    }
}

struct Products {
    u32 first_query; // of the warpgroup, within the block

    template <class Work> static DEVICE void run(const Block& block, Work work) {
        // The shuffle tells the assembler that a warp agrees on it.
        const u32 warpgroup = shuffle(threadIdx.x / WARPGROUP, 0);
        if (threadIdx.x < 2) Stage<false>{threadIdx.x}.prepare(), Stage<true>{threadIdx.x}.prepare();
        __syncthreads();
        if (warpgroup == MULTIPLIERS / WARPGROUP) {
            lower_registers<UNPACKING_REGISTERS>();
            unpack_pages(block);
        } else {
            raise_registers<MULTIPLYING_REGISTERS>();
            UNROLL for (int i = 0; i < SIXTEENS / 2; i++) {
                const u32 item = 32 * i + lane_id(), row = item / SIXTEENS, index = item % SIXTEENS;
                const Eight* from = reinterpret_cast<const Eight*>(block.own_query(row)) + 2 * index;
                store_sixteen<QUERIES>(shared_memory(), 16 * warp_id() + row, index, from[0], from[1]);
            }
            publish_shared();
            sync_first<MULTIPLIERS>();
            Products products = {64 * warpgroup};
            work(products);
        }
    }

    DEVICE void score(u32 first, Scores& scores) const {
        const Stage<false> stage = {first / KEYS};
        const auto queries = Operand<QUERIES>::of(shared_memory() + first_query * 128);
        const auto keys = Operand<KEYS>::of(stage.tile());
        float dots[KEYS / 8][4];
        stage.await_full();
        begin_products();
        UNROLL for (int i = 0; i < SIXTEENS; i++) {
            const int chunk = i % 2 * SIXTEENS + i / 2 * 2;
            start_product(dots, queries.at(0, chunk), keys.at(0, chunk), i > 0);
        }
        commit_products();
        wait_products<0>(dots);
        stage.emptied();
        UNROLL for (int i = 0; i < KEYS / 2; i++)
            scores[i / 4].items[i % 4] = dots[i / 4][i % 4];
    }

    // While one slice of 32 columns is multiplied, the last is added to the sums.
    DEVICE void add_values(u32 first, Flash<HEAD>& flash, const Weights& weights) const {
        const Stage<true> stage = {first / KEYS};
        const auto values = Operand<KEYS>::of(stage.tile());
        float steps[2][4][4];
        const auto start = [&](int slice) {
            begin_products();
            UNROLL for (int i = 0; i < KEYS / 16; i++)
                start_product(steps[slice % 2], weights.fragments[i], values.at(16 * i, 4 * slice), i > 0);
            commit_products();
        };
        stage.await_full();
        start(0);
        UNROLL for (int slice = 0; slice < HEAD / 32; slice++) {
            if (slice + 1 < HEAD / 32)
                start(slice + 1), wait_products<1>(steps[slice % 2]);
            else
                wait_products<0>(steps[slice % 2]), stage.emptied();
            UNROLL for (int n = 0; n < 4; n++)
                flash.add(4 * slice + n, steps[slice % 2][n], weights);
        }
    }

    // Waits until shared memory is free.
    DEVICE void end() const { sync_first<MULTIPLIERS>(); }
};
