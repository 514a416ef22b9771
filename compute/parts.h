// The arithmetic of averaging, on parts of float32 tensors, in a fixed order. Call it only in jobs. `queue` is NULL
// for parts in the host's memory, and else a queue of the device that holds them.
#pragma once

#include "compute/tensor.h"

struct device_queue;

// Where the jobs on a device's parts record that device's first failure. Read it only while none of them is running.
struct part_device {
    atomic_bool has_failed;
    struct error failure;
};

// A run of one tensor's elements, which averaging changes in place.
struct part {
    size_t count;
    struct slice bytes; // borrowed: the values, or for a shadow its SHADOW_PROBES probes
    bool shadow;
    size_t tensor, first;       // the index of its tensor, and of its first element there
    struct part_device *device; // NULL in the host's memory
};

static inline float *part_values(const struct part *part)
{
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every part has a block
    return (float *)(void *)(part->bytes.block->data + part->bytes.offset);
}

static inline size_t part_value_count(const struct part *part)
{
    return part->bytes.size / sizeof(float);
}

bool floats_are_finite(const float *values, size_t count);
// This and the functions below also return false after a device's failure.
bool parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue);
// These two copy consecutive parts of one tensor out and in. They report a failure in `error`, not in `device`.
bool parts_read(const struct part *parts, size_t count, struct device_queue *queue, void *host, struct error *error);
bool parts_write(const struct part *parts, size_t count, struct device_queue *queue, const struct payload *values,
                 struct error *error);
// Encodes the part as a tensor of one axis, in memory of its own. That has no data after a device's failure.
struct tensor part_encode(const struct part *part, struct device_queue *queue, enum codec codec);
// What part_encode gives without a codec, for a part on the host, but in a borrowed block over the part's own values.
// It copies nothing, and so needs no job.
struct tensor part_borrow(const struct part *part);
// Adds factor times the delta. False, with nothing changed, unless that is finite and of the part's size.
bool part_add(const struct part *part, struct device_queue *queue, const struct tensor *delta, float factor);

struct contribution {
    struct tensor tensor; // without data if the member is left out; it is replaced by the delta, in the same codec
    double weight;
    bool is_own; // this entry stands for the part itself, which moves by `factor` times its delta
    bool is_bad; // set on return if it was left out as malformed or not finite
};

// Computes the weighted mean, summed in the order given, and each contribution's difference to it. With a total weight
// of 0, every difference is 0. After a device's failure, all contributions but the part's own count as bad.
void part_reduce(const struct part *part, struct device_queue *queue, struct contribution *contributions, size_t count,
                 float factor);

// These two are for parts on the host, and move less memory than deltas do.
// Sets the part, and each contribution's tensor, to the weighted mean. False, with nothing changed, if a contribution
// is bad or the total weight is 0; part_reduce handles those.
bool part_reduce_to_mean(const struct part *part, struct contribution *contributions, size_t count);
// False unless the mean is finite and of the part's size. Finite values before the first that is not may have been
// taken.
bool part_replace(const struct part *part, const struct tensor *mean);
