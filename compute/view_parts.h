// Parts whose values are not float32 in memory of their own (struct part_traits). parts.c works on a copy of them.
#pragma once

#include "compute/parts.h"

// Gives the values as a plain part on the host, whose block the caller releases. With `reads` unset they are undefined.
// False, with no block, if memory runs out or the device fails.
bool view_part_open(const struct part *part, struct device_queue *queue, bool reads, struct part *plain,
                    struct error *error);
bool view_part_read(const struct part *part, struct device_queue *queue, float *host, struct error *error);
// Not for a part with a minuend.
bool view_part_write(const struct part *part, struct device_queue *queue, const float *host, struct error *error);
