#include "net/real/loop/io_balance.h"

#define PERIOD_NS (50 * NS_PER_MS)
// These thresholds are bytes in one period. The gap between them keeps a half from going back and forth.
#define BUSY_BYTES (256 * KIB)
#define QUIET_BYTES (64 * KIB)
// Small messages are worth spreading only if this many halves are active in one period, so that other threads have work
// of their own while one waits, and only if there is a core to spare beside the two ends of a call.
#define MANY_ACTIVE_HALVES 16
#define SPREAD_THREADS_MIN 3
// In that case each run of a half counts as at least this many bytes, for the cost of its system call.
#define RUN_BYTES (32 * KIB)
// With more threads than this, the loop's thread takes one busy half at most, since all others wait for its protocol
// logic.
#define EQUAL_THREADS_MAX 3
// A helper thread holds one cipher batch to work on, and the next.
#define BATCHES_PER_THREAD 2

// The loop's own thread comes first, so that a single busy half needs no other.
static struct io_thread *least_busy(struct io_pool *pool)
{
    struct io_thread *least = pool->threads;
    if (pool->thread_count > EQUAL_THREADS_MAX && least->busy_halves)
        least++;
    for (struct io_thread *thread = least + 1; thread < pool->threads + pool->thread_count; thread++)
        if (thread->busy_halves < least->busy_halves)
            least = thread;
    return least;
}

void io_balance_release(struct io_load *load)
{
    if (!load->thread)
        return;
    load->thread->busy_halves--;
    load->thread = NULL;
    list_remove(&load->in_busy);
    socket_half_recall(load->half);
}

// Halves that have gone quiet can leave the threads unevenly loaded. This releases one half of the busiest thread,
// which is assigned anew at its next run. One such move in a period is enough.
static void even_out(struct io_balance *balance)
{
    struct io_load *busiest = NULL;
    LIST_EACH (load, &balance->busy, struct io_load, in_busy)
        if (!busiest || load->thread->busy_halves > busiest->thread->busy_halves)
            busiest = load;
    if (busiest && busiest->thread->busy_halves > least_busy(balance->pool)->busy_halves + 1)
        io_balance_release(busiest);
}

static void start_period(struct io_balance *balance)
{
    int64_t elapsed_ns = balance->scheduler->now_ns - balance->period_started_ns;
    if (elapsed_ns < PERIOD_NS)
        return;
    size_t active_halves = elapsed_ns < 2 * PERIOD_NS ? balance->active_halves : 0;
    LIST_EACH (load, &balance->busy, struct io_load, in_busy)
        active_halves++;
    balance->has_many_active = active_halves >= MANY_ACTIVE_HALVES && balance->pool->thread_limit >= SPREAD_THREADS_MIN;
    balance->active_halves = 0;
    balance->period_started_ns = balance->scheduler->now_ns;
}

static void rebalance(struct task *task)
{
    struct io_balance *balance = CONTAINER_OF(task, struct io_balance, rebalance);
    // A report may release any half and so change the list. Hence each is taken from the front, until the sentinel.
    struct io_load end = {0};
    list_append(&balance->busy, &end.in_busy);
    for (struct io_load *load; (load = LIST_POP(&balance->busy, struct io_load, in_busy)) != &end;) {
        list_append(&balance->busy, &load->in_busy);
        if (atomic_exchange(&load->recent_bytes, 0) < QUIET_BYTES)
            io_balance_release(load);
        else if (!socket_half_is_on_loop(load->half))
            load->half->ops->report(load->half);
    }
    even_out(balance);
    start_period(balance);
    if (!list_is_empty(&balance->busy))
        scheduler_after(balance->scheduler, task, PERIOD_NS);
}

static void assign_thread(struct io_balance *balance, struct io_load *load)
{
    io_pool_start(balance->pool);
    load->thread = least_busy(balance->pool);
    load->thread->busy_halves++;
    list_append(&balance->busy, &load->in_busy);
    if (!task_is_scheduled(&balance->rebalance))
        scheduler_after(balance->scheduler, &balance->rebalance, PERIOD_NS);
    if (load->thread != io_pool_loop_thread(balance->pool))
        socket_half_give(load->half, load->thread);
}

void io_balance_count(struct io_balance *balance, struct io_load *load, size_t moved_bytes)
{
    if (moved_bytes == 0)
        return;
    size_t weight = balance->has_many_active ? MAX(moved_bytes, RUN_BYTES) : moved_bytes;
    if (!is_loop_thread() || load->thread) {
        load->recent_bytes += weight;
        return;
    }
    start_period(balance);
    if (load->period_started_ns != balance->period_started_ns) {
        load->period_started_ns = balance->period_started_ns;
        load->recent_bytes = 0;
        balance->active_halves++;
    }
    load->recent_bytes += weight;
    if (load->recent_bytes >= BUSY_BYTES && balance->pool->thread_limit > 1)
        assign_thread(balance, load);
}

struct io_thread *io_balance_spare_thread(struct io_pool *pool)
{
    struct io_thread *spare = NULL, *current = io_pool_current(pool);
    for (struct io_thread *thread = pool->threads + 1; thread < pool->threads + pool->thread_count; thread++)
        if (thread != current && !thread->busy_halves &&
            thread->cipher_batches < (spare ? spare->cipher_batches : BATCHES_PER_THREAD))
            spare = thread;
    return spare;
}

void io_balance_init(struct io_balance *balance, struct io_pool *pool, struct scheduler *scheduler)
{
    *balance = (struct io_balance){pool, scheduler, .rebalance.run = rebalance};
    list_init(&balance->busy);
}
