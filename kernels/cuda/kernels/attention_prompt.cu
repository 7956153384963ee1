// Dense attention for a chunk of a prompt. A block walks the cache a page at a time.
//
// As attention_warps.cuh if CUTS is defined, and else as attention_warpgroups.cuh.
#ifdef CUTS
#include "attention_warps.cuh"
#else
#include "attention_warpgroups.cuh"
#endif

struct Args {
    Segment segment;
    Pages pages;
    const f16* queries;
    Results results;
    float scale; // times log2(e)
};

DEVICE void attend(const Args& args, const Block& block, Products& products) {
    const int warp_query = block.warp_query();
    Flash<HEAD> flash;
    Earlier earlier;
    const auto place_of = [&](int r) {
        const int query = warp_query + 8 * r + quad_id();
        return query <= block.last_query ? args.results.out.values + u64(block.index_of(query)) * HEAD : nullptr;
    };
    NO_UNROLL for (int first = 0; first <= block.last; first += KEYS) {
        Scores scores = {};
        products.score(first, scores);
        if (first + KEYS - 1 > block.position_of(block.first_query)) {
            // The shuffle keeps this a branch, which most pages skip.
            const int own = block.position_of(warp_query + lane_id());
            UNROLL for (int r = 0; r < 2; r++)
                flash.hide(scores, r, first, {0, shuffle(own, 8 * r + quad_id())});
        }
        products.add_values(first, flash, flash.weigh(scores, args.scale));
        if (first + KEYS <= block.last && earlier.takes_piece_before(false, first + KEYS))
            earlier.take<false>(flash, place_of);
    }
    if (earlier.waits) earlier.take<true>(flash, place_of);

    products.end();
    Partial* wholes = reinterpret_cast<Partial*>(shared_memory()) + 8 * warp_id();
    const auto gates_of = [&](int query) {
        return args.results.gates<HEAD>(block.index_of(query) / HEADS, block.index_of(query) % HEADS, 0);
    };
    Gates<HEAD> next = gates_of(warp_query);
    UNROLL for (int r = 0; r < 2; r++) {
        sync_warp();
        flash.store(r, wholes[quad_id()], 0);
        sync_warp();
        NO_UNROLL for (int i = 0, query = warp_query + 8 * r; i < 8 && query <= block.last_query; i++, query++) {
            const Gates<HEAD> gates = next;
            next = gates_of(query + 1);
            args.results.finish(wholes[i].sums, wholes[i].largest, wholes[i].mass, gates, block.index_of(query) / HEADS,
                                block.index_of(query) % HEADS, 0, block.position_of(query));
        }
    }
}

KERNEL(THREADS, RESIDENT) attention_prompt(const Args args) {
    const Block block = {args.segment, args.pages, args.queries};
    Products::run(block, [&](Products& products) { attend(args, block, products); });
}
