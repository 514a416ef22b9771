// The arithmetic of averaging, on parts of float32 tensors, in a fixed order. Call it only in jobs. `queue` is NULL
// for parts in the host's memory, and else a queue of the device that holds them.
#pragma once

#include "compute/operations.h"
#include "compute/tensor.h"

struct device_queue;

// Where the jobs on a device's parts record that device's first failure. Read it only while none of them is running.
struct part_device {
    atomic_bool has_failed;
    struct error failure;
};

// A gathered part begins with this many floats, which must be finite. The rest of it may be any bits.
#define GATHERED_HEAD_VALUES 4

// What is special about the parts of one tensor.
struct part_traits {
    struct view view;     // if it has data, the values are there, in whatever type and layout
    const float *minuend; // if set, the values are these minus the view's, and cannot be written
    // On the host, or NULL. Whoever encodes some values with a lossy codec writes here what that has lost. The loss in
    // a mean is scaled up, to what this peer would have to add to its own values to make up for it.
    float *residues;
    bool is_gathered; // each part is a message on the host, and its answer is all members' messages in their order
};

// A run of one tensor's elements, which averaging changes in place.
struct part {
    size_t count;
    struct slice bytes; // borrowed: the values, or for a shadow its SHADOW_PROBES probes
    bool shadow;
    size_t tensor, first;             // the index of its tensor, and of its first element there
    struct part_device *device;       // NULL in the host's memory
    enum codec codec;                 // in which it travels
    bool is_blank;                    // it reads as zeros that it shares with others, and takes no answer
    bool is_view;                     // its values are in the traits' view, and `bytes` gives only their size
    float residue_scale;              // for a mean: its weight over this peer's. 0 stands for 1
    const struct part_traits *traits; // or NULL
    unsigned joined;                  // it stands for so many more parts after itself; see parts_join
};

static inline bool part_is_gathered(const struct part *part)
{
    return part->traits && part->traits->is_gathered;
}

static inline float *part_values(const struct part *part)
{
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every part has a block
    return (float *)(void *)(part->bytes.block->data + part->bytes.offset);
}

static inline size_t part_value_count(const struct part *part)
{
    return part->bytes.size / sizeof(float);
}

static inline size_t part_encoded_bytes(const struct part *part)
{
    return codec_bytes(part->codec, part->count, part->count);
}

// Neighbouring shadows of one tensor and one size can be joined, since they have the same probes. These three need no
// job. This one counts how many can be, from 1 up to `most`.
size_t parts_count_joinable(const struct part *parts, size_t most);
// Gives one part with the length of all. It computes on the first one's probes, and part_apply writes those of all.
struct part parts_join(const struct part *parts, size_t count);
// Gives an encoded shadow of another length with the same probes. It has no data if the tensor is no shadow.
struct tensor shadow_resize(const struct tensor *tensor, size_t count);

bool floats_are_finite(const float *values, size_t count);
// This and the functions below also return false after a device's failure.
bool parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue);
// These two copy consecutive parts of one tensor out and in. They report a failure in `error`, not in `device`.
bool parts_read(const struct part *parts, size_t count, struct device_queue *queue, void *host, struct error *error);
bool parts_write(const struct part *parts, size_t count, struct device_queue *queue, const struct payload *values,
                 struct error *error);
// Encodes the part as a tensor of one axis, in memory of its own. That has no data after a device's failure. Here and
// below, values that are too large for float16 stay uncompressed instead: each message names its own codec.
struct tensor part_encode(const struct part *part, struct device_queue *queue);
// What part_encode gives without a codec, for a part on the host that is no view, but in a borrowed block over the
// part's own values. It copies nothing, and so needs no job.
struct tensor part_borrow(const struct part *part);
// Whether a float16 tensor holds the largest half, to which stock and released peers clamp what does not fit.
bool tensor_may_be_clamped(const struct tensor *tensor);

struct contribution {
    struct tensor tensor; // without data if the member is left out; it is replaced by that member's answer
    double weight;
    bool is_own; // this entry stands for the part itself, and has no tensor until it gets its answer
    bool is_bad; // set on return if it was left out as malformed or not finite
};

// These two compute the weighted mean, summed in the order given. Neither changes the part.

// Answers each contribution with its difference to the mean, in the codec that it came in; the part's own is
// uncompressed. With a total weight of 0, every difference is 0. After a device's failure, nobody gets an answer.
void part_reduce_to_deltas(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                           size_t count);
// Answers all with the same mean, in the part's codec. It moves less memory than deltas do. False, with nothing
// changed, if a contribution is bad, the total weight is 0 or the device fails; part_reduce_to_deltas handles those,
// and gathered parts.
bool part_reduce_to_mean(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                         size_t count);

// These three are for a member that reduces a part for some others, and sends their mean on.

// Gives the unrounded mean as a part of its own on the host, whose block the caller releases. With a total weight of 0,
// all count alike. False if the device fails or a contribution is bad, which is then marked.
bool part_reduce_to_partial(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                            size_t count, struct part *partial);
// Like part_encode, but without a codec it shares the partial's block.
struct tensor part_encode_partial(const struct part *partial);
// Like part_reduce_to_deltas, with the partial's values as the mean. The list needs room for one more contribution.
void part_reduce_towards(const struct part *part, struct device_queue *queue, struct contribution *contributions,
                         size_t count, const struct part *partial);

// What a reducer has answered for one part.
struct part_answer {
    struct tensor tensor;
    bool is_mean;    // else it is the difference to the mean
    unsigned joined; // it also answers so many parts after that one
};

// Whether part_apply would take it: it has the part's size, and is finite. This runs on the host.
bool part_accepts(const struct part *part, const struct part_answer *answer);
// Moves the part that share of the way to the mean. False unless it accepts the answer. The part is then unchanged,
// except that values of a mean before the first that is not finite may have been taken.
bool part_apply(const struct part *part, struct device_queue *queue, const struct part_answer *answer, float share);
