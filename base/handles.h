// Generational handles, which refer safely to objects that may be gone by the time the handle is used. A handle is a
// slot number and that slot's generation, and 0 refers to nothing. Zero-initialize `struct handles` for an empty table.
#pragma once

#include "base/memory.h"

typedef uint64_t handle;

struct handle_slot {
    void *object;
    uint32_t generation;
    uint32_t next_free; // 1-based
};

struct handles {
    ARRAY(struct handle_slot) slots;
    uint32_t first_free; // 1-based
};

handle handles_add(struct handles *handles, void *object);
// Returns NULL once the handle has been removed.
void *handles_get(const struct handles *handles, handle name);
void handles_remove(struct handles *handles, handle name);
void handles_free(struct handles *handles);
