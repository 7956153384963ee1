// Prompts: cuts each expert's list of pairs into jobs, and clears the counts for the next chunk. One block.
#include "routing.cuh"

constexpr int THREADS = 1024;

struct Args {
    int* counts;
    int* host_counts; // a copy for the expert cache
    PromptJob* jobs;
    int experts;
    int rows;
    int job_rows;
    int max_jobs;
};

KERNEL(THREADS, 1) prompt_jobs(const Args args) {
    __shared__ int jobs;
    if (threadIdx.x == 0) jobs = 0;
    __syncthreads();
    const int expert = threadIdx.x;
    if (expert < args.experts) {
        const int count = args.counts[expert];
        args.counts[expert] = 0;
        args.host_counts[expert] = count;
        int job = atomic_add(&jobs, ceil_div(count, args.job_rows));
        for (int done = 0; done < count; done += args.job_rows) {
            args.jobs[job++] = {expert, expert * args.rows + done, least(count - done, args.job_rows)};
        }
    }
    __syncthreads();
    for (int job = jobs + threadIdx.x; job < args.max_jobs; job += THREADS) args.jobs[job].count = 0;
}
