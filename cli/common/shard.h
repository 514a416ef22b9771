// One of several jobs that divide a list of runs or seeds among them.
#pragma once

#include "base/error.h"

#include <stdint.h>

struct shard {
    uint32_t index, count;
};

// `flag` is "I/N", with I from 0. Without it, a task of a Slurm array has the shard of its index, and anything else
// all.
bool shard_choose(struct shard *shard, const char *flag, struct error *error);

// Neighbours go to different shards, since they tend to take equally long.
static inline bool shard_has(struct shard shard, uint64_t item)
{
    return item % shard.count == shard.index;
}
