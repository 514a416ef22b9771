// Averaging's arithmetic for parts in a device's memory, called by parts.c. Each waits for the device, and gives the
// same bits as the host would. After a failure the part's `device` has the cause.
#pragma once

#include "compute/terms.h"

bool device_parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue);
// Copies the part to the host, as float32 or float16.
bool device_part_fetch(const struct part *part, struct device_queue *queue, struct slice host, bool as_halves);
bool device_part_add(const struct part *part, struct device_queue *queue, const struct source *delta, float factor);
// Fills the terms' deltas, and moves the part by `factor` times its own delta. Without `moves`, all deltas are 0.
bool device_part_reduce(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count,
                        bool moves, float factor);
