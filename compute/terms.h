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
    struct payload *delta; // laid out as the source is; NULL for the part itself
    uint8_t *delta_bytes;
};

static inline size_t source_value_bytes(const struct source *source)
{
    return source->is_half ? 2 : sizeof(float);
}
