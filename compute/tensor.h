// A tensor as peers exchange it: its dtype, shape and codec, and its elements in a payload.
#pragma once

#include "base/error.h"
#include "base/payload.h"
#include "base/units.h"
#include "compute/codec.h"

#define TENSOR_MAX_RANK 8
#define TENSOR_LIST_MAX 4

enum dtype {
    DTYPE_FLOAT32,
    DTYPE_FLOAT16,
    DTYPE_BFLOAT16,
    DTYPE_FLOAT64,
    DTYPE_INT32,
    DTYPE_INT64,
    DTYPE_BOOL,
    DTYPE_INT8,
    DTYPE_UINT8,
    DTYPE_COUNT,
};

struct tensor {
    enum dtype dtype;
    unsigned rank;
    uint32_t shape[TENSOR_MAX_RANK];
    struct payload *data; // little-endian and row-major; one reference belongs to whoever owns the tensor
    enum codec codec;     // of `data`; the type and shape are those of what it decodes to
};

// Owns its tensors' data. Zero-initialize it for an empty list.
struct tensor_list {
    struct tensor items[TENSOR_LIST_MAX];
    size_t count;
};

// The names are PyTorch's, without "torch.".
const char *dtype_name(enum dtype dtype);
bool dtype_parse(enum dtype *dtype, struct span name);
size_t dtype_bytes(enum dtype dtype);

// These two return SIZE_MAX for a shape that no machine could hold.
size_t tensor_count(const struct tensor *tensor);
// Returns the size that the tensor's data must have.
size_t tensor_bytes(const struct tensor *tensor);
// Returns a text such as "float32 [2, 3]".
struct short_text tensor_describe(const struct tensor *tensor);
bool tensors_have_same_shape(const struct tensor *a, const struct tensor *b);

// These look inside payloads, so they belong in jobs.

// Returns the elements as float32, whatever their type and codec. Returns NULL, with the cause, if they are malformed
// or do not fit.
struct payload *tensor_decode(const struct tensor *tensor, struct error *error);
// Replaces the uncompressed float32 data by its encoding. Returns false if there is no memory.
bool tensor_encode(struct tensor *tensor, enum codec codec);

size_t tensor_list_bytes(const struct tensor_list *list);
void tensor_list_clear(struct tensor_list *list);
// Returns a copy of the list that holds its own references to the data.
struct tensor_list tensor_list_share(const struct tensor_list *list);

// Takes over the caller's reference to `data`.
static inline struct tensor tensor_matrix(size_t rows, size_t columns, struct payload *data)
{
    return (struct tensor){DTYPE_FLOAT32, 2, {(uint32_t)rows, (uint32_t)columns}, data};
}
