// Scores the cells of an index on the tensor cores. A block takes ROWS rows of a segment. Each warp keeps 32 cells in
// its registers, as the rows of the products, while the queries go by.
//
// As select.cuh; Encoding; ROWS.
#include "select.cuh"

using Keys = Encoding<HEAD>;
using Cells = Pooled<POOL>;

constexpr int THREADS = 128;

struct Args {
    Rows rows;
    Pages pages;
    const Queries* queries;
    Ranks ranks;
};

KERNEL(THREADS, 4 / Keys::PARTS) select_scores(const Args args) {
    release_next_kernel();
    const Segment segment = args.rows.batch ? args.rows.batch->segments[blockIdx.z] : args.rows.chunk;
    const int first_index = ROWS * blockIdx.y, end_index = least(first_index + ROWS, segment.rows);
    const int count = cells_at(segment.position + end_index - 1);
    await_earlier_kernels();
    if (count <= SELECTED) return;

    NO_UNROLL for (int first = blockIdx.x * THREADS + 32 * warp_id(); first < count; first += gridDim.x * THREADS) {
        // Quad g holds cells g, g + 8, g + 16 and g + 24. Those beyond the last hold anything, so it takes their place.
        half2 keys[2][Keys::PARTS][2 * SLICES][4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int cell = least(first + 8 * i + quad_id(), count - 1);
            const u8* head = args.pages.page(segment.slot, Cells::page(cell)) + args.pages.offsets[0];
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                const auto fetched = Keys::fetch(head, Cells::place(cell), 32 * slice + 8 * in_quad());
                UNROLL for (int part = 0; part < Keys::PARTS; part++) {
                    const Eight x = Keys::unpack(fetched, 0, part);
                    UNROLL for (int k = 0; k < 4; k++) {
                        keys[i / 2][part][2 * slice + k / 2][k % 2 * 2 + i % 2] = x.pairs[k];
                    }
                }
            }
        }
        NO_UNROLL for (int row = segment.first_row + first_index; row < segment.first_row + end_index; row++) {
            const Queries& queries = args.queries[row];
            float scores[4] = {};
            _Pragma("unroll 2") for (int tile = 0; tile < TILES; tile++) {
                float dots[2][4] = {}, weights[2];
                load_values(weights, queries.weights + 8 * tile + 2 * in_quad());
                UNROLL for (int slice = 0; slice < SLICES; slice++) {
                    const uint4 b = *reinterpret_cast<const uint4*>(&queries.fragments[tile][slice][lane_id()]);
                    UNROLL for (int i = 0; i < 2 * Keys::PARTS; i++) {
                        mma_f16(dots[i % 2], keys[i % 2][i / 2][2 * slice], b.x, b.y);
                        mma_f16(dots[i % 2], keys[i % 2][i / 2][2 * slice + 1], b.z, b.w);
                    }
                }
                UNROLL for (int i = 0; i < 8; i++) {
                    scores[i / 2] = fmaf(fmaxf(dots[i / 4][i % 4], 0), weights[i % 2], scores[i / 2]);
                }
            }
            // Thread t of a quad gets the quad's sum for its cell t.
            const bool odd = in_quad() % 2, late = in_quad() / 2;
            float pairs[2];
            UNROLL for (int i = 0; i < 2; i++) {
                const float a = scores[2 * i], b = scores[2 * i + 1];
                pairs[i] = (odd ? b : a) + shuffle_xor(odd ? a : b, 1);
            }
            const float score = (late ? pairs[1] : pairs[0]) + shuffle_xor(late ? pairs[0] : pairs[1], 2);
            args.ranks.of(row)[first + 8 * in_quad() + quad_id()] = rank_of(score);
        }
    }
}
