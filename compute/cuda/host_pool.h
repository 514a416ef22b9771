// The pinned memory that sockets are read into and results are sent from. All GPUs of a process share one pool, since
// a request is read before its GPU is known.
#pragma once

#include "base/block_pool.h"

// This environment variable limits how much the pool pins, in MiB.
#define PINNED_LIMIT_VARIABLE "APIARY_PINNED_MIB"

// Returns NULL after a failure. Memory that cannot be pinned is no failure: the pool then gives ordinary blocks.
struct block_pool *host_pool_acquire(int gpu_index, struct error *error);
// No copy from or to its blocks may be queued on the caller's GPU.
void host_pool_release(void);
