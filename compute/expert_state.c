#include "compute/expert_state.h"

#include "base/digest.h"
#include "base/json.h"
#include "base/text.h"
#include "compute/experts/class.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define NAME_MAX_BYTES 96
#define CHECKED_AT_ONCE 2048

// The prefixes of the tensors' names: for the weights, and then for Adam's two moments.
static const char *const PREFIXES[] = {"", "optimizer.exp_avg.", "optimizer.exp_avg_sq."};

struct slot {
    char name[NAME_MAX_BYTES];
    struct tensor shape;
    float *memory;
};

static struct slot slot_of(const struct expert *expert, size_t set, size_t index)
{
    const struct expert_spec *spec = &expert->spec;
    const struct parameter *parameter = &class_of(spec)->parameters[index];
    float *start =
        set == 0 ? expert->weights : expert->moments + (set - 1) * expert_parameter_bytes(spec) / sizeof(float);
    struct slot slot = {.shape =
                            tensor_matrix(spec_size(spec, parameter->rows), spec_size(spec, parameter->columns), NULL),
                        .memory = start + parameter_offset(spec, index)};
    slot.shape.rank = parameter->columns ? 2 : 1;
    snprintf(slot.name, sizeof slot.name, "%s%s", PREFIXES[set], parameter->name);
    return slot;
}

static size_t slot_count(const struct expert *expert)
{
    return class_of(&expert->spec)->parameter_count * (expert->moments ? COUNT_OF(PREFIXES) : 1);
}

bool expert_export(const struct expert *expert, struct device_queue *queue, struct tensor_file *file,
                   struct error *error)
{
    if (!expert_is_intact(expert, error))
        return false;
    size_t parameters = class_of(&expert->spec)->parameter_count;
    struct span kind = text_choice_at(EXPERT_KINDS, (int)expert->spec.kind);
    file->metadata =
        json_pack("{s:s, s:o, s:s%, s:o}", "format", "pt", "apiary_format", json_sprintf("%d", EXPERT_STATE_FORMAT),
                  "expert_cls", kind.data, kind.size, "steps", json_sprintf("%" PRIu64, expert->steps));
    bool has_room = true;
    for (size_t i = 0; i < slot_count(expert) && has_room; i++) {
        struct slot slot = slot_of(expert, i / parameters, i % parameters);
        size_t size = tensor_bytes(&slot.shape);
        struct block *block = block_try_allocate(size);
        has_room = block != NULL;
        if (!block)
            break;
        queue->device->ops->download(queue, block->data, slot.memory, size);
        slot.shape.data = payload_of_block(block, size);
        tensor_file_add(file, slot.name, slot.shape);
    }
    return queue->device->ops->finish(queue, error) &&
           (has_room || FAIL(error, "the host has no memory for a copy of the expert"));
}

static bool import_one(struct device_queue *queue, const struct tensor_file *file, const struct slot *slot,
                       struct error *error)
{
    const struct tensor *tensor = tensor_file_find(file, slot->name);
    if (!tensor)
        return FAIL(error, "it has no tensor %s; is it of another class of expert?", slot->name);
    if (tensor->dtype > DTYPE_FLOAT64 || !tensors_have_same_shape(tensor, &slot->shape))
        return FAIL(error, "its %s is %s, and this expert's is %s", slot->name, tensor_describe(tensor).text,
                    tensor_describe(&slot->shape).text);
    struct payload *values = tensor_decode(tensor, error);
    if (values)
        device_queue_upload_payload(queue, slot->memory, values);
    bool imported = values && queue->device->ops->finish(queue, error);
    payload_release(values);
    return imported;
}

static uint64_t number_in_metadata(const struct tensor_file *file, const char *key)
{
    return json_text_at(file->metadata, key) ? strtoull(json_text_at(file->metadata, key), NULL, 10) : 0;
}

bool expert_import(struct expert *expert, struct device_queue *queue, const struct tensor_file *file,
                   struct error *error)
{
    size_t parameters = class_of(&expert->spec)->parameter_count;
    if (number_in_metadata(file, "apiary_format") > EXPERT_STATE_FORMAT)
        return FAIL(error, "a newer Apiary wrote it");
    bool has_moments = false;
    for (size_t i = 0; i < file->tensors.count; i++)
        has_moments |= strncmp(file->tensors.items[i].name, PREFIXES[1], strlen(PREFIXES[1])) == 0;
    if (has_moments && parameters && expert->spec.optimizer.kind == OPTIMIZER_ADAM && !expert->moments &&
        !(expert->moments = device_allocate(queue->device, 2 * expert_parameter_bytes(&expert->spec), error)))
        return false;
    for (size_t i = 0; parameters && i < slot_count(expert); i++) {
        struct slot slot = slot_of(expert, i / parameters, i % parameters);
        if (!import_one(queue, file, &slot, error))
            return false;
    }
    // Adam's bias correction depends on the step count, which is therefore valid only together with its moments.
    bool starts_anew = expert->spec.optimizer.kind == OPTIMIZER_ADAM && !has_moments;
    expert->steps = starts_anew ? 0 : number_in_metadata(file, "steps");
    return true;
}

static const char *fault_in(const struct payload *floats, bool may_be_infinite)
{
    float piece[CHECKED_AT_ONCE];
    for (size_t offset = 0; offset < floats->size; offset += sizeof piece) {
        size_t size = MIN(sizeof piece, floats->size - offset);
        payload_read(floats, offset, piece, size);
        for (size_t i = 0; i < size / sizeof *piece; i++)
            if (!isfinite(piece[i]) && (isnan(piece[i]) || !may_be_infinite))
                return isnan(piece[i]) ? "a NaN" : "an infinity";
    }
    return NULL;
}

static bool is_own(const struct expert *expert, const char *name)
{
    for (size_t set = 0; set < COUNT_OF(PREFIXES); set++)
        for (size_t i = 0; i < class_of(&expert->spec)->parameter_count; i++)
            if (strncmp(name, PREFIXES[set], strlen(PREFIXES[set])) == 0 &&
                strcmp(name + strlen(PREFIXES[set]), class_of(&expert->spec)->parameters[i].name) == 0)
                return true;
    return false;
}

bool expert_state_check_values(const struct expert *expert, const struct tensor_file *file, struct error *error)
{
    for (size_t i = 0; i < file->tensors.count; i++) {
        const struct named_tensor *each = &file->tensors.items[i];
        if (each->tensor.dtype > DTYPE_FLOAT64 || (expert && !is_own(expert, each->name)))
            continue;
        // A tensor that there is no memory to decode is not damaged, and the import will report it.
        struct payload *values = tensor_decode(&each->tensor, error);
        // A finite gradient's square can overflow, which only keeps that weight still.
        const char *fault =
            values ? fault_in(values, strncmp(each->name, PREFIXES[2], strlen(PREFIXES[2])) == 0) : NULL;
        payload_release(values);
        if (fault)
            return FAIL(error, "its %.100s holds %s", each->name, fault);
    }
    return true;
}

static int by_name(const void *a, const void *b)
{
    return strcmp((*(const struct named_tensor *const *)a)->name, (*(const struct named_tensor *const *)b)->name);
}

static json_t *checksum_of_tensors(const struct tensor_file *file)
{
    const struct named_tensor **order = NEW_ARRAY(const struct named_tensor *, file->tensors.count);
    for (size_t i = 0; i < file->tensors.count; i++)
        order[i] = &file->tensors.items[i];
    qsort(order, file->tensors.count, sizeof(const struct named_tensor *), by_name);
    uint8_t digest[SHA256_BYTES] = {0};
    for (size_t i = 0; i < file->tensors.count; i++) {
        struct arena arena = {0};
        digest_sha256(digest, span_of(digest, sizeof digest), span_of_text(order[i]->name));
        digest_sha256(digest, span_of(digest, sizeof digest), payload_flatten(order[i]->tensor.data, &arena));
        arena_free(&arena);
    }
    free(order);
    char text[2 * SHA256_BYTES + 1];
    for (size_t i = 0; i < SHA256_BYTES; i++)
        snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return json_string(text);
}

void expert_state_seal(const struct tensor_file *file)
{
    json_object_set_new(file->metadata, EXPERT_STATE_CHECKSUM, checksum_of_tensors(file));
}

bool expert_state_verify(const struct tensor_file *file, struct error *error)
{
    const json_t *stated = json_object_get(file->metadata, EXPERT_STATE_CHECKSUM);
    json_t *found = stated ? checksum_of_tensors(file) : NULL;
    bool is_sound = !stated || json_equal(stated, found);
    json_decref(found);
    return is_sound || FAIL(error, "its tensors do not match its checksum");
}
