// One warp runs as far as it can before the next begins, which is the harshest schedule for a missing barrier.
#include "tests/emulation/threads.h"

#include "base/hash.h"
#include "base/memory.h"
#include "tests/emulation/fibers.h"
#include "tests/emulation/runtime.h"

#include <string.h>

#define WARP_THREADS 32
#define BLOCK_THREADS_MAX 1024
#define CALL_BYTES_MAX 256

struct launch {
    void (*kernel)(const void *call);
    unsigned blocks, threads;
    _Alignas(max_align_t) char call[CALL_BYTES_MAX];
};

enum thread_state {
    RUNNABLE,
    AT_SHUFFLE,
    AT_BARRIER,
    EXITED
};

struct thread {
    enum thread_state state;
    struct fiber *fiber; // from its start to its exit
    const void *site;    // of the call at which it waits
    float offered, received;
    unsigned source_thread;
};

struct emulated_position emulated_position;
static const struct launch *running;
static struct thread threads[BLOCK_THREADS_MAX];

static struct thread *wait_at(enum thread_state state, const void *site)
{
    struct thread *thread = &threads[emulated_position.thread.x];
    thread->state = state;
    thread->site = site;
    fiber_yield();
    return thread;
}

void emulated_barrier(void)
{
    wait_at(AT_BARRIER, __builtin_return_address(0));
}

float emulated_shuffle(unsigned mask, float value, unsigned distance)
{
    if (mask != UINT32_MAX || distance >= WARP_THREADS)
        rule_broken("only shuffles among a whole warp are emulated");
    threads[emulated_position.thread.x].offered = value;
    threads[emulated_position.thread.x].source_thread = emulated_position.thread.x ^ distance;
    return wait_at(AT_SHUFFLE, __builtin_return_address(0))->received;
}

static void run_thread(void)
{
    running->kernel(running->call);
    threads[emulated_position.thread.x].state = EXITED;
}

// An order of 0 to count - 1: turn n is at (first + n step) mod count.
struct order {
    uint64_t first, step, count;
};

static struct order draw_order(unsigned count)
{
    static const uint64_t PRIMES[] = {2147483659, 2147483693, 2147483713, 2147483743, 2147483777}; // above any count
    static uint64_t draws;
    if (apiary_emulation.order == ORDER_FORWARD)
        return (struct order){0, 1, count};
    if (apiary_emulation.order == ORDER_REVERSED)
        return (struct order){count - 1, count - 1, count};
    uint64_t word = hash_word(++draws);
    return (struct order){(word >> 32) % count, PRIMES[word % COUNT_OF(PRIMES)], count};
}

static unsigned place_in(struct order order, unsigned turn)
{
    return (unsigned)((order.first + turn * order.step) % order.count);
}

// Runs the warp until each of its threads has exited or is at a barrier.
static void run_warp(struct thread *warp)
{
    for (unsigned shuffling = WARP_THREADS; shuffling;) {
        struct order order = draw_order(WARP_THREADS);
        shuffling = 0;
        for (unsigned turn = 0; turn < WARP_THREADS; turn++) {
            struct thread *thread = &warp[place_in(order, turn)];
            if (thread->state != RUNNABLE)
                continue;
            emulated_position.thread.x = (unsigned)(thread - threads);
            thread->fiber = fiber_run(thread->fiber, run_thread);
            shuffling += thread->state == AT_SHUFFLE;
        }
        if (shuffling && shuffling < WARP_THREADS)
            rule_broken("only %u threads of a warp came to a shuffle", shuffling);
        for (unsigned i = 0; i < shuffling; i++) {
            if (warp[i].site != warp->site)
                rule_broken("the threads of a warp came to different shuffles");
            warp[i].received = threads[warp[i].source_thread].offered;
            warp[i].state = RUNNABLE;
        }
    }
}

static void run_block(unsigned size)
{
    memset(threads, 0, size * sizeof *threads);
    for (unsigned waiting = size; waiting;) {
        struct order order = draw_order(size / WARP_THREADS);
        for (unsigned turn = 0; turn < order.count; turn++)
            run_warp(&threads[place_in(order, turn) * WARP_THREADS]);
        waiting = 0;
        for (unsigned i = 0; i < size; i++)
            waiting += threads[i].state == AT_BARRIER;
        if (waiting && waiting < size)
            rule_broken("only %u of a block's %u threads came to a barrier", waiting, size);
        for (unsigned i = 0; i < waiting; i++)
            threads[i].state = RUNNABLE;
    }
}

static void run_grid(void *argument)
{
    running = argument;
    emulated_position.grid_size.x = running->blocks;
    emulated_position.block_size.x = running->threads;
    struct order order = draw_order(running->blocks);
    for (unsigned turn = 0; turn < running->blocks; turn++) {
        emulated_position.block.x = place_in(order, turn);
        run_block(running->threads);
    }
}

cudaError_t emulated_launch(void (*kernel)(const void *call), const void *call, size_t call_bytes, unsigned blocks,
                            unsigned block_threads, cudaStream_t stream)
{
    cudaError_t status = call_begin();
    if (status || blocks == 0 || blocks > INT32_MAX || block_threads == 0 || block_threads > BLOCK_THREADS_MAX)
        return call_end(status ? status : cudaErrorInvalidConfiguration);
    if (call_bytes > CALL_BYTES_MAX || block_threads % WARP_THREADS)
        rule_broken("only whole warps, and arguments of up to %d bytes, are emulated", CALL_BYTES_MAX);
    struct launch launch = {kernel, blocks, block_threads};
    memcpy(launch.call, call, call_bytes);
    return call_end(stream_enqueue(stream, run_grid, &launch, sizeof launch));
}
