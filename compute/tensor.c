#include "compute/tensor.h"

#include "base/memory.h"
#include "base/rope.h"
#include "compute/half.h"

#include <stdio.h>

#define COUNT_MAX ((size_t)1 << 48)
#define PIECE_VALUES 2048
#define ALIGNMENT_BYTES 64

static const struct {
    const char *name;
    size_t bytes;
} DTYPES[DTYPE_COUNT] = {
    [DTYPE_FLOAT32] = {"float32", 4},
    [DTYPE_FLOAT16] = {"float16", 2},
    [DTYPE_BFLOAT16] = {"bfloat16", 2},
    [DTYPE_FLOAT64] = {"float64", 8},
    [DTYPE_INT32] = {"int32", 4},
    [DTYPE_INT64] = {"int64", 8},
    [DTYPE_BOOL] = {"bool", 1},
    [DTYPE_INT8] = {"int8", 1},
    [DTYPE_UINT8] = {"uint8", 1},
    [DTYPE_INT16] = {"int16", 2},
    [DTYPE_UINT16] = {"uint16", 2},
    [DTYPE_UINT32] = {"uint32", 4},
    [DTYPE_UINT64] = {"uint64", 8},
    [DTYPE_COMPLEX64] = {"complex64", 8},
    [DTYPE_COMPLEX128] = {"complex128", 16},
    [DTYPE_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [DTYPE_FLOAT8_E5M2] = {"float8_e5m2", 1},
};

const char *dtype_name(enum dtype dtype)
{
    return DTYPES[dtype].name;
}

bool dtype_parse(enum dtype *dtype, struct span name)
{
    for (*dtype = 0; *dtype < DTYPE_COUNT; ++*dtype)
        if (span_equal(name, span_of_text(DTYPES[*dtype].name)))
            return true;
    return false;
}

size_t dtype_bytes(enum dtype dtype)
{
    return DTYPES[dtype].bytes;
}

size_t tensor_count(const struct tensor *tensor)
{
    size_t count = 1;
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(count, tensor->shape[axis], &count) || count > COUNT_MAX)
            return SIZE_MAX;
    return count;
}

static size_t row_length(const struct tensor *tensor)
{
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
}

size_t tensor_bytes(const struct tensor *tensor)
{
    size_t count = tensor_count(tensor);
    if (count == SIZE_MAX)
        return SIZE_MAX;
    if (tensor->codec)
        return codec_bytes(tensor->codec, count, row_length(tensor));
    return count * (tensor->is_wide ? sizeof(float) : dtype_bytes(tensor->dtype));
}

struct short_text tensor_describe(const struct tensor *tensor)
{
    struct short_text description;
    size_t room = sizeof description.text,
           used = (size_t)snprintf(description.text, room, "%s [", dtype_name(tensor->dtype));
    for (unsigned axis = 0; axis < tensor->rank && used < room; axis++)
        used += (size_t)snprintf(description.text + used, room - used, axis ? ", %u" : "%u", tensor->shape[axis]);
    if (used < room)
        snprintf(description.text + used, room - used, "]");
    return description;
}

bool tensors_have_same_shape(const struct tensor *a, const struct tensor *b)
{
    return a->rank == b->rank && memcmp(a->shape, b->shape, a->rank * sizeof *a->shape) == 0;
}

#define CONVERT(type, expression)                                                                                      \
    for (size_t i = 0; i < count; i++) {                                                                               \
        type element;                                                                                                  \
        memcpy(&element, bytes + i * sizeof element, sizeof element);                                                  \
        memcpy(values + i, (expression), sizeof *values);                                                              \
    }

static void convert(float *values, const uint8_t *bytes, enum dtype dtype, size_t count)
{
    if (dtype == DTYPE_FLOAT16) {
        halves_to_floats(values, bytes, count);
    } else if (dtype == DTYPE_BFLOAT16) {
        CONVERT(uint16_t, &(uint32_t){(uint32_t)element << 16})
    } else if (dtype == DTYPE_FLOAT64) {
        CONVERT(double, &(float){(float)element})
    } else if (dtype == DTYPE_INT32) {
        CONVERT(int32_t, &(float){(float)element})
    } else if (dtype == DTYPE_INT64) {
        CONVERT(int64_t, &(float){(float)element})
    } else if (dtype == DTYPE_INT8) {
        CONVERT(int8_t, &(float){element})
    } else {
        CONVERT(uint8_t, &(float){dtype == DTYPE_BOOL ? element != 0 : element})
    }
}

struct payload *tensor_decode(const struct tensor *tensor, struct error *error)
{
    if ((tensor->dtype == DTYPE_FLOAT32 || tensor->is_wide) && !tensor->codec)
        return payload_retain(tensor->data);
    if (tensor->dtype > DTYPE_UINT8) {
        error_set(error, "a tensor of %s cannot be converted to float32", dtype_name(tensor->dtype));
        return NULL;
    }
    size_t count = tensor_count(tensor);
    struct block *block = block_try_allocate(count * sizeof(float));
    if (!block) {
        error_set(error, "there is no memory to decode %s", tensor_describe(tensor).text);
        return NULL;
    }
    struct arena arena = {0};
    struct payload *decoded = payload_of_block(block, count * sizeof(float));
    const uint8_t *bytes = payload_flatten(tensor->data, &arena).data;
    if (!tensor->codec) {
        convert((float *)(void *)block->data, bytes, tensor->dtype, count);
    } else if (!codec_decode(tensor->codec, (float *)(void *)block->data, bytes, count, row_length(tensor))) {
        error_set(error, "a compressed tensor has a malformed header");
        payload_release(decoded);
        decoded = NULL;
    }
    arena_free(&arena);
    return decoded;
}

bool tensor_encode(struct tensor *tensor, enum codec codec)
{
    if (!codec)
        return true;
    size_t count = tensor_count(tensor), size = codec_bytes(codec, count, row_length(tensor));
    struct block *block = block_try_allocate(size);
    if (!block)
        return false;
    struct arena arena = {0};
    struct span plain = payload_flatten(tensor->data, &arena);
    plain = (uintptr_t)plain.data % sizeof(float) ? arena_copy(&arena, plain) : plain;
    codec_encode(codec, block->data, (const float *)(const void *)plain.data, count, row_length(tensor));
    arena_free(&arena);
    payload_release(tensor->data);
    tensor->data = payload_of_block(block, size);
    tensor->codec = codec;
    return true;
}

static void convert_back(uint8_t *bytes, const float *values, enum dtype dtype, size_t count)
{
    if (dtype == DTYPE_FLOAT16)
        halves_from_floats(bytes, values, count);
    else if (dtype == DTYPE_BFLOAT16)
        bfloats_from_floats(bytes, values, count);
    else
        for (size_t i = 0; i < count; i++)
            memcpy(bytes + i * sizeof(double), &(double){values[i]}, sizeof(double));
}

// Returns the float32 values as elements of a floating-point type, or NULL if there is no memory.
static struct payload *elements_of(struct payload *floats, enum dtype dtype)
{
    if (dtype == DTYPE_FLOAT32)
        return payload_retain(floats);
    size_t count = floats->size / sizeof(float), element_bytes = dtype_bytes(dtype);
    struct block *block = block_try_allocate(count * element_bytes);
    if (!block)
        return NULL;
    struct rope rest = {0};
    rope_append_payload(&rest, floats);
    float piece[PIECE_VALUES];
    for (size_t done = 0; done < count; done += PIECE_VALUES) {
        size_t size = rope_peek(&rest, piece, sizeof piece);
        rope_drop(&rest, size);
        convert_back(block->data + done * element_bytes, piece, dtype, size / sizeof(float));
    }
    rope_clear(&rest);
    return payload_of_block(block, count * element_bytes);
}

// Takes over `elements`. Returns false if it is NULL.
static bool set_plain(struct tensor *tensor, struct payload *elements)
{
    if (!elements)
        return false;
    payload_release(tensor->data);
    tensor->data = elements;
    tensor->codec = CODEC_NONE;
    tensor->is_wide = false;
    return true;
}

bool tensor_encode_as(struct tensor *tensor, enum dtype dtype, enum codec codec)
{
    bool stays_plain = !codec || (dtype == DTYPE_BFLOAT16 && (codec == CODEC_FLOAT16 || codec == CODEC_MEANSTD_16BIT));
    if (!(stays_plain ? set_plain(tensor, elements_of(tensor->data, dtype)) : tensor_encode(tensor, codec)))
        return false;
    tensor->dtype = dtype;
    return true;
}

bool tensor_to_plain(struct tensor *tensor, struct error *error)
{
    if (tensor->dtype == DTYPE_FLOAT16 && tensor->codec == CODEC_FLOAT16)
        tensor->codec = CODEC_NONE; // the bytes are the same
    if (!tensor->codec && !tensor->is_wide)
        return true;
    struct payload *floats = tensor_decode(tensor, error);
    bool is_plain = floats && (set_plain(tensor, elements_of(floats, tensor->dtype)) ||
                               FAIL(error, "there is no memory to decode %s", tensor_describe(tensor).text));
    payload_release(floats);
    return is_plain;
}

void tensor_compress(struct tensor *tensor, enum codec codec)
{
    struct error ignored;
    struct tensor encoded = *tensor;
    if (!codec || tensor->dtype > DTYPE_FLOAT64 || tensor->data->size == 0 ||
        !(encoded.data = tensor_decode(tensor, &ignored)))
        return;
    encoded.dtype = DTYPE_FLOAT32;
    if (tensor_encode_as(&encoded, tensor->dtype, codec)) {
        payload_release(tensor->data);
        *tensor = encoded;
    } else {
        payload_release(encoded.data);
    }
}

uint8_t *tensor_allocate(struct tensor *tensor, struct error *error)
{
    size_t size = tensor_bytes(tensor);
    struct block *block = size == SIZE_MAX ? NULL : block_try_allocate(size + ALIGNMENT_BYTES);
    if (!block) {
        error_set(error, "there is no memory for %s", tensor_describe(tensor).text);
        return NULL;
    }
    size_t offset = -(uintptr_t)block->data % ALIGNMENT_BYTES;
    tensor->data = payload_with_slices(1, size);
    tensor->data->slices[0] = (struct slice){block, offset, size};
    return block->data + offset;
}

bool tensor_make_contiguous(struct tensor *tensor, struct error *error)
{
    struct payload *scattered = tensor->data;
    uint8_t *bytes = tensor_allocate(tensor, error);
    if (!bytes)
        return false;
    payload_read(scattered, 0, bytes, scattered->size);
    payload_release(scattered);
    return true;
}

struct tensor tensor_rows(const struct tensor *tensor, size_t first, size_t count)
{
    struct tensor rows = *tensor;
    size_t row_bytes = tensor->data->size / tensor->shape[0];
    rows.shape[0] = (uint32_t)count;
    rows.data = payload_part(tensor->data, first * row_bytes, count * row_bytes);
    return rows;
}

size_t tensor_list_bytes(const struct tensor_list *list)
{
    size_t bytes = 0;
    for (size_t i = 0; i < list->count; i++)
        bytes += tensor_bytes(&list->items[i]);
    return bytes;
}

void tensor_list_clear(struct tensor_list *list)
{
    while (list->count > 0)
        payload_release(list->items[--list->count].data);
}

struct tensor_list tensor_list_share(const struct tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        payload_retain(list->items[i].data);
    return *list;
}
