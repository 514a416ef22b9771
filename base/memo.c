#include "base/memo.h"

#include <string.h>

static _Thread_local struct {
    uint64_t key;
    size_t size;
    uint8_t bytes[MEMO_MAX_BYTES];
} latest;

struct span memo_find(uint64_t key)
{
    return span_of(latest.bytes, key == latest.key ? latest.size : 0);
}

void memo_store(uint64_t key, struct span result)
{
    latest.key = key;
    latest.size = result.size <= sizeof latest.bytes ? result.size : 0;
    memcpy(latest.bytes, result.data, latest.size);
}
