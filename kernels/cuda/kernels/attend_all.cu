// Flash attention in which every row sees all rows. A block takes 128 queries of one head, and a warp two tiles of 16,
// which stay in its registers and share each fragment of keys and values. Those come KEYS rows at a time, into one of
// two stages of shared memory. A head is padded with zeros to a multiple of 16.
//
// HEADS; HEAD; RUN: 0, or the rows that see only each other. Shared memory: 4 · KEYS · PITCH bytes.
#include "common.cuh"

constexpr int THREADS = 128, QUERIES = 128, KEYS = 64;
constexpr int CHUNKS = HEAD / 8, STEPS = ceil_div(HEAD, 16);
constexpr int PITCH = 32 * STEPS + 16; // an odd number of chunks puts eight rows in different banks
constexpr int WIDTH = HEADS * HEAD;

struct Args {
    const f16* qkv;
    float* out;
    int rows;
    int first_query;
    float scale; // times log2(e)
};

// The keys of a stage come first, and then its values.
DEVICE u8* chunk_at(int stage, int row, int chunk) {
    return shared_memory() + (2 * stage * KEYS + row) * PITCH + 16 * chunk;
}

KERNEL(THREADS, 2) attend_all(const Args args) {
    const f16* head = args.qkv + blockIdx.y * HEAD;
    const int first_query = args.first_query + blockIdx.x * QUERIES + 32 * warp_id() + quad_id(), lane = lane_id();
    // The place of rows beyond the last is taken by the last, which the mask then hides.
    const auto row_at = [&](int row) { return head + u64(least(row, args.rows - 1)) * 3 * WIDTH; };
    const auto copy_tile = [&](int stage, int first) {
        UNROLL for (int i = 0; i < CHUNKS; i++) {
            const int item = i * THREADS + threadIdx.x, row = item / CHUNKS, chunk = item % CHUNKS;
            copy_async(chunk_at(stage, row, chunk), row_at(first + row % KEYS) + (1 + row / KEYS) * WIDTH + 8 * chunk);
        }
        commit_copies();
    };
    copy_tile(0, 0);
    if (CHUNKS % 2) {
        UNROLL for (int stage = 0; stage < 2; stage++)
            *reinterpret_cast<uint4*>(chunk_at(stage, threadIdx.x, CHUNKS)) = {};
    }
    half2 queries[2][STEPS][4] = {};
    UNROLL for (int r = 0; r < 4; r++) {
        const half2* query = reinterpret_cast<const half2*>(row_at(first_query + 8 * r)) + in_quad();
        UNROLL for (int n = 0; n < CHUNKS; n++)
            queries[r / 2][n / 2][n % 2 * 2 + r % 2] = query[4 * n];
    }

    float sums[2][CHUNKS][4] = {}, largest[4] = {-1e30f, -1e30f, -1e30f, -1e30f}, mass[4] = {};
    NO_UNROLL for (int first = 0, stage = 0; first < args.rows; first += KEYS, stage ^= 1) {
        wait_copies<0>();
        __syncthreads();
        if (first + KEYS < args.rows) copy_tile(stage ^ 1, first + KEYS);

        float scores[2][KEYS / 8][4] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
                half2 b[4];
                load_matrices(b, chunk_at(stage, 8 * n + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                UNROLL for (int m = 0; m < 2; m++) {
                    mma_f16(scores[m][n], queries[m][step], b[0], b[1]);
                    mma_f16(scores[m][n + 1], queries[m][step], b[2], b[3]);
                }
            }
        }
        if (RUN || first + KEYS > args.rows) {
            UNROLL for (int i = 0; i < KEYS; i++) {
                const int n = i / 8, key = first + 8 * n + 2 * in_quad() + i % 2;
                const bool apart = RUN && key / most(RUN, 1) != (first_query + 8 * (i / 2 % 4)) / most(RUN, 1);
                if (key >= args.rows || apart) scores[i / 4 % 2][n][i % 4] = negative_infinity();
            }
        }

        half2 weights[2][KEYS / 16][4];
        UNROLL for (int r = 0; r < 4; r++) {
            const int m = r / 2, at = r % 2 * 2;
            float top = negative_infinity();
            UNROLL for (int i = 0; i < KEYS / 4; i++)
                top = fmaxf(top, scores[m][i / 2][at + i % 2]);
            top = fmaxf(largest[r], lanes_max<4>(top) * args.scale);
            const float fade = fast_exp2(largest[r] - top);
            largest[r] = top;
            mass[r] *= fade;
            UNROLL for (int i = 0; i < 2 * CHUNKS; i++)
                sums[m][i / 2][at + i % 2] *= fade;
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                const float p0 = fast_exp2(fmaf(scores[m][n][at], args.scale, -top));
                const float p1 = fast_exp2(fmaf(scores[m][n][at + 1], args.scale, -top));
                mass[r] += p0 + p1;
                weights[m][n / 2][n % 2 * 2 + r % 2] = make_half2(p0, p1);
            }
        }
        UNROLL for (int step = 0; step < KEYS / 16; step++) {
            UNROLL for (int n = 0; n < CHUNKS; n += 2) {
                half2 b[4];
                load_matrices_transposed(b, chunk_at(stage, KEYS + 16 * step + lane % 16, n + lane / 16));
                UNROLL for (int m = 0; m < 2; m++) {
                    mma_f16(sums[m][n], weights[m][step], b[0], b[1]);
                    if (n + 1 < CHUNKS) mma_f16(sums[m][least(n + 1, CHUNKS - 1)], weights[m][step], b[2], b[3]);
                }
            }
        }
    }

    UNROLL for (int r = 0; r < 4; r++) {
        const float inverse = 1 / lanes_sum<4>(mass[r]);
        if (first_query + 8 * r >= args.rows) continue;
        float* out = args.out + u64(first_query + 8 * r) * WIDTH + blockIdx.y * HEAD + 2 * in_quad();
        UNROLL for (int n = 0; n < CHUNKS; n++) {
            const float x[2] = {sums[r / 2][n][r % 2 * 2] * inverse, sums[r / 2][n][r % 2 * 2 + 1] * inverse};
            store_values(out + 8 * n, x);
        }
    }
}
