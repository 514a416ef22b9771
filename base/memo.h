// Remembers the latest result of a costly pure function, for each thread. The peers of one process often ask the same.
#pragma once

#include "base/memory.h"
#include "base/span.h"

#define MEMO_MAX_BYTES (36 * KIB)

// The key must cover the function and all of its input. Returns an empty span if that result is not known. The bytes
// last until the next memo_store.
struct span memo_find(uint64_t key);
// A result of more than MEMO_MAX_BYTES is not kept.
void memo_store(uint64_t key, struct span result);
