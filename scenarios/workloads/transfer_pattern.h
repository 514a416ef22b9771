// Fills a tensor with a test pattern, and checks it after a transfer. The pattern differs from word to word and from
// one serial number to the next. A "stamp" is only the pattern's first, middle and last eight bytes.
#pragma once

#include "net/transfer/region.h"

struct marking;
// `fault` is NULL on success.
typedef void marked_fn(struct marking *marking, const char *fault);

// The caller owns this struct, sets the fields from `region` to `done`, and keeps the region until `done` is called.
struct marking {
    struct job job;
    struct region *region;
    uint64_t serial;
    bool every_byte; // if false, only the stamp is checked, and a fill writes ones around it
    marked_fn *done;
    bool succeeded;
    struct error error;
};

void pattern_fill(struct world *world, struct marking *marking);
// After the check it wipes the stamp of a pooled region, so that the next transfer of the same tensor must write it
// again.
void pattern_check(struct world *world, struct marking *marking);
