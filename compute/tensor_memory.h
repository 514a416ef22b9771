// The memory of one tensor: on the host, on a device, or a shadow, which has a length and probe values but no bytes
// (base/block.h). Protocol code reads and writes it as payloads, and need not know whether the bytes exist.
//
// Functions that take a queue run inside a job. The others run on the thread that owns the memory.
#pragma once

#include "base/rope.h"
#include "compute/device.h"

enum tensor_contents {
    TENSOR_CONTENTS_BYTES,
    TENSOR_CONTENTS_SHADOW,
};

// Set the first three fields and zero the rest, then allocate or adopt.
struct tensor_memory {
    size_t size;
    bool on_device;
    enum tensor_contents contents;
    struct block *block; // the host's bytes, or the shadow that was last written; else NULL
    struct device *device;
    uint8_t *device_bytes;
    bool is_borrowed;           // somebody else frees device_bytes
    struct rope partial_shadow; // the slices of a shadow that have been written so far
};

// Host memory is allocated unless a block has been adopted, and its first byte on each page is zeroed either way. A
// shadow allocates nothing. `queue` may be NULL for the host.
bool tensor_memory_allocate(struct tensor_memory *memory, struct device_queue *queue, struct error *error);
// Takes over the caller's reference to a block of the tensor's size, or to a shadow, in place of any earlier block.
void tensor_memory_adopt(struct tensor_memory *memory, struct block *block);
// Readies the memory for another tensor. Allocated bytes are kept, and a shadow is dropped.
void tensor_memory_reset(struct tensor_memory *memory);
void tensor_memory_free(struct tensor_memory *memory);

// A range of a tensor that is not on a device, without a copy. The slice has no reference of its own.
struct slice tensor_memory_slice(const struct tensor_memory *memory, size_t offset, size_t size);
// Reads a range of a tensor on a device. The caller owns `*bytes`, also after a failure.
bool tensor_memory_download(const struct tensor_memory *memory, struct device_queue *queue, size_t offset, size_t size,
                            struct payload **bytes, struct error *error);

// To receive a tensor: start, write each payload in order, upload it too if the memory is on a device, and finish.
void tensor_memory_start_writing(struct tensor_memory *memory);
// Gives the host memory that a stream may be read straight into. False if there is none.
bool tensor_memory_place(const struct tensor_memory *memory, struct slice *place);
// False if the payload, which is not empty, is a shadow and the memory is not, or the other way round.
bool tensor_memory_accepts(const struct tensor_memory *memory, const struct payload *bytes);
// `is_in_place` says that the payload was received into tensor_memory_place, and so needs no copy.
void tensor_memory_write(struct tensor_memory *memory, size_t offset, const struct payload *bytes, bool is_in_place);
bool tensor_memory_upload(const struct tensor_memory *memory, struct device_queue *queue, size_t offset,
                          const struct payload *bytes, struct error *error);
// False if the payloads do not make up one tensor.
bool tensor_memory_finish_writing(struct tensor_memory *memory, struct error *error);
