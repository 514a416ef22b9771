#include "cli/real/model_file.h"

#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "compute/expert_state.h"
#include "compute/half.h"
#include "compute/parts.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

#define SHAPES_MAX_BYTES (16 * MIB)

bool model_file_averages(const struct tensor *tensor)
{
    return tensor->dtype <= DTYPE_BFLOAT16 && tensor_count(tensor) > 0;
}

static float *floats_of(const struct payload *values)
{
    return (float *)(void *)(values->slices->block->data + values->slices->offset);
}

static void add_shape(struct model_file *model, const struct tensor *tensor, float *values)
{
    int64_t *shape = ARENA_ARRAY(&model->arena, int64_t, tensor->rank);
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        shape[axis] = tensor->shape[axis];
    *ARRAY_APPEND(model->tensors) = (apiary_tensor){values, shape, tensor->rank};
}

// An attention mask has only 0 and minus infinity, which no weight that has overflowed does.
static bool is_mask(const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (values[i] != 0 && values[i] != -INFINITY)
            return false;
    return true;
}

// Zeros are averaged in a mask's place, so that the shapes agree with those of a peer that has read only the header.
static struct payload *zeros_like(const struct payload *values)
{
    uint8_t *bytes;
    struct payload *zeros = payload_allocate(values->size, &bytes);
    memset(bytes, 0, values->size);
    return zeros;
}

// A float32 tensor is averaged in place, in the buffer that the file was read into, unless it is misaligned there.
static bool add_tensor(struct model_file *model, const struct tensor *tensor, struct error *error)
{
    struct payload *values = tensor_decode(tensor, error);
    if (!values)
        return false;
    if ((uintptr_t)slice_span(values->slices).data % sizeof(float)) {
        payload_release(values);
        values = payload_copy_of(slice_span(tensor->data->slices));
    }
    bool is_finite = floats_are_finite(floats_of(values), tensor_count(tensor));
    bool is_kept = !is_finite && is_mask(floats_of(values), tensor_count(tensor));
    struct averaged_values *added = ARRAY_APPEND(model->values);
    *added = (struct averaged_values){is_kept ? zeros_like(values) : payload_retain(values), is_kept};
    payload_release(values);
    add_shape(model, tensor, floats_of(added->floats));
    return is_finite || is_kept || FAIL(error, "it holds a NaN or an infinity");
}

static bool add_tensors(struct model_file *model, const char *path, struct error *error)
{
    struct buffer names = {0};
    bool valid = true;
    size_t doubles = 0;
    for (size_t i = 0; valid && i < model->file.tensors.count; i++) {
        const struct named_tensor *each = &model->file.tensors.items[i];
        if (each->tensor.dtype == DTYPE_FLOAT64 && doubles++ == 0)
            log_warning("%s is kept as it is, like any float64 tensor, since averaging would round it", each->name);
        else if (model_file_averages(&each->tensor) && !each->tensor.data)
            add_shape(model, &each->tensor, NULL);
        else if (model_file_averages(&each->tensor))
            valid = add_tensor(model, &each->tensor, error);
        if (!valid)
            error_prefix(error, "%s: %s", path, each->name);
        buffer_print(&names, "%s\n", each->name);
    }
    digest_sha1(model->names_digest, buffer_span(&names));
    buffer_free(&names);
    return valid && (model->tensors.count || FAIL(error, "%s has no float32, float16 or bfloat16 values", path));
}

static bool read_tensors(struct model_file *model, const char *path, bool with_data, struct error *error)
{
    if (is_model_folder(path))
        return model_folder_read(&model->folder, &model->file, path, with_data, error);
    return (with_data ? tensor_file_read : tensor_file_read_header)(&model->file, path, error);
}

// All bytes are held, and beside them the values of 16-bit tensors as float32.
static bool check_memory(const char *path, struct error *error)
{
    struct model_file headers = {0};
    double bytes = 0;
    bool read = read_tensors(&headers, path, false, error);
    for (size_t i = 0; i < headers.file.tensors.count; i++) {
        const struct tensor *tensor = &headers.file.tensors.items[i].tensor;
        bytes += (double)tensor_bytes(tensor) * (model_file_averages(tensor) && tensor->dtype != DTYPE_FLOAT32 ? 3 : 1);
    }
    model_file_free(&headers);
    return read && (machine_check_memory("its tensors", bytes, "average its shards one at a time", error) ||
                    FAIL_WITHIN(error, "%s", path));
}

bool model_file_read(struct model_file *model, const char *path, struct error *error)
{
    return check_memory(path, error) && read_tensors(model, path, true, error) && add_tensors(model, path, error);
}

bool model_file_read_header(struct model_file *model, const char *path, struct error *error)
{
    return read_tensors(model, path, false, error) && add_tensors(model, path, error);
}

static bool add_listed_shapes(struct model_file *model, const json_t *list, struct error *error)
{
    if (json_array_size(list) == 0)
        return FAIL(error, "it must be a list of shapes, such as [[768, 3072], [3072]]");
    for (size_t i = 0; i < json_array_size(list); i++) {
        struct tensor tensor = {DTYPE_FLOAT32};
        if (!tensor_read_json_shape(&tensor, json_array_get(list, i), error))
            return FAIL_WITHIN(error, "tensor %zu", i);
        add_shape(model, &tensor, NULL);
    }
    return true;
}

bool model_file_read_shapes(struct model_file *model, const char *path, struct error *error)
{
    struct payload *contents = file_read_start(path, SHAPES_MAX_BYTES + 1, error);
    if (!contents)
        return false;
    struct buffer text = {0};
    json_error_t problem;
    if (contents->size > 0)
        buffer_append(&text, slice_span(contents->slices));
    text_decode_file(&text);
    json_t *list = json_loadb(buffer_text(&text), text.size, 0, &problem);
    bool valid = contents->size > SHAPES_MAX_BYTES ? FAIL(error, "it is over 16 MiB; give a model file as --tensors")
                 : list
                     ? add_listed_shapes(model, list, error)
                     : FAIL(error, "line %d is not JSON, as in [[768, 3072], [3072]]: %s", problem.line, problem.text);
    json_decref(list);
    buffer_free(&text);
    payload_release(contents);
    return valid || FAIL_WITHIN(error, "%s", path);
}

bool model_file_writes_folder(const char *read_path, const char *written_path)
{
    return is_model_folder(read_path) && fnmatch("*.safetensors", written_path, 0) != 0;
}

static bool write_folder(const struct model_file *model, const char *path, struct error *error)
{
    struct buffer left_out = {0};
    bool written = model_folder_write(&model->folder, &model->file, path, &left_out, error);
    if (written && left_out.size)
        log_info("subfolders and other weights are not copied: %s", buffer_text(&left_out));
    buffer_free(&left_out);
    return written;
}

bool model_file_write(struct model_file *model, const char *path, struct error *error)
{
    const struct averaged_values *next = model->values.items;
    json_object_del(model->file.metadata, EXPERT_STATE_CHECKSUM); // a checkpoint's, which no longer fits
    for (size_t i = 0; i < model->file.tensors.count; i++) {
        struct tensor *tensor = &model->file.tensors.items[i].tensor;
        const struct averaged_values *values = model_file_averages(tensor) ? next++ : NULL;
        if (!values || values->is_mask)
            continue;
        uint8_t *bytes = NULL;
        payload_release(tensor->data);
        tensor->data = tensor->dtype == DTYPE_FLOAT32 ? payload_retain(values->floats)
                                                      : payload_allocate(tensor_bytes(tensor), &bytes);
        if (bytes)
            (tensor->dtype == DTYPE_FLOAT16 ? halves_from_floats : bfloats_from_floats)(
                bytes, floats_of(values->floats), tensor_count(tensor));
    }
    return model->folder.path && model_file_writes_folder(model->folder.path, path)
               ? write_folder(model, path, error)
               : tensor_file_write(&model->file, path, error);
}

void model_file_free(struct model_file *model)
{
    for (size_t i = 0; i < model->values.count; i++)
        payload_release(model->values.items[i].floats);
    tensor_file_free(&model->file);
    model_folder_free(&model->folder);
    free(model->values.items);
    free(model->tensors.items);
    arena_free(&model->arena);
}
