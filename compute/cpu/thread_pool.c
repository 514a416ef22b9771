#include "compute/cpu/thread_pool.h"

#include "base/list.h"
#include "base/thread.h"

#include <stdlib.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

struct shared_loop {
    struct list in_team; // while it has pieces that nobody has taken
    piece_fn *run;
    void *context;
    size_t pieces, taken, done;
    pthread_cond_t all_done;
};

struct team {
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
static void run_piece(struct team *team, struct shared_loop *loop)
{
    size_t piece = loop->taken++;
    if (loop->taken == loop->pieces)
        list_remove(&loop->in_team);
    pthread_mutex_unlock(&team->lock);
    run_without_subnormals(loop, piece);
    pthread_mutex_lock(&team->lock);
    if (++loop->done == loop->pieces)
        pthread_cond_signal(&loop->all_done);
}

static void *help(void *context)
{
    struct team *team = context;
    pthread_mutex_lock(&team->lock);
    while (!team->closing) {
        struct shared_loop *loop = LIST_FIRST(&team->loops, struct shared_loop, in_team);
        if (loop)
            run_piece(team, loop);
        else
            pthread_cond_wait(&team->has_work, &team->lock);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

struct team *team_create(unsigned size)
{
    struct team *team = allocate_zeroed(1, sizeof *team + size * sizeof(pthread_t));
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->has_work, NULL);
    list_init(&team->loops);
    team->helper_count = size - 1;
    for (unsigned i = 0; i < team->helper_count; i++)
        thread_start(&team->helpers[i], "apiary-cpu", help, team);
    return team;
}

void team_destroy(struct team *team)
{
    pthread_mutex_lock(&team->lock);
    team->closing = true;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->has_work);
    for (unsigned i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i], NULL);
    pthread_cond_destroy(&team->has_work);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void team_run(struct team *team, size_t pieces, piece_fn *run, void *context)
{
    if (pieces == 0)
        return;
    struct shared_loop loop = {.run = run, .context = context, .pieces = pieces, .all_done = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&team->lock);
    list_append(&team->loops, &loop.in_team);
    if (pieces > 1)
        pthread_cond_broadcast(&team->has_work);
    while (loop.taken < loop.pieces)
        run_piece(team, &loop);
    while (loop.done < loop.pieces)
        pthread_cond_wait(&loop.all_done, &team->lock);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_destroy(&loop.all_done);
}
