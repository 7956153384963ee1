// Flash attention for a chunk of a prompt. A block takes 128 queries of one KV head, 16 to a warp, and walks the cache
// KEYS cells at a time. While the warps multiply one of the key and value tiles, the other is loaded to registers; it
// is then unpacked into shared memory. Tiles start at multiples of KEYS, so a row's result does not depend on the
// chunk.
//
// As attention.cuh; KEYS. Shared memory: (128 + 2 · PARTS · KEYS) · HEAD f16 values.
#include "attention.cuh"

constexpr int PARTS = Keys::PARTS; // a tile has KEYS rows for each
constexpr int THREADS = 256, QUERIES = 128;
constexpr int ROW_CHUNKS = HEAD / 8; // of 16 bytes
constexpr int LOADS = KEYS * ROW_CHUNKS / THREADS, LOAD_ROWS = THREADS / ROW_CHUNKS;

struct Args {
    Segment segment;
    Pages pages;
    const f16* queries;
    const f16* q;
    f16* out;
    float scale; // times log2(e)
};

// Chunks are shuffled within a row, so that the same chunk of eight rows lies in eight different banks.
DEVICE u8* chunk_at(u8* tile, int row, int chunk) { return tile + row * 2 * HEAD + (chunk ^ row % 8) * 16; }

template <class Encoding> struct TileLoad {
    typename Encoding::Fetched fetched[LOADS];

    // Cells beyond the last hold anything. Their place is taken by the last, which the mask then hides.
    DEVICE void fetch(const u8* head, int first, int last) {
        UNROLL for (int i = 0; i < LOADS; i++) {
            const int cell = least<int>(first + i * LOAD_ROWS + threadIdx.x / ROW_CHUNKS, last) % u32(PAGE_CELLS);
            fetched[i] = Encoding::fetch(head, cell, threadIdx.x % ROW_CHUNKS * 8);
        }
    }

    DEVICE void store(u8* tile) const {
        UNROLL for (int i = 0; i < PARTS * LOADS; i++) {
            const Eight x = Encoding::unpack(fetched[i % LOADS], threadIdx.x % ROW_CHUNKS * 8, i / LOADS);
            u8* to = chunk_at(tile, i * LOAD_ROWS + threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS);
            *reinterpret_cast<uint4*>(to) = {x.pairs[0], x.pairs[1], x.pairs[2], x.pairs[3]};
        }
    }
};

// Multiplies by the Hadamard matrix each 64 columns of one row of a fragment.
DEVICE void unrotate(float (&sums)[HEAD / 8][4], int r) {
    UNROLL for (int first = 0; first < HEAD / 8; first += 8) {
        float x[16];
        UNROLL for (int i = 0; i < 16; i++)
            x[i] = sums[first + i / 2][2 * r + i % 2];
        hadamard<4>(x); // the matrix treats all bits of an index alike, wherever they are held
        UNROLL for (int i = 0; i < 16; i++)
            sums[first + i / 2][2 * r + i % 2] = x[i];
    }
}

KERNEL(THREADS, HEAD * PARTS == 64 ? 2 : 1) attention_prompt(const Args args) {
    u8 *queries = shared_memory(), *keys = queries + QUERIES * 2 * HEAD, *values = keys + PARTS * KEYS * 2 * HEAD;
    const Segment& segment = args.segment;
    // The blocks with the most keys start first.
    const int kv_head = blockIdx.x, first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;
    const int last_query = least(first_query + QUERIES, segment.rows * SHARING) - 1;
    const int last = segment.position + last_query / SHARING;
    for (int item = threadIdx.x; item < QUERIES * ROW_CHUNKS; item += THREADS) {
        const int index = query_index(segment, kv_head, least(first_query + item / ROW_CHUNKS, last_query));
        copy_async(chunk_at(queries, item / ROW_CHUNKS, item % ROW_CHUNKS),
                   args.queries + u64(index) * HEAD + item % ROW_CHUNKS * 8);
    }
    commit_copies();
    u8* page = args.pages.page(segment.slot, 0);
    TileLoad<Keys> key_load;
    key_load.fetch(key_head(args.pages, page, kv_head), 0, last);
    key_load.store(keys);
    wait_copies<0>();
    __syncthreads();

    const int warp_query = first_query + 16 * warp_id(), lane = lane_id();
    float sums[HEAD / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    NO_UNROLL for (int first = 0; first <= last; first += KEYS) {
        TileLoad<Values> value_load;
        value_load.fetch(value_head(args.pages, page, kv_head), first, last);
        const int next = least(first + KEYS, last);
        page = args.pages.page(segment.slot, next / PAGE_CELLS);

        float scores[KEYS / 8][4] = {};
        UNROLL for (int step = 0; step < HEAD / 16; step++) {
            half2 a[4], b[4];
            load_matrices(a, chunk_at(queries, 16 * warp_id() + lane % 16, 2 * step + lane / 16));
            UNROLL for (int n = 0; n < PARTS * KEYS / 8; n += 2) {
                load_matrices(b, chunk_at(keys, 8 * n + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                mma_f16(scores[n % (KEYS / 8)], a, b[0], b[1]);
                mma_f16(scores[n % (KEYS / 8) + 1], a, b[2], b[3]);
            }
        }
        value_load.store(values);
        key_load.fetch(key_head(args.pages, page, kv_head), next, last);
        __syncthreads();

        if (first + KEYS - 1 > segment.position + least(warp_query, last_query) / SHARING) {
            UNROLL for (int r = 0; r < 2; r++) {
                const int query = least(warp_query + 8 * r + quad_id(), last_query);
                const int visible = segment.position + query / SHARING - first - 2 * in_quad();
                UNROLL for (int i = 0; i < KEYS / 4; i++) {
                    if (8 * (i / 2) + i % 2 > visible) scores[i / 2][2 * r + i % 2] = negative_infinity();
                }
            }
        }
        half2 weights[KEYS / 16][4];
        float fade[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float top = negative_infinity();
            UNROLL for (int i = 0; i < KEYS / 4; i++)
                top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
            top = fmaxf(largest[r], lanes_max<4>(top) * args.scale);
            fade[r] = fast_exp2(largest[r] - top);
            largest[r] = top;
            mass[r] *= fade[r];
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                const float p0 = fast_exp2(fmaf(scores[n][2 * r], args.scale, -top));
                const float p1 = fast_exp2(fmaf(scores[n][2 * r + 1], args.scale, -top));
                mass[r] += p0 + p1;
                weights[n / 2][n % 2 * 2 + r] = make_half2(p0, p1);
            }
        }
        if (warp_any(fade[0] != 1 || fade[1] != 1)) {
            UNROLL for (int i = 0; i < HEAD / 2; i++)
                sums[i / 4][i % 4] *= fade[i % 4 / 2];
        }
        UNROLL for (int step = 0; step < PARTS * KEYS / 16; step++) {
            UNROLL for (int n = 0; n < HEAD / 8; n += 2) {
                half2 b[4];
                load_matrices_transposed(b, chunk_at(values, 16 * step + lane % 16, n + lane / 16));
                mma_f16(sums[n], weights[step % (KEYS / 16)], b[0], b[1]);
                mma_f16(sums[n + 1], weights[step % (KEYS / 16)], b[2], b[3]);
            }
        }
        key_load.store(keys);
        __syncthreads();
    }

    UNROLL for (int r = 0; r < 2; r++) {
        const float inverse = 1 / lanes_sum<4>(mass[r]);
        if (Values::ROTATED) unrotate(sums, r);
        const int query = warp_query + 8 * r + quad_id();
        if (query > last_query) continue;
        const u64 index = query_index(segment, kv_head, query);
        UNROLL for (int n = 0; n < HEAD / 8; n++) {
            const int column = 8 * n + 2 * in_quad();
            float gate[2], x[2];
            if (GATED) load_values(gate, args.q + (2 * index + 1) * HEAD + column);
            UNROLL for (int i = 0; i < 2; i++)
                x[i] = sums[n][2 * r + i] * inverse * (GATED ? sigmoid(gate[i]) : 1);
            store_values(args.out + index * HEAD + column, x);
        }
    }
}
