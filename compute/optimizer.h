// One step of Adam or SGD, with clipping and the linear schedule.
#pragma once

#include "compute/expert.h"

// Returns an update with the rates for that step, counted from 0. The caller sets its pointers and count.
struct update optimizer_update_at(const struct optimizer_spec *optimizer, uint64_t step);
// The device memory that optimizer_step needs besides the gradients.
size_t optimizer_scratch_floats(const struct expert_spec *spec);
// `gradients` are laid out as the weights. It calls `finish` on the queue.
bool optimizer_step(struct expert *expert, struct device_queue *queue, const float *gradients, float *scratch,
                    struct error *error);
