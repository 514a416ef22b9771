// The cores' peak in float32: bench_multiply_add THREADS SECONDS. Each thread runs independent chains of multiply-adds
// in the widest vectors, and touches no memory.
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/thread.h"
#include "base/units.h"

#include <stdio.h>
#include <stdlib.h>

// More than two units with a latency of five cycles can take, and few enough for 16 registers.
#define CHAINS 12
#define STEPS 100000

// Gives the operations that it has done. The volatile values keep the compiler from knowing or dropping any.
#define DEFINE_CHAINS(name, vector_bytes, attributes)                                                                  \
    attributes static double name(void)                                                                                \
    {                                                                                                                  \
        typedef float vector __attribute__((vector_size(vector_bytes)));                                               \
        volatile vector opaque = (vector){0} + 0.5F;                                                                   \
        vector factor = opaque, chains[CHAINS];                                                                        \
        for (int i = 0; i < CHAINS; i++)                                                                               \
            chains[i] = opaque;                                                                                        \
        for (int step = 0; step < STEPS; step++)                                                                       \
            for (int i = 0; i < CHAINS; i++)                                                                           \
                chains[i] = chains[i] * factor + factor;                                                               \
        for (int i = 0; i < CHAINS; i++)                                                                               \
            opaque = chains[i];                                                                                        \
        return 2.0 * STEPS * CHAINS * vector_bytes / sizeof(float);                                                    \
    }

DEFINE_CHAINS(baseline_chains, 16, )
#ifdef __x86_64__
DEFINE_CHAINS(avx2_chains, 32, __attribute__((target("avx2,fma"))))
DEFINE_CHAINS(avx512_chains, 64, __attribute__((target("avx512f,fma"))))
#endif

static double widest_chains(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return avx512_chains();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return avx2_chains();
#endif
    return baseline_chains();
}

struct worker {
    pthread_t thread;
    int64_t start_ns, end_ns;
    double flops;
};

static void *work(void *context)
{
    struct worker *worker = context;
    while (machine_monotonic_ns() < worker->start_ns)
        widest_chains();
    while (machine_monotonic_ns() < worker->end_ns)
        worker->flops += widest_chains();
    return NULL;
}

int main(int count, char **arguments)
{
    long threads = count == 3 ? strtol(arguments[1], NULL, 10) : 0;
    double duration_s = count == 3 ? strtod(arguments[2], NULL) : 0, flops = 0;
    if (threads < 1 || !(duration_s > 0)) {
        log_error("usage: bench_multiply_add THREADS SECONDS");
        return EXIT_BAD_INPUT;
    }
    // New threads can share a core for a while, and the clock rate settles, so the start is not timed.
    int64_t start_ns = machine_monotonic_ns() + NS_PER_S / 2;
    struct worker *workers = NEW_ARRAY(struct worker, (size_t)threads);
    for (long i = 0; i < threads; i++) {
        workers[i] = (struct worker){.start_ns = start_ns, .end_ns = start_ns + to_ns(duration_s)};
        thread_start(&workers[i].thread, "multiply-add", work, &workers[i]);
    }
    for (long i = 0; i < threads; i++) {
        pthread_join(workers[i].thread, NULL);
        flops += workers[i].flops;
    }
    printf("{\"flops_per_s\": %g}\n", flops / duration_s);
    free(workers);
    return EXIT_DONE;
}
