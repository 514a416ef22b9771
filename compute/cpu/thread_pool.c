#include "compute/cpu/thread_pool.h"

#include "base/list.h"
#include "base/thread.h"

#include <stdlib.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

struct shared_loop {
    struct list in_thread_pool; // while it has pieces that nobody has taken
    piece_fn *run;
    void *context;
    size_t pieces, taken, done;
    pthread_cond_t all_done;
};

struct thread_pool {
    pthread_mutex_t lock; // guards all of this and of the loops; a piece takes far longer than the lock
    pthread_cond_t has_work;
    struct list loops;
    bool closing;
    unsigned helper_count;
    pthread_t helpers[];
};

// Vanishing gradients and their squares are subnormal, which many processors take a hundred times as long over.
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

// Under the lock, which it gives up meanwhile.
static void run_piece(struct thread_pool *thread_pool, struct shared_loop *loop)
{
    size_t piece = loop->taken++;
    if (loop->taken == loop->pieces)
        list_remove(&loop->in_thread_pool);
    pthread_mutex_unlock(&thread_pool->lock);
    run_without_subnormals(loop, piece);
    pthread_mutex_lock(&thread_pool->lock);
    if (++loop->done == loop->pieces)
        pthread_cond_signal(&loop->all_done);
}

static void *help(void *context)
{
    struct thread_pool *thread_pool = context;
    pthread_mutex_lock(&thread_pool->lock);
    while (!thread_pool->closing) {
        struct shared_loop *loop = LIST_FIRST(&thread_pool->loops, struct shared_loop, in_thread_pool);
        if (loop)
            run_piece(thread_pool, loop);
        else
            pthread_cond_wait(&thread_pool->has_work, &thread_pool->lock);
    }
    pthread_mutex_unlock(&thread_pool->lock);
    return NULL;
}

struct thread_pool *thread_pool_create(unsigned size)
{
    struct thread_pool *thread_pool = allocate_zeroed(1, sizeof *thread_pool + size * sizeof(pthread_t));
    pthread_mutex_init(&thread_pool->lock, NULL);
    pthread_cond_init(&thread_pool->has_work, NULL);
    list_init(&thread_pool->loops);
    thread_pool->helper_count = size - 1;
    for (unsigned i = 0; i < thread_pool->helper_count; i++)
        thread_start(&thread_pool->helpers[i], "apiary-cpu", help, thread_pool);
    return thread_pool;
}

void thread_pool_destroy(struct thread_pool *thread_pool)
{
    pthread_mutex_lock(&thread_pool->lock);
    thread_pool->closing = true;
    pthread_mutex_unlock(&thread_pool->lock);
    pthread_cond_broadcast(&thread_pool->has_work);
    for (unsigned i = 0; i < thread_pool->helper_count; i++)
        pthread_join(thread_pool->helpers[i], NULL);
    pthread_cond_destroy(&thread_pool->has_work);
    pthread_mutex_destroy(&thread_pool->lock);
    free(thread_pool);
}

void parallel_for(struct thread_pool *thread_pool, size_t pieces, piece_fn *run, void *context)
{
    if (pieces == 0)
        return;
    struct shared_loop loop = {.run = run, .context = context, .pieces = pieces, .all_done = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&thread_pool->lock);
    list_append(&thread_pool->loops, &loop.in_thread_pool);
    if (pieces > 1)
        pthread_cond_broadcast(&thread_pool->has_work);
    while (loop.taken < loop.pieces)
        run_piece(thread_pool, &loop);
    while (loop.done < loop.pieces)
        pthread_cond_wait(&loop.all_done, &thread_pool->lock);
    pthread_mutex_unlock(&thread_pool->lock);
    pthread_cond_destroy(&loop.all_done);
}
