// Dense attention for a chunk of a prompt. A block takes 128 queries of one KV head, 16 to a warp, and walks the cache
// a page at a time. A page comes as CUTS tiles of keys, cut by cell, and then CUTS tiles of values, cut by column.
// While the warps multiply one tile, the next is loaded to registers; it is then unpacked into shared memory.
//
// As flash.cuh; CUTS. Shared memory: (128 + 2 · PARTS · 64 / CUTS) · HEAD f16 values.
#include "flash.cuh"

constexpr int PARTS = Keys::PARTS; // a tile has its rows once for each
constexpr int THREADS = 256, QUERIES = 128, SLICES = HEAD / 32;

struct Args {
    Segment segment;
    Pages pages;
    const f16* queries;
    Results results;
    float scale; // times log2(e)
};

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
            *reinterpret_cast<uint4*>(to) = {x.pairs[0], x.pairs[1], x.pairs[2], x.pairs[3]};
        }
    }
};

using KeyTile = Tile<Keys, KEYS / CUTS, HEAD>;
using ValueTile = Tile<Values, KEYS, HEAD / CUTS>;

// One of this thread's fragments of queries.
DEVICE Packed<half2, 4>& query_fragment(int index) {
    return reinterpret_cast<Packed<half2, 4>*>(shared_memory())[(warp_id() * 2 * SLICES + index) * 32 + lane_id()];
}

DEVICE void score(Scores& scores, int cut) {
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

DEVICE void add_values(Flash<HEAD>& flash, const Weights& weights, int cut) {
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

KERNEL(THREADS, HEAD * PARTS == 64 ? 2 : 1) attention_prompt(const Args args) {
    const Segment& segment = args.segment;
    // The blocks with the most keys start first.
    const int kv_head = blockIdx.x, first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;
    const int last_query = least(first_query + QUERIES, segment.rows * SHARING) - 1;
    const int warp_query = first_query + 16 * warp_id();
    const auto position_of = [&](int query) { return segment.position + least(query, last_query) / SHARING; };
    const auto index_of = [&](int query) { return query_index(segment, kv_head, least(query, last_query)); };
    const int last = position_of(last_query);

    // The tiles of a page are its stages. Those beyond them are the next page's, or any after the last.
    KeyTile keys;
    ValueTile values;
    int first = 0;
    u8 *page = args.pages.page(segment.slot, 0), *next_page = args.pages.page(segment.slot, least(KEYS, last) / KEYS);
    const auto fetch = [&](int stage) {
        const bool later = stage >= 2 * CUTS;
        const int last_cell = most(last - first - later * KEYS, 0), cut = stage % CUTS;
        if (stage / CUTS % 2)
            values.fetch(value_head(args.pages, later ? next_page : page, kv_head), 0, last_cell, cut * HEAD / CUTS);
        else
            keys.fetch(key_head(args.pages, later ? next_page : page, kv_head), cut * KEYS / CUTS, last_cell, 0);
    };
    const auto begin = [&](int stage) {
        stage / CUTS % 2 ? values.store(stage) : keys.store(stage);
        fetch(stage + 1);
        __syncthreads();
    };
    fetch(0);
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        const auto query = [&](int r) { return args.queries + u64(index_of(warp_query + 8 * r + quad_id())) * HEAD; };
        load_query_slice(query_fragment(2 * slice).items, query_fragment(2 * slice + 1).items, query(0), query(1),
                         32 * slice);
    }
    begin(0);

    Flash<HEAD> flash;
    Earlier earlier;
    const auto place_of = [&](int r) {
        const int query = warp_query + 8 * r + quad_id();
        return query <= last_query ? args.results.out.values + u64(index_of(query)) * HEAD : nullptr;
    };
    NO_UNROLL for (; first <= last; first += KEYS) {
        Scores scores = {};
        UNROLL for (int cut = 0; cut < CUTS; cut++)
            score(scores, cut), begin(cut + 1);
        UNROLL for (int r = 0; r < 2; r++) {
            if (first + KEYS - 1 <= position_of(warp_query)) break;
            flash.hide(scores, r, first, {0, position_of(warp_query + 8 * r + quad_id())});
        }
        const Weights weights = flash.weigh(scores, args.scale);
        UNROLL for (int cut = 0; cut < CUTS; cut++)
            add_values(flash, weights, cut), begin(CUTS + cut + 1);
        page = next_page, next_page = args.pages.page(segment.slot, least(first + 2 * KEYS, last) / KEYS);
        if (first + KEYS <= last && earlier.takes_piece_before(false, first + KEYS))
            earlier.take<false>(flash, place_of);
    }
    if (earlier.waits) earlier.take<true>(flash, place_of);

    Partial* wholes = reinterpret_cast<Partial*>(shared_memory()) + 8 * warp_id();
    const auto gates_of = [&](int query) {
        return args.results.gates<HEAD>(index_of(query) / HEADS, index_of(query) % HEADS, 0);
    };
    Gates<HEAD> next = gates_of(warp_query);
    UNROLL for (int r = 0; r < 2; r++) {
        sync_warp();
        flash.store(r, wholes[quad_id()], 0);
        sync_warp();
        NO_UNROLL for (int i = 0, query = warp_query + 8 * r; i < 8 && query <= last_query; i++, query++) {
            const Gates<HEAD> gates = next;
            next = gates_of(query + 1);
            args.results.finish(wholes[i].sums, wholes[i].largest, wholes[i].mass, gates, index_of(query) / HEADS,
                                index_of(query) % HEADS, 0, position_of(query));
        }
    }
}
