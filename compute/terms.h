// The operands of averaging's arithmetic, as parts.c hands them to the host or to a device.
#pragma once

#include "compute/parts.h"

// Values that are read a piece at a time, where the network left them.
struct source {
    struct payload *data; // NULL for none
    bool is_half;         // else float32
};

struct term {
    struct source source;
    float share;           // of the mean
    struct payload *delta; // laid out as the source is; NULL if only the mean is wanted
    uint8_t *delta_bytes;
    bool is_own; // the source is the part itself, which may be in a device's memory
};

static inline size_t source_value_bytes(const struct source *source)
{
    return source->is_half ? 2 : sizeof(float);
}
