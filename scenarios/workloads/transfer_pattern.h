// Fills a tensor with a test pattern, and checks it after a transfer. The pattern differs from word to word and from
// one serial number to the next. A "stamp" is only the pattern's first, middle and last eight bytes.
#pragma once

#include "net/transfer/region.h"

struct pattern_job;
// `fault` is NULL on success.
typedef void pattern_done_fn(struct pattern_job *pattern_job, const char *fault);

// The caller owns this struct, sets the fields from `region` to `done`, and keeps the region until `done` is called.
struct pattern_job {
    struct job job;
    struct region *region;
    uint64_t serial;
    bool every_byte; // if false, only the stamp is checked, and a fill writes ones around it
    pattern_done_fn *done;
    bool succeeded;
    struct error error;
};

void pattern_fill(struct world *world, struct pattern_job *pattern_job);
// After the check it wipes the stamp of a pooled region, so that the next transfer of the same tensor must write it
// again.
void pattern_check(struct world *world, struct pattern_job *pattern_job);
