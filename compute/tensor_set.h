// The tensors that an averager works on, as float32 and cut into parts. They may be in the host's memory, in a
// device's, or shadows (base/block.h). Only this file and parts.c know the difference.
#pragma once

#include "compute/parts.h"

// A tensor of up to this many values is a bias, a norm's scale or a running statistic. It adds little to the traffic,
// and 256 levels can turn a small variance negative.
#define SMALL_TENSOR_VALUES 16384

struct tensor_set {
    struct tensor *tensors;
    size_t tensor_count;
    ARRAY(struct part) parts;
    size_t *first_parts;  // the index of each tensor's first part, followed by the count of parts
    size_t encoded_bytes; // of all parts
    struct part_device device;
    struct part_traits *traits; // by tensor, or NULL
};

// How the tensors are cut into parts, and how those travel.
struct part_layout {
    size_t part_bytes; // after encoding
    enum codec codec;
    // A codec for each tensor, in place of `codec`. If it is NULL, small tensors are spared the 8-bit codecs.
    const enum codec *tensor_codecs;
    bool is_blank; // only the shapes count: the parts are blank, and of the tensors' data only its absence is looked at
    const struct part_traits *traits; // for each tensor, or NULL; a gathered tensor is one part
};

// Parts that are cut finer. They refer to the set's memory.
struct part_pieces {
    struct part *items;
    size_t count;
    struct block *spare_probes; // a shadow's first piece has its probes, and the others have these
};

// How many elements of a tensor go into one part, by hivemind's rule.
size_t part_capacity(enum codec codec, size_t part_bytes);

// Each tensor's data must be one whole writable slice, which the set retains; for a view it is empty. A tensor without
// data becomes a shadow, whose probes start as zeros. The set must not move afterwards, since its parts point into it.
void tensor_set_init(struct tensor_set *set, const struct tensor *tensors, size_t count, struct part_layout layout,
                     bool on_device);
void tensor_set_free(struct tensor_set *set);
// A digest of where the parts begin and end. Peers can average only if theirs are equal.
uint64_t tensor_set_layout_hash(const struct tensor_set *set);
bool tensor_set_is_uncompressed(const struct tensor_set *set);
// The size of all tensors as float32, also where they are shadows.
size_t tensor_set_bytes(const struct tensor_set *set);
// Cuts each part into equal pieces of at least `least_bytes` after encoding, as far as it has that many.
struct part_pieces tensor_set_cut(const struct tensor_set *set, size_t least_bytes);
void part_pieces_free(struct part_pieces *pieces);
// Zeros that cost a world what as many bytes of these tensors do.
struct payload *tensor_set_filler(const struct tensor_set *set, size_t bytes);
// How many values that tensor's parts have, but for its last.
size_t tensor_set_part_values(const struct tensor_set *set, size_t index);

// The rest look inside payloads, so they belong in jobs.

// Whether the process could get memory for so many more bytes of such tensors.
bool tensor_set_has_room(const struct tensor_set *set, size_t bytes);
// Gives a copy of a run of one tensor's values, in the host's memory. NULL if memory ran out or the device failed.
struct payload *tensor_set_read(const struct tensor_set *set, size_t index, size_t first, size_t count,
                                struct device_queue *queue);
// Whether received float32 values may be written into that tensor, which they may if they are finite.
bool tensor_set_accepts(const struct tensor_set *set, size_t index, const struct payload *values);
// Overwrites a run of one tensor's values with accepted ones. False if the device failed.
bool tensor_set_write(const struct tensor_set *set, size_t index, size_t first, const struct payload *values,
                      struct device_queue *queue, struct error *error);
