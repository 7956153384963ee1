// The addition of the experts' results to a stream, which the kernel that next reads the stream does in passing.
//
// WIDTH; USED; SHARED (0 none, 1 plain, 2 weighed); TIERED.
#pragma once
#include "mailbox.cuh"

struct ExpertSum {
    const float* weights;
    const float* routed;
    const float* shared;
    const float* shared_logits;
    float scale;
    u32 ticket;
    Answer* answer;
    Resolved* resolved;
    const float* host_results;

    // Whether the CPU has results. Given a ticket, the whole block waits for them.
    DEVICE bool await_cpu() const {
        const bool on_cpu = TIERED && resolved->cpu_experts;
        if (on_cpu && ticket) {
            if (threadIdx.x == 0) await_host(&answer->computed, ticket, resolved, answer);
            __syncthreads();
        }
        return on_cpu;
    }

    DEVICE void add(int row, int column, bool on_cpu, float (&x)[4]) const {
        float results[USED + 1][4], weight[USED + 1];
        UNROLL for (int i = 0; i < USED; i++) {
            const int pair = row * USED + i;
            weight[i] = weights[pair];
            if (TIERED && on_cpu && resolved->on_cpu[pair]) {
                const float4 y = load_fresh<float4>(host_results + pair * WIDTH + column);
                results[i][0] = y.x, results[i][1] = y.y, results[i][2] = y.z, results[i][3] = y.w;
            } else {
                load_values(results[i], routed + u64(pair) * WIDTH + column);
            }
        }
        if (SHARED) load_values(results[USED], shared + u64(row) * WIDTH + column);
        weight[USED] = SHARED == 2 ? exact_sigmoid(shared_logits[row * stride_of(1)]) : 1;
        UNROLL for (int k = 0; k < 4; k++) {
            float sum = 0;
            UNROLL for (int i = 0; i < USED + (SHARED > 0); i++)
                sum = fmaf(weight[i], results[i][k], sum);
            x[k] = fmaf(scale, sum, x[k]);
        }
    }
};
