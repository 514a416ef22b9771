#include "compute/cpu/thread_pool.h"

#include "base/list.h"
#include "base/thread.h"

#include <stdlib.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

struct shared_loop {
    struct list in_pool; // while it has pieces that nobody has taken
    piece_fn *run;
    void *context;
    size_t pieces, taken, done;
    pthread_cond_t all_done;
};

struct thread_pool {
    pthread_mutex_t lock; // guards the pool and its loops; a piece takes far longer than locking does
    pthread_cond_t has_work;
    struct list loops;
    bool closing;
    unsigned worker_count;
    pthread_t workers[];
};

// Vanishing gradients and their squares are subnormal numbers, on which many processors are a hundred times slower.
static void run_without_subnormals(const struct shared_loop *loop, size_t piece)
{
#ifdef __x86_64__
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    loop->run(loop->context, piece);
    _mm_setcsr(before);
#else
    loop->run(loop->context, piece);
#endif
}

// Call it with the lock held. It releases the lock while the piece runs.
static void run_piece(struct thread_pool *pool, struct shared_loop *loop)
{
    size_t piece = loop->taken++;
    if (loop->taken == loop->pieces)
        list_remove(&loop->in_pool);
    pthread_mutex_unlock(&pool->lock);
    run_without_subnormals(loop, piece);
    pthread_mutex_lock(&pool->lock);
    if (++loop->done == loop->pieces)
        pthread_cond_signal(&loop->all_done);
}

static void *run_worker(void *context)
{
    struct thread_pool *pool = context;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        struct shared_loop *loop = LIST_FIRST(&pool->loops, struct shared_loop, in_pool);
        if (loop)
            run_piece(pool, loop);
        else
            pthread_cond_wait(&pool->has_work, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

struct thread_pool *thread_pool_create(unsigned size)
{
    struct thread_pool *pool = allocate_zeroed(1, sizeof *pool + size * sizeof(pthread_t));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    list_init(&pool->loops);
    pool->worker_count = size - 1;
    for (unsigned i = 0; i < pool->worker_count; i++)
        thread_start(&pool->workers[i], "apiary-cpu", run_worker, pool);
    return pool;
}

void thread_pool_destroy(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->has_work);
    for (unsigned i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void parallel_for(struct thread_pool *pool, size_t pieces, piece_fn *run, void *context)
{
    if (pieces == 0)
        return;
    struct shared_loop loop = {.run = run, .context = context, .pieces = pieces, .all_done = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&pool->lock);
    list_append(&pool->loops, &loop.in_pool);
    if (pieces > 1)
        pthread_cond_broadcast(&pool->has_work);
    while (loop.taken < loop.pieces)
        run_piece(pool, &loop);
    while (loop.done < loop.pieces)
        pthread_cond_wait(&loop.all_done, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_destroy(&loop.all_done);
}
