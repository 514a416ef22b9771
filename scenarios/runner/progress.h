// A progress bar on standard error, which appears only if the work takes a while. A zero-initialized one shows nothing.
#pragma once

#include "base/span.h"

struct progress {
    struct span label;
    const char *items;
    uint64_t done, total;
    int64_t started_ns, drawn_ns; // wall time
    bool visible;
};

void progress_begin(struct progress *progress, struct span label, uint64_t total, const char *items);
// Redraws are rate-limited, so it may be called at any frequency.
void progress_draw(struct progress *progress);
void progress_hide(struct progress *progress);
