#include "compute/safetensors.h"

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

// In the order of enum dtype.
#define TYPE_NAMES "F32|F16|BF16|F64|I32|I64|BOOL|I8|U8|I16|U16|U32|U64|C64|C128|F8_E4M3|F8_E5M2"
#define METADATA "__metadata__"
#define HEADER_MAX_BYTES (100 * MIB)

void tensor_file_add(struct tensor_file *file, const char *name, struct tensor tensor)
{
    *ARRAY_APPEND(file->tensors) = (struct named_tensor){duplicate_text(name), tensor};
}

void tensor_file_share(struct tensor_file *file, const struct named_tensor *other)
{
    if (other->tensor.data)
        payload_retain(other->tensor.data);
    *ARRAY_APPEND(file->tensors) =
        (struct named_tensor){duplicate_text(other->name), other->tensor, json_incref(other->foreign)};
}

const struct tensor *tensor_file_find(const struct tensor_file *file, const char *name)
{
    for (size_t i = 0; i < file->tensors.count; i++)
        if (strcmp(file->tensors.items[i].name, name) == 0)
            return &file->tensors.items[i].tensor;
    return NULL;
}

void tensor_file_free(struct tensor_file *file)
{
    for (size_t i = 0; i < file->tensors.count; i++) {
        free(file->tensors.items[i].name);
        json_decref(file->tensors.items[i].foreign);
        payload_release(file->tensors.items[i].tensor.data);
    }
    free(file->tensors.items);
    json_decref(file->metadata);
    *file = (struct tensor_file){0};
}

bool tensor_read_json_shape(struct tensor *tensor, const json_t *shape, struct error *error)
{
    if (json_array_size(shape) > TENSOR_MAX_RANK)
        return FAIL(error, "it has more than %d axes", TENSOR_MAX_RANK);
    tensor->rank = (unsigned)json_array_size(shape);
    bool valid = json_is_array(shape);
    for (unsigned axis = 0; axis < tensor->rank; axis++) {
        const json_t *length = json_array_get(shape, axis);
        valid &= json_is_integer(length) && json_integer_value(length) >= 0 && json_integer_value(length) <= UINT32_MAX;
        tensor->shape[axis] = (uint32_t)json_integer_value(length);
    }
    return valid || FAIL(error, "its shape is not a list of lengths");
}

// Without `contents`, the tensor gets no data.
static bool parse_tensor(struct tensor *tensor, bool *is_foreign, json_t *entry, const struct payload *contents,
                         size_t data_start, struct error *error)
{
    const char *type;
    json_t *shape;
    json_int_t first, end;
    if (json_unpack(entry, "{s:s, s:o, s:[I, I!]}", "dtype", &type, "shape", &shape, "data_offsets", &first, &end) !=
            0 ||
        !json_is_array(shape))
        return FAIL(error, "it needs a dtype, a shape and two data_offsets");
    int dtype = text_choice_index(TYPE_NAMES, type);
    *is_foreign = dtype < 0 || (dtype > DTYPE_BFLOAT16 && json_array_size(shape) > TENSOR_MAX_RANK);
    *tensor = (struct tensor){*is_foreign ? DTYPE_UINT8 : (enum dtype)dtype};
    if (*is_foreign) {
        tensor->rank = 1;
        tensor->shape[0] = (uint32_t)((uint64_t)end - (uint64_t)first);
    } else if (!tensor_read_json_shape(tensor, shape, error)) {
        return false;
    }
    if (first < 0 || end < first || (size_t)(end - first) != tensor_bytes(tensor))
        return FAIL(error, "its data_offsets do not fit %s", tensor_describe(tensor).text);
    if (!contents)
        return true;
    if ((size_t)end > contents->size - data_start)
        return FAIL(error, "the file ends before its data do, so it was probably cut short");
    tensor->data = payload_part(contents, data_start + (size_t)first, (size_t)(end - first));
    return true;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct named_tensor *)a)->name, ((const struct named_tensor *)b)->name);
}

void tensor_file_sort(struct tensor_file *file)
{
    if (file->tensors.count)
        qsort(file->tensors.items, file->tensors.count, sizeof *file->tensors.items, by_name);
}

static json_t *parse_header(const struct payload *contents, uint64_t *size, struct error *error)
{
    uint8_t front[sizeof *size + 1] = {0};
    payload_read(contents, 0, front, MIN(sizeof front, contents->size));
    memcpy(size, front, sizeof *size);
    if (front[sizeof *size] != '{' || *size > HEADER_MAX_BYTES) {
        bool is_pickle = memcmp(front, "PK", 2) == 0 || front[0] == 0x80;
        error_set(error, "this is not a safetensors file%s",
                  is_pickle ? "; it looks like one of torch.save, so export it with safetensors.torch.save_file" : "");
        return NULL;
    }
    if (*size > contents->size - sizeof *size) {
        error_set(error, "the file ends within its header, so it was probably cut short");
        return NULL;
    }
    char *text = allocate(*size + 1);
    json_error_t problem;
    payload_read(contents, sizeof *size, text, *size);
    json_t *header = json_loadb(text, *size, JSON_REJECT_DUPLICATES, &problem);
    if (!header)
        error_set(error, "its header is damaged: %s", problem.text);
    free(text);
    return header;
}

static bool parse(struct tensor_file *file, const struct payload *contents, bool with_data, struct error *error)
{
    uint64_t header_bytes;
    json_t *header = parse_header(contents, &header_bytes, error), *entry;
    *file = (struct tensor_file){.metadata = json_incref(json_object_get(header, METADATA))};
    json_object_del(header, METADATA);
    bool parsed = header != NULL;
    const char *name;
    json_object_foreach (header, name, entry) {
        struct tensor tensor;
        bool is_foreign;
        parsed = parse_tensor(&tensor, &is_foreign, entry, with_data ? contents : NULL,
                              sizeof header_bytes + header_bytes, error) ||
                 FAIL_WITHIN(error, "the tensor %.100s", name);
        if (!parsed)
            break;
        *ARRAY_APPEND(file->tensors) =
            (struct named_tensor){duplicate_text(name), tensor, is_foreign ? json_incref(entry) : NULL};
    }
    json_decref(header);
    tensor_file_sort(file);
    return parsed;
}

bool tensor_file_parse(struct tensor_file *file, const struct payload *contents, struct error *error)
{
    return parse(file, contents, true, error);
}

bool tensor_file_read_header(struct tensor_file *file, const char *path, struct error *error)
{
    *file = (struct tensor_file){0};
    struct payload *start = file_read_start(path, sizeof(uint64_t) + HEADER_MAX_BYTES, error);
    bool read = start && (parse(file, start, false, error) || FAIL_WITHIN(error, "%s", path));
    payload_release(start);
    return read;
}

bool tensor_file_read(struct tensor_file *file, const char *path, struct error *error)
{
    *file = (struct tensor_file){0};
    struct payload *contents = file_read_whole(path, error);
    bool read = contents && (tensor_file_parse(file, contents, error) || FAIL_WITHIN(error, "%s", path));
    payload_release(contents);
    return read;
}

// The widest types come first, so that each tensor is aligned in a mapped file. The caller frees the list.
static const struct named_tensor **order_by_width(const struct tensor_file *file)
{
    const struct named_tensor **order = NEW_ARRAY(const struct named_tensor *, file->tensors.count), **next = order;
    for (size_t width = dtype_bytes(DTYPE_COMPLEX128); width > 0; width /= 2)
        for (size_t i = 0; i < file->tensors.count; i++)
            if (dtype_bytes(file->tensors.items[i].tensor.dtype) == width)
                *next++ = &file->tensors.items[i];
    return order;
}

static json_t *describe(const struct named_tensor *each)
{
    if (each->foreign)
        return json_copy(each->foreign);
    struct span type = text_choice_at(TYPE_NAMES, (int)each->tensor.dtype);
    json_t *shape = json_array();
    for (unsigned axis = 0; axis < each->tensor.rank; axis++)
        json_array_append_new(shape, json_integer(each->tensor.shape[axis]));
    return json_pack("{s:s%, s:o}", "dtype", type.data, type.size, "shape", shape);
}

static void write_header(const struct tensor_file *file, const struct named_tensor **order, struct buffer *bytes)
{
    json_t *header = json_object();
    json_int_t offset = 0;
    json_object_set(header, METADATA, file->metadata);
    for (size_t i = 0; i < file->tensors.count; i++) {
        json_t *entry = describe(order[i]);
        json_int_t end = offset + (json_int_t)order[i]->tensor.data->size;
        json_object_set_new(entry, "data_offsets", json_pack("[I, I]", offset, end));
        json_object_set_new(header, order[i]->name, entry);
        offset = end;
    }
    buffer_extend(bytes, sizeof(uint64_t));
    json_append(bytes, header);
    while (bytes->size % sizeof(uint64_t)) // so that the data are aligned in a mapped file
        buffer_append_byte(bytes, ' ');
    memcpy(bytes->data, &(uint64_t){bytes->size - sizeof(uint64_t)}, sizeof(uint64_t));
    json_decref(header);
}

bool tensor_file_write(const struct tensor_file *file, const char *path, struct error *error)
{
    struct buffer header = {0};
    ARRAY(struct span) pieces = {0};
    const struct named_tensor **order = order_by_width(file);
    write_header(file, order, &header);
    *ARRAY_APPEND(pieces) = buffer_span(&header);
    for (size_t i = 0; i < file->tensors.count; i++)
        for (uint32_t slice = 0; slice < order[i]->tensor.data->slice_count; slice++)
            *ARRAY_APPEND(pieces) = slice_span(&order[i]->tensor.data->slices[slice]);
    bool written = file_replace(path, pieces.items, pieces.count, error);
    free(order);
    free(pieces.items);
    buffer_free(&header);
    return written;
}
