// Reads and writes hivemind's Tensor message, whole or in chunks, without copying its elements.
#pragma once

#include "base/rope.h"
#include "compute/tensor.h"

// Appends the tensor as that field of a message.
void tensor_write(struct rope *message, uint32_t field, const struct tensor *tensor);
// Appends only the chunk that starts at `offset`. Returns the offset of the next chunk.
size_t tensor_write_chunk(struct rope *message, uint32_t field, const struct tensor *tensor, size_t offset,
                          size_t chunk_bytes);

// Reassembles tensors from messages and chunks. Initialize it with {.limit_bytes = ...}.
// It takes bfloat16 at 2 or 4 bytes a value. The first chunk settles `is_wide`, and the limit counts the bytes sent.
struct tensor_reader {
    size_t limit_bytes;      // for all tensors together, checked against their declared shapes
    struct tensor_list list; // the last one has no data while it is incomplete
    struct rope elements;
};

bool tensor_reader_add(struct tensor_reader *reader, const struct payload *tensor_message, struct error *error);
// Checks that the last tensor is complete.
bool tensor_reader_finish(struct tensor_reader *reader, struct error *error);
void tensor_reader_clear(struct tensor_reader *reader);
