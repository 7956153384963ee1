// The arithmetic of attention, which is the same in decode and in a prompt.
//
// The entries that a query sees are cut into steps of KEYS. Each step is worked out by itself, with its largest score
// rounded up to a whole power of two. The steps of a piece are added in order, and then the pieces are. Since a change
// of scale is exact, it does not matter when it is made, and a step that a query does not see changes nothing.
//
// As mask.cuh.
#pragma once
#include "mask.cuh"

// Of a whole number up to 0.
DEVICE float power_of_two(float x) { return float_of(round_to_int(fmaxf(x, -127) + 127) << 23); }

// The weights of a step, as the left operand of the product with its values.
struct Weights {
    half2 fragments[KEYS / 16][4];
    float factors[2]; // what brings the step to the scale of the sums
};

using Scores = Packed<float, 4>[KEYS / 8];

// The sums of a warp's 16 queries, in COLUMNS of their columns. A thread has two of the queries, r = 0 and 1, or where
// there are only eight, OWN = 1.
template <int COLUMNS, int OWN = 2> struct Flash {
    float sums[COLUMNS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};

    // Hides the entries of a step that lie outside a range.
    static DEVICE void hide(Scores& scores, int r, int first_entry, Range range) {
        UNROLL for (int i = 0; i < KEYS / 4; i++) {
            const int entry = first_entry + 8 * (i / 2) + 2 * in_quad() + i % 2;
            if ((WINDOW && entry < range.first) || entry > range.last)
                scores[i / 2].items[2 * r + i % 2] = negative_infinity();
        }
    }

    DEVICE Weights weigh(const Scores& scores, float scale) {
        Weights weights = {};
        float fade[2] = {1, 1};
        UNROLL for (int r = 0; r < OWN; r++) {
            float top = negative_infinity(), total = 0;
            UNROLL for (int i = 0; i < KEYS / 4; i++)
                top = fmaxf(top, scores[i / 2].items[2 * r + i % 2]);
            top = fmaxf(ceilf(lanes_max<4>(top) * scale), NO_SCORE);
            UNROLL for (int run = 0; run < KEYS / 8; run++) {
                const float p0 = fast_exp2(fmaf(scores[run].items[2 * r], scale, -top));
                const float p1 = fast_exp2(fmaf(scores[run].items[2 * r + 1], scale, -top));
                total += p0 + p1;
                weights.fragments[run / 2][run % 2 * 2 + r] = make_half2(p0, p1);
            }
            const float both = fmaxf(largest[r], top);
            fade[r] = power_of_two(largest[r] - both), weights.factors[r] = power_of_two(top - both);
            mass[r] = fmaf(lanes_sum<4>(total), weights.factors[r], mass[r] * fade[r]);
            largest[r] = both;
        }
        if (warp_any(fade[0] != 1 || fade[1] != 1)) {
            UNROLL for (int i = 0; i < COLUMNS / 2; i++)
                sums[i / 4][i % 4] *= fade[i % 4 / 2];
        }
        return weights;
    }

    // Takes a step's sums for eight columns.
    DEVICE void add(int n, const float (&step)[4], const Weights& weights) {
        UNROLL for (int i = 0; i < 4; i++)
            sums[n][i] = fmaf(step[i], weights.factors[i / 2], sums[n][i]);
    }

    // For sums whose columns are in order.
    DEVICE void store(int r, Partial& to, int first_column) const {
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
            const float x[2] = {sums[n][2 * r], sums[n][2 * r + 1]};
            store_values(to.sums + first_column + 8 * n + 2 * in_quad(), x);
        }
        if (first_column == 0 && in_quad() == 0) to.largest = largest[r], to.mass = mass[r];
    }
};

// In a prompt, the sum of the pieces that are over. While each was one step, that is what the registers hold. Once a
// longer piece needs those, the sums wait in the place of their results.
struct Earlier {
    float largest[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    bool waits = false;

    DEVICE bool takes_piece_before(bool pooled, int entry) const {
        const int piece = piece_of(pooled, entry);
        return first_entry_of(pooled, piece) == entry && (waits || first_entry_of(pooled, piece + 1) > entry + KEYS);
    }

    // Adds the piece in `flash`, which is then empty or, if it was the LAST, has the whole. `place_of(r)` is null for a
    // query that does not exist.
    template <bool LAST, int COLUMNS, class PlaceOf> DEVICE void take(Flash<COLUMNS>& flash, PlaceOf place_of) {
        constexpr int BATCH = least(COLUMNS / 16, 8);
        UNROLL for (int r = 0; r < 2; r++) {
            const float both = fmaxf(largest[r], flash.largest[r]);
            const float fade = power_of_two(largest[r] - both), factor = power_of_two(flash.largest[r] - both);
            largest[r] = both, mass[r] = fmaf(flash.mass[r], factor, mass[r] * fade);
            flash.largest[r] = LAST ? both : NO_SCORE, flash.mass[r] = LAST ? mass[r] : 0;
            float* place = place_of(r);
            UNROLL for (int first = 0; first < COLUMNS / 16; first += BATCH) {
                float x[BATCH][4] = {};
                UNROLL for (int i = 0; i < BATCH; i++) {
                    if (place && waits) load_values(x[i], place + 16 * (first + i) + 4 * in_quad());
                }
                UNROLL for (int i = 0; i < BATCH; i++) {
                    UNROLL for (int k = 0; k < 4; k++) {
                        float& sum = flash.sums[2 * (first + i) + k / 2][2 * r + k % 2];
                        x[i][k] = fmaf(sum, factor, x[i][k] * fade);
                        sum = LAST ? x[i][k] : 0;
                    }
                    if (place && !LAST) store_values(place + 16 * (first + i) + 4 * in_quad(), x[i]);
                }
            }
        }
        waits = true;
    }
};
