// Sharding (--shard I/N): divides a list of runs or seeds among several jobs, such as the tasks of a Slurm array.
#pragma once

#include "base/error.h"

#include <stdint.h>

struct shard {
    uint32_t index, count;
};

// `flag` is "I/N", with I counted from 0, or NULL. With NULL, a task of a Slurm array gets the shard that matches its
// index, and any other process gets all items.
bool shard_choose(struct shard *shard, const char *flag, struct error *error);

// Items are dealt round-robin. Neighbouring items tend to take equally long, so this balances the shards.
static inline bool shard_has(struct shard shard, uint64_t item)
{
    return item % shard.count == shard.index;
}
