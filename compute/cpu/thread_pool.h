// A thread pool that runs the pieces of a loop in parallel. Several callers may use one pool at once.
#pragma once

#include <stddef.h>

struct thread_pool;
typedef void piece_fn(void *context, size_t piece);

// `size` includes the calling thread, which runs pieces too.
struct thread_pool *thread_pool_create(unsigned size);
void thread_pool_destroy(struct thread_pool *pool);
// Returns once every piece has run. Idle threads sleep and never spin: the network needs the same cores.
void parallel_for(struct thread_pool *pool, size_t pieces, piece_fn *run, void *context);
