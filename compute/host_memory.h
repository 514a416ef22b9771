// Functions of `struct device_ops` that are shared by the devices that work synchronously in the host's memory.
#pragma once

#include "compute/device.h"

// This many rows amortize packing the weights; more would only need more memory.
#define HOST_BLOCK_ROWS 2048

void *host_allocate(struct device *device, size_t bytes, struct error *cause);
void host_release(struct device *device, void *memory);
void host_copy(struct device_queue *queue, void *destination, const void *source, size_t bytes);
void host_close_queue(struct device_queue *queue);
void host_accumulate(struct device_queue *queue, const struct accumulate *operation);
void host_delta(struct device_queue *queue, const struct delta *operation);
void host_pack_halves(struct device_queue *queue, const struct pack_halves *operation);
void host_flag_non_finite(struct device_queue *queue, const struct flag_non_finite *operation);
