// A tensor as peers exchange it: its dtype, shape and codec, and its elements in a payload.
#pragma once

#include "base/error.h"
#include "base/payload.h"
#include "base/units.h"
#include "compute/codec.h"

#define TENSOR_MAX_RANK 8
#define TENSOR_LIST_MAX 16

// The order matters: only the types up to DTYPE_FLOAT64 can be averaged and compressed.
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
    // The rest are opaque: they are carried as bytes, and never converted.
    DTYPE_INT16,
    DTYPE_UINT16,
    DTYPE_UINT32,
    DTYPE_UINT64,
    DTYPE_COMPLEX64,
    DTYPE_COMPLEX128,
    DTYPE_FLOAT8_E4M3FN,
    DTYPE_FLOAT8_E5M2,
    DTYPE_COUNT,
};

struct tensor {
    enum dtype dtype;
    unsigned rank;
    uint32_t shape[TENSOR_MAX_RANK];
    struct payload *data; // little-endian and row-major; one reference belongs to whoever owns the tensor
    enum codec codec;     // of `data`; the type and shape are those of what it decodes to
    bool is_wide;         // an uncompressed bfloat16 tensor whose `data` is float32, as hivemind sends it by default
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

// Returns the elements as float32, whatever their codec. Returns NULL, with the cause, if they are malformed, do not
// fit, or are of an opaque type.
struct payload *tensor_decode(const struct tensor *tensor, struct error *error);
// Replaces the uncompressed float32 data by its encoding. Returns false if there is no memory.
bool tensor_encode(struct tensor *tensor, enum codec codec);
// Like tensor_encode, but the receiver gets a tensor of `dtype`, which is DTYPE_FLOAT64 or before it. bfloat16 stays
// uncompressed under the two 16-bit codecs, since hivemind cannot read it there. A failure changes nothing.
bool tensor_encode_as(struct tensor *tensor, enum dtype dtype, enum codec codec);
// Replaces compressed or wide data by elements of the tensor's own type, dtype_bytes each. Other data is not touched.
// Returns false, with the cause and the tensor unchanged, if the data is malformed or there is no memory.
bool tensor_to_plain(struct tensor *tensor, struct error *error);

// Compresses a plain tensor of a floating-point type. Any other stays as it is, as does one that memory is short for.
void tensor_compress(struct tensor *tensor, enum codec codec);
// Gives a tensor without data one slice of memory, aligned for any type. Returns that for the caller to fill, or NULL.
uint8_t *tensor_allocate(struct tensor *tensor, struct error *error);
// Replaces the data by a copy in such memory. A failure changes nothing.
bool tensor_make_contiguous(struct tensor *tensor, struct error *error);
// Returns some rows of a plain tensor that has any, with a reference of their own to its data.
struct tensor tensor_rows(const struct tensor *tensor, size_t first, size_t count);

size_t tensor_list_bytes(const struct tensor_list *list);
void tensor_list_clear(struct tensor_list *list);
// Returns a copy of the list that holds its own references to the data.
struct tensor_list tensor_list_share(const struct tensor_list *list);

// Takes over the caller's reference to `data`.
static inline struct tensor tensor_matrix(size_t rows, size_t columns, struct payload *data)
{
    return (struct tensor){DTYPE_FLOAT32, 2, {(uint32_t)rows, (uint32_t)columns}, data};
}
