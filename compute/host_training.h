// The operations of outer optimizers in the host's memory, for `struct device_ops`. They ignore the queue.
#pragma once

#include "compute/device.h"

void host_convert(struct device_queue *queue, const struct convert *operation);
void host_combine(struct device_queue *queue, const struct combine *operation);
void host_top_k(struct device_queue *queue, const struct top_k *operation);
void host_scatter(struct device_queue *queue, const struct scatter *operation);
