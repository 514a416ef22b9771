// Averaging's arithmetic for parts in a device's memory, called by parts.c. Each waits for the device, and gives the
// same bits as the host would. After a failure the part's `device` has the cause.
#pragma once

#include "compute/terms.h"

bool device_parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue);
// Copies the part to the host, as float32 or float16.
bool device_part_fetch(const struct part *part, struct device_queue *queue, struct slice host, bool as_halves);
bool device_part_add(const struct part *part, struct device_queue *queue, const struct source *delta, float factor);
// Moves the part that share of the way to a mean of float32 values.
bool device_part_approach(const struct part *part, struct device_queue *queue, const struct source *mean, float share);
// Fills the terms' deltas. Without `moves`, all are 0.
bool device_part_deltas(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count,
                        bool moves);
bool device_part_mean(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count,
                      struct slice mean);
// Records the failure of the part's device, if it has one. Returns false.
bool part_note_failure(const struct part *part, const struct error *error);
