#include "net/wire/tensors.h"

#include "base/text.h"
#include "net/wire/fields.h"
#include "net/wire/hivemind.pb-c.h"
#include "net/wire/proto.h"

#define TENSOR_BUFFER 1

// `described` is NULL for a chunk after the first.
static void write_part(struct rope *message, uint32_t field, const struct payload *elements,
                       const struct tensor *described, size_t chunks)
{
    uint8_t description[128];
    size_t description_bytes = 0;
    if (described) {
        Pb__Tensor fields = PB__TENSOR__INIT;
        fields.n_size = described->rank;
        fields.size = (uint32_t *)described->shape;
        fields.dtype = proto_bytes(span_of_text(dtype_name(described->dtype)));
        fields.compression = described->codec;
        fields.chunks = (int32_t)chunks;
        description_bytes = pb__tensor__pack(&fields, description);
    }
    field_append_header(message, field,
                        (elements->size ? field_size(TENSOR_BUFFER, elements->size) : 0) + description_bytes);
    if (elements->size)
        field_append_header(message, TENSOR_BUFFER, elements->size);
    rope_append_payload(message, elements);
    rope_append_copy(message, span_of(description, description_bytes));
}

void tensor_write(struct rope *message, uint32_t field, const struct tensor *tensor)
{
    write_part(message, field, tensor->data, tensor, 0);
}

size_t tensor_write_chunk(struct rope *message, uint32_t field, const struct tensor *tensor, size_t offset,
                          size_t chunk_bytes)
{
    size_t size = MIN(chunk_bytes, tensor->data->size - offset);
    struct payload *chunk = payload_part(tensor->data, offset, size);
    write_part(message, field, chunk, offset == 0 ? tensor : NULL, divide_up(tensor->data->size, chunk_bytes));
    payload_release(chunk);
    return offset + size;
}

// Returns the tensor that is still incomplete, or NULL.
static struct tensor *open_tensor(struct tensor_reader *reader)
{
    struct tensor *last = reader->list.count ? &reader->list.items[reader->list.count - 1] : NULL;
    return last && !last->data ? last : NULL;
}

bool tensor_reader_finish(struct tensor_reader *reader, struct error *error)
{
    const struct tensor *tensor = open_tensor(reader);
    return !tensor || FAIL(error, "a %s tensor has %zu bytes, and only %zu came", tensor_describe(tensor).text,
                           tensor_bytes(tensor), reader->elements.size);
}

// No field says how wide bfloat16 is, but the first chunk tells: all chunks but the last have its size, so together
// they have room for 4 bytes a value only if that is the width.
static bool is_wide(const struct tensor *tensor, size_t first_chunk_bytes, int32_t chunks)
{
    size_t count = tensor_count(tensor);
    return tensor->dtype == DTYPE_BFLOAT16 && !tensor->codec && count > 0 && count != SIZE_MAX &&
           first_chunk_bytes >= divide_up(count * sizeof(float), (size_t)MAX(chunks, 1));
}

static bool begin_tensor(struct tensor_reader *reader, const Pb__Tensor *fields, size_t first_chunk_bytes,
                         struct error *error)
{
    struct tensor tensor = {.rank = (unsigned)fields->n_size};
    if (!tensor_reader_finish(reader, error))
        return false;
    if (reader->list.count == TENSOR_LIST_MAX || fields->n_size > TENSOR_MAX_RANK)
        return FAIL(error, "a message may have %d tensors of %d axes at most", TENSOR_LIST_MAX, TENSOR_MAX_RANK);
    if (!dtype_parse(&tensor.dtype, proto_span(fields->dtype))) {
        char name[32];
        text_sanitize(name, sizeof name, proto_span(fields->dtype));
        return FAIL(error, "tensors of type \"%s\" are not supported", name);
    }
    if (fields->compression >= CODEC_COUNT)
        return FAIL(error, "there is no compression %u", fields->compression);
    if (fields->compression && tensor.dtype > DTYPE_FLOAT64)
        return FAIL(error, "a tensor of %s cannot be compressed", dtype_name(tensor.dtype));
    tensor.codec = (enum codec)fields->compression;
    for (unsigned axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = fields->size[axis];
    tensor.is_wide = is_wide(&tensor, first_chunk_bytes, fields->chunks);
    if (tensor_bytes(&tensor) > reader->limit_bytes - tensor_list_bytes(&reader->list))
        return FAIL(error, "a %s tensor is over the limit of %s", tensor_describe(&tensor).text,
                    unit_format(UNIT_BYTES, (double)reader->limit_bytes).text);
    reader->list.items[reader->list.count++] = tensor;
    return true;
}

static bool add_elements(struct tensor_reader *reader, const struct payload *elements, struct error *error)
{
    struct tensor *tensor = open_tensor(reader);
    if (!tensor || (elements && elements->size > tensor_bytes(tensor) - reader->elements.size))
        return FAIL(error, "a tensor has more bytes than its shape and type allow");
    if (elements)
        rope_append_payload(&reader->elements, elements);
    if (reader->elements.size == tensor_bytes(tensor))
        tensor->data = rope_take(&reader->elements, reader->elements.size);
    return true;
}

bool tensor_reader_add(struct tensor_reader *reader, const struct payload *tensor_message, struct error *error)
{
    struct payload *elements = NULL;
    struct buffer description = {0};
    struct arena arena = {0};
    const Pb__Tensor *fields = fields_cut(tensor_message, TENSOR_BUFFER, &elements, 1, &description) >= 0
                                   ? proto_unpack(&pb__tensor__descriptor, buffer_span(&description), &arena)
                                   : NULL;
    bool added = (fields || FAIL(error, "a tensor message is malformed")) &&
                 (fields->dtype.len == 0 || begin_tensor(reader, fields, elements ? elements->size : 0, error)) &&
                 add_elements(reader, elements, error);
    arena_free(&arena);
    buffer_free(&description);
    payload_release(elements);
    return added;
}

void tensor_reader_clear(struct tensor_reader *reader)
{
    tensor_list_clear(&reader->list);
    rope_clear(&reader->elements);
}
