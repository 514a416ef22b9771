// The float32 tensors that an averager works on, cut into parts. They may be in the host's memory, in a device's, or
// shadows (base/block.h). Only this file and parts.c know the difference.
#pragma once

#include "compute/parts.h"

// A tensor of up to this many values is a bias, a norm's scale or a running statistic. It adds little to the traffic,
// and 256 levels can turn a small variance negative.
#define SMALL_TENSOR_VALUES 16384

struct tensor_set {
    struct tensor *tensors;
    size_t tensor_count;
    ARRAY(struct part) parts;
    size_t *first_parts; // the index of each tensor's first part, followed by the count of parts
    struct part_device device;
};

// How the tensors are cut into parts, and how those travel.
struct part_layout {
    size_t part_bytes; // after encoding
    enum codec codec;
    // A codec for each tensor, in place of `codec`. If it is NULL, small tensors are spared the 8-bit codecs.
    const enum codec *tensor_codecs;
};

// How many elements of a tensor go into one part, by hivemind's rule.
size_t part_capacity(enum codec codec, size_t part_bytes);

// Each tensor's data must be one whole writable slice, which the set retains. A tensor without data becomes a shadow,
// whose probes start as zeros. The set must not move afterwards, since its parts point into it.
void tensor_set_init(struct tensor_set *set, const struct tensor *tensors, size_t count, struct part_layout layout,
                     bool on_device);
void tensor_set_free(struct tensor_set *set);
// A digest of where the parts begin and end. Peers can average only if theirs are equal.
uint64_t tensor_set_layout_hash(const struct tensor_set *set);
bool tensor_set_is_uncompressed(const struct tensor_set *set);
// The size of all tensors as float32, also where they are shadows.
size_t tensor_set_bytes(const struct tensor_set *set);

// The rest look inside payloads, so they belong in jobs.

// Gives an encoded copy of one tensor in the host's memory. It has no data if memory ran out or the device failed.
struct tensor tensor_set_copy(const struct tensor_set *set, size_t index, struct device_queue *queue, enum codec codec);
// Decodes a received tensor in place, ready for tensor_set_write. False if it is malformed or not finite.
bool tensor_set_decode(const struct tensor_set *set, size_t index, struct tensor *received);
// Overwrites one tensor with what tensor_set_decode has made. False if the device failed.
bool tensor_set_write(const struct tensor_set *set, size_t index, struct device_queue *queue,
                      const struct tensor *decoded, struct error *error);
