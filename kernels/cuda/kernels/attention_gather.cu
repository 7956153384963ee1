// Flash attention over any mask, and for heads of any width. It reads only the cells that are seen.
//
// A block takes 16 · TILES queries of one KV head, which are of one row if there is a selection. In a prompt it walks
// all that they see, and in decode one piece. Each step gathers KEYS cells into shared memory as f16, a few threads to
// a cell, while the last are multiplied. SPLIT warps share the columns of each 16 queries, which stay in their
// registers, and add up their scores through shared memory.
//
// As flash.cuh; DECODE; TILES; SPLIT; MAY_WAIT: a prompt may reach pieces of several steps.
// Shared memory: two tiles and the scores, or in the end 8 · TILES partials.
#include "flash.cuh"

constexpr int WARPS = TILES * SPLIT, THREADS = 32 * WARPS, QUERIES = 16 * TILES;
constexpr int COLUMNS = HEAD / SPLIT, SLICES = COLUMNS / 32, RUNS = KEYS / 8;
constexpr int LANES = THREADS / KEYS; // for one cell
constexpr int PARTS = Keys::PARTS;    // a tile has KEYS rows for each
constexpr int ROW_BYTES = 2 * QUERY_WIDTH + 16, TILE_BYTES = PARTS * KEYS * ROW_BYTES;

using PooledCells = Pooled<most(POOL, 1)>;

struct Args {
    Rows rows;
    Storage pages;
    Pages pooled;
    const float* selection;
    const f16* queries;
    Partials partials;
    Results results;
    float scale; // times log2(e)
    int horizon; // in a prompt, a window with nothing pooled beside it reaches at least to this position
};

// Where a cell lies in a tile. Eight cells start in different banks, and neighbours half of the banks apart.
DEVICE int row_at(u32 cell) { return (cell / 8 * 8 + cell % 2 * 4 + cell % 8 / 2) * ROW_BYTES; }

// The cell that a thread helps to load.
struct Place {
    const u8* page;
    int cell;
};

// One head of it.
struct Source {
    const u8* head;
    int cell;
    int cells;
};

// The steps of a block: those in its own cache, and then those in the pooled one.
struct Walk {
    const Args& args;
    int slot, kv_head;
    int position;           // of the last query
    const float* selection; // of its row
    Range own, pooled;

    static DEVICE int steps_in(Range range) { return range.last < 0 ? 0 : range.last / KEYS - range.first / KEYS + 1; }
    DEVICE int steps() const { return steps_in(own) + steps_in(pooled); }
    DEVICE bool is_pooled(int step) const { return POOL && step >= steps_in(own); }
    DEVICE int first_entry(int step) const {
        return KEYS * (is_pooled(step) ? pooled.first / KEYS + step - steps_in(own) : own.first / KEYS + step);
    }

    // Cells outside the range hold anything. Their place is taken by the nearest, which the mask then hides.
    DEVICE int entry(int step) const {
        const Range range = is_pooled(step) ? pooled : own;
        return most(range.first, least<int>(first_entry(step) + threadIdx.x / LANES, range.last));
    }

    // Finding a cell takes two loads, of the selection and of the page's address. Each is begun a step before its use.
    // The first is made even where it is not used, as a branch would wait for the second.
    DEVICE float pick(int step) const {
        return SELECTED ? selection[least(entry(step) / most(BLOCK, 1), SELECTED - 1)] : 0;
    }

    DEVICE Place place(int step, float picked) const {
        if (step >= steps()) return {};
        int cell = entry(step);
        if (is_pooled(step)) {
            if (SELECTED) cell = int(picked);
            return {args.pooled.page(slot, PooledCells::page(cell)), PooledCells::place(cell)};
        }
        if (BLOCK) {
            constexpr int SIZE = most(BLOCK, 1);
            cell =
                (cell / SIZE < seen_groups(position, SIZE) ? int(picked) : (position + 1) / SIZE) * SIZE + cell % SIZE;
        }
        return {args.pages.page(slot, cell / PAGE_CELLS), cell % PAGE_CELLS};
    }

    template <class Encoding, int SIDE> DEVICE Source source(int step, Place place) const {
        const int cells = is_pooled(step) ? PooledCells::CELLS : PAGE_CELLS;
        const int offset = is_pooled(step) ? args.pooled.offsets[SIDE] : args.pages.offsets[SIDE];
        return {place.page + offset + kv_head * Encoding::head_bytes(cells), place.cell, cells};
    }
    DEVICE Source key(int step, Place place) const { return source<Keys, 0>(step, place); }
    DEVICE Source value(int step, Place place) const { return source<Values, 1>(step, place); }
    DEVICE Source rotary_key(int step, Place place) const { return source<RotaryKeys, 1>(step, place); }
};

template <class Encoding, int WIDTH = HEAD> struct TileLoad {
    static constexpr int LOADS = ceil_div(WIDTH / 8, LANES);
    typename Encoding::Fetched fetched[LOADS];

    // Where there are more threads than loads, several make the same.
    static DEVICE u32 column(int i) { return 8 * (i * LANES + threadIdx.x % least(LANES, WIDTH / 8)); }

    static DEVICE void prefetch(Source from) {
        prefetch_range(from.head + from.cell * Encoding::CELL_BYTES, Encoding::CELL_BYTES, threadIdx.x % LANES, LANES);
    }

    DEVICE void start(u8* tile, Source from) {
        u8* to = tile + row_at(threadIdx.x / LANES) + 2 * column(0);
        const u8* halves = from.head + (from.cell * Encoding::CELL_BYTES + 2 * column(0));
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (Encoding::IS_F16)
                copy_async(to + 16 * LANES * i, halves + 16 * LANES * i);
            else
                fetched[i] = Encoding::fetch(from.head, from.cell, column(i), from.cells);
        }
        if (Encoding::IS_F16) commit_copies();
    }

    DEVICE void finish(u8* tile) const {
        if (Encoding::IS_F16) return wait_copies<0>();
        u8* row = tile + row_at(threadIdx.x / LANES);
        UNROLL for (int i = 0; i < PARTS * LOADS; i++) {
            const Eight x = Encoding::unpack(fetched[i % LOADS], column(i % LOADS), i / LOADS);
            x.store(row + i / LOADS * KEYS * ROW_BYTES + 2 * column(i % LOADS));
        }
    }
};

// Any rotary key follows the key in its row of the tile.
struct KeyLoad {
    TileLoad<Keys> key;
    TileLoad<RotaryKeys, 64> rotary;

    DEVICE void start(u8* tile, const Walk& walk, int step, Place place) {
        key.start(tile, walk.key(step, place));
        if (ROTARY) rotary.start(tile + 2 * HEAD, walk.rotary_key(step, place));
    }

    DEVICE void finish(u8* tile) const {
        key.finish(tile);
        if (ROTARY) rotary.finish(tile + 2 * HEAD);
    }
};

// A score is the sum of the dots of four quarters of a head, or of two halves of the narrowest, whatever SPLIT is. Each
// dot ends with a quarter of any rotary part.
constexpr int OWN_DOTS = least(HEAD / 32, 4) / SPLIT;

// The first of a thread's four columns of that.
DEVICE int rotary_column(int dot) { return HEAD + 16 * (warp_id() % SPLIT * OWN_DOTS + dot) + 4 * in_quad(); }

template <int N> DEVICE Packed<float, 4> add_dots(const Packed<float, 4> (&dots)[N]) {
    Packed<float, 4> sum = dots[0];
    UNROLL for (int i = 0; i < 4; i++) {
        if constexpr (N > 1) sum.items[i] += dots[1].items[i];
        if constexpr (N > 2) sum.items[i] += dots[2].items[i] + dots[3].items[i];
    }
    return sum;
}

DEVICE int first_column() { return warp_id() % SPLIT * COLUMNS; }

DEVICE void score(Scores& scores, const half2 (&queries)[2 * SLICES][4], const half2 (&rotary)[OWN_DOTS][4],
                  const u8* tile) {
    const u8* from = tile + row_at(quad_id()) + 2 * (first_column() + 8 * in_quad());
    UNROLL for (int run = 0; run < RUNS; run++) {
        Packed<float, 4> dots[OWN_DOTS] = {};
        UNROLL for (int item = 0; item < SLICES * PARTS; item++) {
            const int dot = item % OWN_DOTS, part = item / OWN_DOTS % PARTS;
            const int slice = dot * SLICES / OWN_DOTS + item / OWN_DOTS / PARTS;
            const uint4 b = *reinterpret_cast<const uint4*>(from + (part * KEYS + 8 * run) * ROW_BYTES + 64 * slice);
            mma_f16(dots[dot].items, queries[2 * slice], b.x, b.y);
            mma_f16(dots[dot].items, queries[2 * slice + 1], b.z, b.w);
        }
        UNROLL for (int item = 0; ROTARY && item < OWN_DOTS * PARTS; item++) {
            const int dot = item % OWN_DOTS, cell = item / OWN_DOTS * KEYS + 8 * run;
            const uint2 b =
                *reinterpret_cast<const uint2*>(tile + row_at(quad_id()) + cell * ROW_BYTES + 2 * rotary_column(dot));
            mma_f16(dots[dot].items, rotary[dot], b.x, b.y);
        }
        scores[run] = add_dots(dots);
    }
}

// Gives each of the warps that share some queries the sum of their scores.
DEVICE void exchange(Scores& scores) {
    const auto all = reinterpret_cast<Packed<float, 4>(*)[RUNS][32]>(shared_memory() + 2 * TILE_BYTES);
    UNROLL for (int run = 0; run < RUNS; run++)
        all[warp_id()][run][lane_id()] = scores[run];
    __syncthreads();
    UNROLL for (int run = 0; run < RUNS; run++) {
        Packed<float, 4> dots[SPLIT];
        UNROLL for (int i = 0; i < SPLIT; i++)
            dots[i] = all[warp_id() / SPLIT * SPLIT + i][run][lane_id()];
        scores[run] = add_dots(dots);
    }
}

DEVICE void add_values(Flash<COLUMNS>& flash, const Weights& weights, const u8* tile) {
    const u8* from = tile + row_at(lane_id() % 16) + 2 * first_column() + lane_id() / 16 * 16;
    UNROLL for (int n = 0; n < COLUMNS / 8; n += 2) {
        float step[2][4] = {};
        UNROLL for (int sixteen = 0; sixteen < PARTS * KEYS / 16; sixteen++) {
            half2 b[4];
            load_matrices_transposed(b, from + 16 * sixteen * ROW_BYTES + 16 * n);
            mma_f16(step[0], weights.fragments[sixteen % (KEYS / 16)], b[0], b[1]);
            mma_f16(step[1], weights.fragments[sixteen % (KEYS / 16)], b[2], b[3]);
        }
        flash.add(n, step[0], weights), flash.add(n + 1, step[1], weights);
    }
}

KERNEL(THREADS, WARPS > 4 || COLUMNS * PARTS > 64 ? 1 : Keys::IS_F16 ? 4 : 3) attention_gather(const Args args) {
    constexpr int UNITS_IN_ROW = ceil_div(SHARING, QUERIES);
    release_next_kernel();
    const Segment segment = DECODE ? args.rows.batch->segments[blockIdx.z] : args.rows.chunk;
    // The blocks with the most keys start first.
    const int kv_head = blockIdx.x % KV_HEADS, unit = (gridDim.x - 1 - blockIdx.x) / KV_HEADS;
    const int first_query = SELECTED ? unit / UNITS_IN_ROW * SHARING + unit % UNITS_IN_ROW * QUERIES : unit * QUERIES;
    if (first_query >= segment.rows * SHARING) return;
    const int end_row = SELECTED ? unit / UNITS_IN_ROW + 1 : segment.rows;
    const int last_query = least(first_query + QUERIES, end_row * SHARING) - 1;
    const auto position_of = [&](int query) { return segment.position + least(query, last_query) / SHARING; };
    const int earliest = position_of(first_query), latest = position_of(last_query);
    const auto sees = [&](bool pooled, int position) {
        const Range range = seen(pooled, position);
        return WINDOW && !POOL && !DECODE ? Range{range.first, most(range.last, args.horizon)} : range;
    };
    const auto seen_by_any = [&](bool pooled) {
        return Range{sees(pooled, earliest).first, sees(pooled, latest).last};
    };
    const float* selection = args.selection + u64(segment.first_row + end_row - 1) * stride_of(SELECTED);
    Walk walk = {args, segment.slot, kv_head, latest, selection, seen_by_any(false), seen_by_any(true)};

    const bool piece_is_pooled = POOL && blockIdx.y >= args.partials.own;
    int piece = blockIdx.y - piece_is_pooled * args.partials.own;
    if (DECODE) {
        const Range all = seen_by_any(piece_is_pooled), none = {0, -1};
        if (piece >= count_pieces(piece_is_pooled, all)) return;
        piece += piece_of(piece_is_pooled, all.first);
        const Range part = {most(all.first, first_entry_of(piece_is_pooled, piece)),
                            least(all.last, first_entry_of(piece_is_pooled, piece + 1) - 1)};
        walk.own = piece_is_pooled ? none : part, walk.pooled = piece_is_pooled ? part : none;
    }
    if (SELECTED) await_earlier_kernels();
    Place place = walk.place(0, walk.pick(0)), next = walk.place(1, walk.pick(1));
    float picked = walk.pick(2);
    UNROLL for (int step = 0; step < 2; step++) {
        if (!DECODE || step >= walk.steps()) break;
        TileLoad<Keys>::prefetch(walk.key(step, step ? next : place));
        if (HAS_VALUES) TileLoad<Values>::prefetch(walk.value(step, step ? next : place));
    }
    if (!SELECTED) await_earlier_kernels();

    // Keys that serve as values stay for the whole step, so the next go to the other tile.
    const auto key_tile = [](int step) { return shared_memory() + (HAS_VALUES ? 0 : step % 2 * TILE_BYTES); };
    const auto query_of = [&](int r) { return first_query + warp_id() / SPLIT * 16 + 8 * r + quad_id(); };
    KeyLoad first_load;
    first_load.start(key_tile(0), walk, 0, place);
    const auto index_of = [&](int query) { return query_index(segment, kv_head, least(query, last_query)); };
    const auto query = [&](int r) { return args.queries + u64(index_of(query_of(r))) * QUERY_WIDTH; };
    half2 queries[2 * SLICES][4], rotary[OWN_DOTS][4];
    UNROLL for (int slice = 0; slice < SLICES; slice++)
        load_query_slice(queries[2 * slice], queries[2 * slice + 1], query(0), query(1), first_column() + 32 * slice);
    UNROLL for (int item = 0; ROTARY && item < 2 * OWN_DOTS; item++) {
        const uint2 four = *reinterpret_cast<const uint2*>(query(item % 2) + rotary_column(item / 2));
        rotary[item / 2][item % 2] = four.x, rotary[item / 2][2 + item % 2] = four.y;
    }
    Flash<COLUMNS> flash;
    Earlier earlier;
    const auto place_of = [&](int r) {
        float* place = args.results.out.values + u64(index_of(query_of(r))) * HEAD + first_column();
        return query_of(r) <= last_query ? place : nullptr;
    };
    first_load.finish(key_tile(0));
    __syncthreads();

    NO_UNROLL for (int step = 0; step < walk.steps(); step++) {
        constexpr bool EARLY = !HAS_VALUES && Keys::IS_F16; // such a load needs neither this tile nor registers
        const bool more = step + 1 < walk.steps(), pooled = walk.is_pooled(step);
        u8* values = HAS_VALUES ? shared_memory() + TILE_BYTES : key_tile(step);
        KeyLoad key_load;
        TileLoad<Values> value_load;
        if (HAS_VALUES) value_load.start(values, walk.value(step, place));
        const auto look_ahead = [&] {
            if (more) key_load.start(key_tile(step + 1), walk, step + 1, next);
            place = next, next = walk.place(step + 2, picked), picked = walk.pick(step + 3);
        };
        if (EARLY) look_ahead();
        Scores scores;
        score(scores, queries, rotary, key_tile(step));
        if (HAS_VALUES) value_load.finish(values);
        if (SPLIT > 1)
            exchange(scores);
        else if (HAS_VALUES)
            __syncthreads();
        if (!EARLY) look_ahead();

        const int first = walk.first_entry(step);
        if (first < sees(pooled, latest).first || first + KEYS - 1 > sees(pooled, earliest).last) {
            UNROLL for (int r = 0; r < 2; r++)
                flash.hide(scores, r, first, sees(pooled, position_of(query_of(r))));
        }
        add_values(flash, flash.weigh(scores, args.scale), values);
        if (more) key_load.finish(key_tile(step + 1));
        if (MAY_WAIT && more && earlier.takes_piece_before(walk.is_pooled(step + 1), walk.first_entry(step + 1)))
            earlier.take<false>(flash, place_of);
        __syncthreads();
    }
    if (MAY_WAIT && earlier.waits) earlier.take<true>(flash, place_of);

    UNROLL for (int r = 0; r < 2; r++) {
        if (DECODE) {
            const Range range = seen(piece_is_pooled, position_of(query_of(r)));
            const int index = piece - piece_of(piece_is_pooled, range.first);
            if (query_of(r) <= last_query && index >= 0 && index < count_pieces(piece_is_pooled, range))
                flash.store(r, args.partials.at(index_of(query_of(r)), piece_is_pooled, index), first_column());
            continue;
        }
        Partial* wholes = reinterpret_cast<Partial*>(shared_memory());
        flash.store(r, wholes[warp_id() / SPLIT * 8 + quad_id()], first_column());
        __syncthreads();
        NO_UNROLL for (int item = warp_id(); item < 8 * TILES; item += WARPS) {
            const int query = first_query + item / 8 * 16 + 8 * r + item % 8;
            if (query > last_query) break;
            const int row = index_of(query) / HEADS, head = index_of(query) % HEADS;
            Partial& whole = wholes[item];
            args.results.finish(whole.sums, whole.largest, whole.mass, args.results.gates<HEAD>(row, head, 0), row,
                                head, 0, position_of(query));
        }
        if (r == 0) __syncthreads();
    }
}
