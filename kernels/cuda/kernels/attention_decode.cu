// Decode attention over one piece of one KV head, for 8 · EIGHTS queries of a segment.
//
// A block has a warp for each 64 columns of a head. For each page, the warps share out the keys to get the scores, pass
// those through shared memory, and share out the columns to sum the values. So every stored element goes from the cache
// to the registers of just one warp, and is unpacked once.
//
// As flash.cuh, with steps of a page; EIGHTS.
#include "flash.cuh"

constexpr int WARPS = HEAD / 64, THREADS = 32 * WARPS, QUERIES = 8 * EIGHTS;
constexpr int TILES = ceil_div(EIGHTS, 2), OWN = least(EIGHTS, 2);
constexpr int KEY_RUNS = PAGE_CELLS / 8 / WARPS; // runs of 8 keys for each warp
constexpr int SLICES = HEAD / 32;
constexpr int RESIDENT_THREADS = TILES * Keys::PARTS > 1 ? 256 : OWN > 1 ? 384 : 512;

struct Args {
    const Batch* batch;
    Pages pages;
    const f16* queries;
    Partials partials;
    float scale; // times log2(e)
};

KERNEL(THREADS, RESIDENT_THREADS / THREADS) attention_decode(const Args args) {
    __shared__ Packed<half2, 4> queries[TILES][2 * SLICES][32]; // as fragments
    __shared__ Packed<float, 4> scores[2][TILES][PAGE_CELLS / 8][32];
    release_next_kernel();
    const int kv_head = blockIdx.x % KV_HEADS, first_query = blockIdx.x / KV_HEADS * QUERIES;
    const Segment segment = args.batch->segments[blockIdx.z];
    const int last = segment.position + segment.rows - 1, query_count = segment.rows * SHARING;
    // The largest pieces start first.
    const int piece = piece_of(false, last) - int(blockIdx.y);
    if (piece < 0 || first_query >= query_count) return;
    const int first_page = first_entry_of(false, piece) / PAGE_CELLS;
    const int end_page = least(first_entry_of(false, piece + 1), last + PAGE_CELLS) / PAGE_CELLS;
    u8* page = args.pages.page(segment.slot, first_page);
    // A long cache fills the bus anyway, and then this only costs.
    if (last < SINGLES * PAGE_CELLS) {
        prefetch_range(key_head(args.pages, page, kv_head), Keys::HEAD_BYTES, threadIdx.x, THREADS);
        prefetch_range(value_head(args.pages, page, kv_head), Values::HEAD_BYTES, threadIdx.x, THREADS);
    }
    await_earlier_kernels();

    const auto query_of = [&](int tile, int r) { return first_query + 16 * tile + 8 * r + quad_id(); };
    for (int item = warp_id(); item < TILES * SLICES; item += WARPS) {
        const int tile = item / SLICES, slice = item % SLICES;
        const auto query = [&](int r) {
            return args.queries + query_index(segment, kv_head, least(query_of(tile, r), query_count - 1)) * HEAD;
        };
        load_query_slice(queries[tile][2 * slice][lane_id()].items, queries[tile][2 * slice + 1][lane_id()].items,
                         query(0), query(1), 32 * slice);
    }

    Flash<64, OWN> flash[TILES];
    const u32 value_column = 64 * warp_id() + 8 * quad_id();

    NO_UNROLL for (int index = first_page; index < end_page; index++) {
        // Cells beyond the last hold anything. The mask hides such keys, and such values are taken for zeros.
        const int last_cell = last - index * PAGE_CELLS;
        const u8 *keys = key_head(args.pages, page, kv_head), *values = value_head(args.pages, page, kv_head);
        if (index + 1 < end_page) page = args.pages.page(segment.slot, index + 1);
        typename Keys::Fetched k[KEY_RUNS][SLICES];
        const auto key = Keys::place(keys, 8 * KEY_RUNS * warp_id() + quad_id(), 8 * in_quad());
        UNROLL for (int i = 0; i < KEY_RUNS * SLICES; i++)
            k[i / SLICES][i % SLICES] = Keys::load(key.after(i / SLICES * 8, i % SLICES));
        if (index == first_page) __syncthreads();

        UNROLL for (int run = 0; run < KEY_RUNS; run++) {
            Packed<float, 4> dots[TILES] = {};
            UNROLL for (int item = 0; item < SLICES * Keys::PARTS; item++) {
                const int slice = item / Keys::PARTS;
                const Eight b = Keys::unpack(k[run][slice], 8 * in_quad(), item % Keys::PARTS);
                UNROLL for (int i = 0; i < 2 * TILES; i++) {
                    const Packed<half2, 4> a = queries[i / 2][2 * slice + i % 2][lane_id()];
                    mma_f16(dots[i / 2].items, a.items, b.pairs[i % 2 * 2], b.pairs[i % 2 * 2 + 1]);
                }
            }
            UNROLL for (int tile = 0; tile < TILES; tile++)
                scores[index % 2][tile][warp_id() * KEY_RUNS + run][lane_id()] = dots[tile];
        }
        // Thread t of a quad holds keys 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16.
        typename Values::Fetched v[4][4] = {};
        const auto value = Values::place(values, 2 * in_quad(), value_column);
        UNROLL for (int i = 0; i < 16; i++) {
            const int cell = 8 * (i / 2) + i % 2;
            if (cell <= last_cell - 2 * in_quad()) v[i / 4][i % 4] = Values::load(value.after(cell));
        }
        __syncthreads();

        Weights weights[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            Scores own;
            UNROLL for (int run = 0; run < 8; run++)
                own[run] = scores[index % 2][tile][run][lane_id()];
            UNROLL for (int r = 0; r < OWN; r++) {
                if (index * PAGE_CELLS + PAGE_CELLS - 1 <= segment.position) break;
                const int position = segment.position + least(query_of(tile, r), query_count - 1) / SHARING;
                flash[tile].hide(own, r, index * PAGE_CELLS, {0, position});
            }
            weights[tile] = flash[tile].weigh(own, args.scale);
        }
        // Product n takes column n of each quad's eight.
        float sums[TILES][8][4] = {};
        UNROLL for (int item = 0; item < 4 * Values::PARTS; item++) {
            const int step = item / Values::PARTS;
            Eight x[4];
            UNROLL for (int i = 0; i < 4; i++)
                x[i] = Values::unpack(v[step][i], value_column, item % Values::PARTS);
            UNROLL for (int n = 0; n < 8; n++) {
                const u32 selector = n % 2 ? 0x7632 : 0x5410;
                const half2 b0 = pick_bytes(x[0].pairs[n / 2], x[1].pairs[n / 2], selector);
                const half2 b1 = pick_bytes(x[2].pairs[n / 2], x[3].pairs[n / 2], selector);
                UNROLL for (int tile = 0; tile < TILES; tile++)
                    mma_f16(sums[tile][n], weights[tile].fragments[step], b0, b1);
            }
        }
        UNROLL for (int i = 0; i < 8 * TILES; i++)
            flash[i / 8].add(i % 8, sums[i / 8][i % 8], weights[i / 8]);
    }

    UNROLL for (int i = 0; i < EIGHTS; i++) {
        const int r = i % 2, query = query_of(i / 2, r);
        if (query >= query_count) continue;
        const auto& own = flash[i / 2];
        Partial& partial = args.partials.at(query_index(segment, kv_head, query), false, piece);
        float x[16];
        UNROLL for (int at = 0; at < 16; at++)
            x[at] = own.sums[at % 8][2 * r + at / 8];
        store_values(partial.sums + 64 * warp_id() + 16 * in_quad(), x);
        if (warp_id() == 0 && in_quad() == 0) partial.largest = own.largest[r], partial.mass = own.mass[r];
    }
}
