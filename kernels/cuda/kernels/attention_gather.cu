// Flash attention over any mask, and for heads of any width. It reads only the cells that are seen.
//
// A block takes 16 · TILES queries of one KV head, which are of one row if there is a selection. In a prompt it walks
// all that they see, and in decode one piece. Each step gathers KEYS cells into shared memory as f16, a few threads to
// a cell, while the last are multiplied. Steps start at multiples of KEYS, so a row's result does not depend on the
// batch. SPLIT warps share the columns of each 16 queries, which stay in their registers, and add up their scores
// through shared memory.
//
// As mask.cuh; DECODE; TILES; SPLIT; KEYS. Shared memory: two tiles and the scores, or in the end 8 · TILES partials.
#include "mask.cuh"

constexpr int WARPS = TILES * SPLIT, THREADS = 32 * WARPS, QUERIES = 16 * TILES;
constexpr int COLUMNS = HEAD / SPLIT, SLICES = COLUMNS / 32, RUNS = KEYS / 8;
constexpr int LANES = THREADS / KEYS, LOADS = HEAD / 8 / LANES; // for one cell
constexpr int PARTS = Keys::PARTS;                              // a tile has KEYS rows for each
constexpr int ROW_BYTES = 2 * HEAD + 16, TILE_BYTES = PARTS * KEYS * ROW_BYTES;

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
};

template <class Encoding> struct TileLoad {
    typename Encoding::Fetched fetched[LOADS];

    static DEVICE u32 column(int i) { return 8 * (i * LANES + threadIdx.x % LANES); }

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
            u8* to = row + i / LOADS * KEYS * ROW_BYTES + 2 * column(i % LOADS);
            *reinterpret_cast<uint4*>(to) = {x.pairs[0], x.pairs[1], x.pairs[2], x.pairs[3]};
        }
    }
};

// A warp's 16 queries and its columns of their sums. A thread has two of the queries, r = 0 and 1.
struct Flash {
    half2 queries[2 * SLICES][4];
    float sums[COLUMNS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};

    static DEVICE int first_column() { return warp_id() % SPLIT * COLUMNS; }

    // Thread t of a quad holds columns 8t to 8t + 7 of each slice of 32, in queries and keys alike.
    DEVICE void load_query(int r, const f16* query) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            const uint4 x = *reinterpret_cast<const uint4*>(query + first_column() + 32 * slice + 8 * in_quad());
            queries[2 * slice][r] = x.x, queries[2 * slice][2 + r] = x.y;
            queries[2 * slice + 1][r] = x.z, queries[2 * slice + 1][2 + r] = x.w;
        }
    }

    DEVICE void score(Packed<float, 4> (&scores)[RUNS], const u8* tile) const {
        const u8* from = tile + row_at(quad_id()) + 2 * (first_column() + 8 * in_quad());
        UNROLL for (int item = 0; item < SLICES * PARTS * RUNS; item++) {
            const int slice = item / (PARTS * RUNS), run = item % (PARTS * RUNS);
            const uint4 b = *reinterpret_cast<const uint4*>(from + 8 * run * ROW_BYTES + 64 * slice);
            mma_f16(scores[run % RUNS].items, queries[2 * slice], b.x, b.y);
            mma_f16(scores[run % RUNS].items, queries[2 * slice + 1], b.z, b.w);
        }
    }

    DEVICE void weigh(half2 (&weights)[RUNS / 2][4], const Packed<float, 4> (&scores)[RUNS], float scale) {
        float fade[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float top = negative_infinity();
            UNROLL for (int i = 0; i < 2 * RUNS; i++)
                top = fmaxf(top, scores[i / 2].items[2 * r + i % 2]);
            top = fmaxf(largest[r], lanes_max<4>(top) * scale);
            fade[r] = fast_exp2(largest[r] - top);
            largest[r] = top;
            mass[r] *= fade[r];
            UNROLL for (int run = 0; run < RUNS; run++) {
                const float p0 = fast_exp2(fmaf(scores[run].items[2 * r], scale, -top));
                const float p1 = fast_exp2(fmaf(scores[run].items[2 * r + 1], scale, -top));
                mass[r] += p0 + p1;
                weights[run / 2][run % 2 * 2 + r] = make_half2(p0, p1);
            }
        }
        if (warp_any(fade[0] != 1 || fade[1] != 1)) {
            UNROLL for (int i = 0; i < COLUMNS / 2; i++)
                sums[i / 4][i % 4] *= fade[i % 4 / 2];
        }
    }

    DEVICE void add(const half2 (&weights)[RUNS / 2][4], const u8* tile) {
        const u8* from = tile + row_at(lane_id() % 16) + 2 * first_column() + lane_id() / 16 * 16;
        UNROLL for (int step = 0; step < PARTS * RUNS / 2; step++) {
            UNROLL for (int n = 0; n < COLUMNS / 8; n += 2) {
                half2 b[4];
                load_matrices_transposed(b, from + 16 * step * ROW_BYTES + 16 * n);
                mma_f16(sums[n], weights[step % (RUNS / 2)], b[0], b[1]);
                mma_f16(sums[n + 1], weights[step % (RUNS / 2)], b[2], b[3]);
            }
        }
    }

    // A whole warp calls it, and the lanes without a place store nothing.
    DEVICE void store(int r, Partial* to) const {
        const float total = lanes_sum<4>(mass[r]);
        if (!to) return;
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
            const float x[2] = {sums[n][2 * r], sums[n][2 * r + 1]};
            store_values(to->sums + first_column() + 8 * n + 2 * in_quad(), x);
        }
        if (first_column() == 0 && in_quad() == 0) to->largest = largest[r], to->mass = total;
    }
};

// Gives each of the warps that share some queries the sum of their scores, added in the same order.
DEVICE void exchange(Packed<float, 4> (&scores)[RUNS]) {
    const auto all = reinterpret_cast<Packed<float, 4>(*)[RUNS][32]>(shared_memory() + 2 * TILE_BYTES);
    UNROLL for (int run = 0; run < RUNS; run++)
        all[warp_id()][run][lane_id()] = scores[run], scores[run] = {};
    __syncthreads();
    UNROLL for (int item = 0; item < SPLIT * RUNS; item++) {
        const Packed<float, 4> part = all[warp_id() / SPLIT * SPLIT + item / RUNS][item % RUNS][lane_id()];
        UNROLL for (int i = 0; i < 4; i++)
            scores[item % RUNS].items[i] += part.items[i];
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
    const auto seen_by_any = [&](bool pooled) {
        return Range{seen(pooled, earliest).first, seen(pooled, latest).last};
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
    TileLoad<Keys> first_load;
    first_load.start(key_tile(0), walk.key(0, place));
    Flash flash;
    UNROLL for (int r = 0; r < 2; r++) {
        flash.load_query(r, args.queries + u64(query_index(segment, kv_head, least(query_of(r), last_query))) * HEAD);
    }
    first_load.finish(key_tile(0));
    __syncthreads();

    NO_UNROLL for (int step = 0; step < walk.steps(); step++) {
        constexpr bool EARLY = !HAS_VALUES && Keys::IS_F16; // such a load needs neither this tile nor registers
        const bool more = step + 1 < walk.steps(), pooled = walk.is_pooled(step);
        u8* values = HAS_VALUES ? shared_memory() + TILE_BYTES : key_tile(step);
        TileLoad<Keys> key_load;
        TileLoad<Values> value_load;
        if (HAS_VALUES) value_load.start(values, walk.value(step, place));
        const auto look_ahead = [&] {
            if (more) key_load.start(key_tile(step + 1), walk.key(step + 1, next));
            place = next, next = walk.place(step + 2, picked), picked = walk.pick(step + 3);
        };
        if (EARLY) look_ahead();
        Packed<float, 4> scores[RUNS] = {};
        flash.score(scores, key_tile(step));
        if (HAS_VALUES) value_load.finish(values);
        if (SPLIT > 1)
            exchange(scores);
        else if (HAS_VALUES)
            __syncthreads();
        if (!EARLY) look_ahead();

        const int first = walk.first_entry(step);
        if (first < seen(pooled, latest).first || first + KEYS - 1 > seen(pooled, earliest).last) {
            UNROLL for (int r = 0; r < 2; r++) {
                const Range range = seen(pooled, position_of(query_of(r)));
                UNROLL for (int i = 0; i < 2 * RUNS; i++) {
                    const int entry = first + 8 * (i / 2) + 2 * in_quad() + i % 2;
                    if (entry < range.first || entry > range.last)
                        scores[i / 2].items[2 * r + i % 2] = negative_infinity();
                }
            }
        }
        half2 weights[RUNS / 2][4];
        flash.weigh(weights, scores, args.scale);
        flash.add(weights, values);
        if (more) key_load.finish(key_tile(step + 1));
        __syncthreads();
    }

    UNROLL for (int r = 0; r < 2; r++) {
        if (DECODE) {
            const Range range = seen(piece_is_pooled, position_of(query_of(r)));
            const int index = piece - piece_of(piece_is_pooled, range.first);
            const bool real = query_of(r) <= last_query && index >= 0 && index < count_pieces(piece_is_pooled, range);
            const int query = query_index(segment, kv_head, query_of(r));
            flash.store(r, real ? &args.partials.at(query, piece_is_pooled, index) : nullptr);
            continue;
        }
        Partial* wholes = reinterpret_cast<Partial*>(shared_memory());
        flash.store(r, wholes + warp_id() / SPLIT * 8 + quad_id());
        __syncthreads();
        NO_UNROLL for (int item = warp_id(); item < 8 * TILES; item += WARPS) {
            const int query = first_query + item / 8 * 16 + 8 * r + item % 8;
            if (query > last_query) break;
            const int index = query_index(segment, kv_head, query);
            args.results.finish(wholes[item], index / HEADS, index % HEADS, position_of(query));
        }
        if (r == 0) __syncthreads();
    }
}
