#include "api/tensors.h"

#include "api/task.h"
#include "base/text.h"
#include "net/averaging/state/snapshot.h"
#include "net/moe/directory.h"
#include "net/moe/messages.h"
#include "net/wire/pack.h"

#include <stdlib.h>

// It travels in one message, with the list of pieces or with the first chunk.
#define METADATA_MAX_BYTES (2 * MIB)
// Shapes without values cost their caller nothing, while each part takes some memory here.
#define VALUES_MAX ((size_t)1e12)

bool caller_tensor_read_layout(struct tensor *tensor, const apiary_state_tensor *given, struct error *error)
{
    if (!given->dtype || !dtype_parse(&tensor->dtype, span_of_text(given->dtype)))
        return FAIL(error, "its dtype \"%s\" is not one that can be sent", given->dtype ? given->dtype : "");
    if (given->rank > TENSOR_MAX_RANK)
        return FAIL(error, "it has more than %d axes", TENSOR_MAX_RANK);
    if (given->rank && !given->shape)
        return FAIL(error, "its shape is NULL");
    tensor->rank = (unsigned)given->rank;
    for (size_t axis = 0; axis < given->rank; axis++) {
        if (given->shape[axis] < 0 || given->shape[axis] > UINT32_MAX)
            return FAIL(error, "the length of an axis must fit in 32 bits");
        tensor->shape[axis] = (uint32_t)given->shape[axis];
    }
    return tensor_bytes(tensor) != SIZE_MAX || FAIL(error, "it is too large");
}

static bool borrow(struct tensor *tensor, const apiary_state_tensor *given, struct error *error)
{
    if (!caller_tensor_read_layout(tensor, given, error))
        return false;
    size_t size = tensor_bytes(tensor);
    if (size && !given->data)
        return FAIL(error, "its data are NULL");
    tensor->data = payload_of_block(size ? block_borrow(given->data) : block_allocate(0), size);
    return true;
}

static struct span memory_of(const struct tensor *tensor)
{
    return tensor->data->size ? slice_span(tensor->data->slices) : (struct span){0};
}

// Returns the index of the first of the others that shares memory with the tensor, or else `count`.
static size_t find_overlap(const struct tensor *tensor, const struct tensor *others, size_t count)
{
    struct span own = memory_of(tensor);
    for (size_t i = 0; i < count; i++) {
        struct span other = memory_of(&others[i]);
        if (MAX((uintptr_t)own.data, (uintptr_t)other.data) <
            MIN((uintptr_t)own.data + own.size, (uintptr_t)other.data + other.size))
            return i;
    }
    return count;
}

static bool check_apart(const struct caller_tensors *tensors, struct error *error)
{
    for (size_t i = 0; i < tensors->count; i++) {
        size_t other = find_overlap(&tensors->items[i], tensors->items, i);
        if (other < i)
            return FAIL(error, "tensors %zu and %zu share memory; give tied weights once", other, i);
    }
    return true;
}

const void *caller_tensor_address(const struct tensor *tensor)
{
    return memory_of(tensor).data;
}

// Dense means that the axes, in some order, make a contiguous tensor.
static bool is_dense(const struct view *view)
{
    bool are_placed[VIEW_MAX_RANK] = {0};
    size_t stride = 1;
    for (unsigned placed = 0; placed < view->rank; placed++) {
        unsigned axis = 0;
        while (axis < view->rank && (are_placed[axis] || view->strides[axis] != stride))
            axis++;
        if (axis == view->rank)
            return false;
        are_placed[axis] = true;
        stride *= view->shape[axis];
    }
    return true;
}

static bool read_view(struct view *view, const struct tensor *tensor, const apiary_typed_tensor *given,
                      struct error *error)
{
    *view = (struct view){given->data, (enum element)MIN(tensor->dtype, DTYPE_FLOAT64)};
    bool is_row_major = true;
    size_t stride = 1;
    for (unsigned axis = tensor->rank; given->strides && tensor_count(tensor) && axis-- > 0;) {
        if (tensor->shape[axis] == 1)
            continue;
        is_row_major &= (size_t)given->strides[axis] == stride;
        stride *= tensor->shape[axis];
        view->shape[view->rank] = tensor->shape[axis];
        view->strides[view->rank++] = (size_t)given->strides[axis];
    }
    view->rank = is_row_major ? 0 : view->rank;
    return is_dense(view) || FAIL(error, "it is not contiguous, in any order of its axes");
}

static bool borrow_typed(struct tensor *tensor, struct view *view, const apiary_typed_tensor *given, bool has_values,
                         struct error *error)
{
    if (!caller_tensor_read_layout(tensor, &(apiary_state_tensor){given->data, given->shape, given->rank, given->dtype},
                                   error))
        return false;
    size_t size = has_values ? tensor_bytes(tensor) : 0;
    if (size && !given->data)
        return FAIL(error, "its data are NULL");
    tensor->data = payload_of_block(size ? block_borrow(given->data) : block_allocate(0), size);
    return !size || read_view(view, tensor, given, error);
}

bool caller_tensors_borrow(struct caller_tensors *tensors, const apiary_typed_tensor *given, size_t count,
                           bool has_values, struct error *error)
{
    size_t values = 0;
    *tensors = (struct caller_tensors){NEW_ARRAY(struct tensor, count + 1), count, NEW_ARRAY(struct view, count)};
    for (size_t i = 0; i < count; i++) {
        if (!borrow_typed(&tensors->items[i], &tensors->views[i], &given[i], has_values, error))
            return FAIL_WITHIN(error, "tensor %zu", i);
        values += MIN(tensor_count(&tensors->items[i]), VALUES_MAX + 1);
        if (values > VALUES_MAX)
            return FAIL(error, "there are more than %g values", (double)VALUES_MAX);
    }
    return check_apart(tensors, error) && (values > 0 || FAIL(error, "there are no values to average"));
}

struct part_traits *caller_tensors_as_floats(struct caller_tensors *tensors, struct error *error)
{
    struct part_traits *traits = NEW_ARRAY(struct part_traits, tensors->count);
    for (size_t i = 0; i < tensors->count; i++) {
        const struct view *view = &tensors->views[i];
        if (tensors->items[i].dtype > DTYPE_FLOAT64) {
            error_set(error, "tensor %zu is %s, which cannot be averaged; give it as further_state", i,
                      dtype_name(tensors->items[i].dtype));
            free(traits);
            return NULL;
        }
        if (view->element != ELEMENT_FLOAT32 || view->rank || (uintptr_t)view->data % sizeof(float))
            traits[i].view = *view;
        tensors->items[i].dtype = DTYPE_FLOAT32;
    }
    return traits;
}

static bool check_metadata(struct span metadata, struct error *error)
{
    msgpack_unpacked value;
    if (metadata.size == 0)
        return true;
    if (metadata.size > METADATA_MAX_BYTES)
        return FAIL(error, "the metadata has %zu bytes, and may have %zu; put large data into tensors", metadata.size,
                    (size_t)METADATA_MAX_BYTES);
    if (!metadata.data || !unpack_value(&value, metadata))
        return FAIL(error, "the metadata is not one msgpack value, or is nested too deeply");
    msgpack_unpacked_destroy(&value);
    return true;
}

static bool read_state(struct caller_state *state, const apiary_state *theirs, size_t most_tensors, struct error *error)
{
    apiary_state given;
    if (!options_read(&given, sizeof given, theirs, error))
        return FAIL_WITHIN(error, "the state");
    if (given.tensor_count > most_tensors)
        return FAIL(error, "the state has more than %d tensors", STATE_TENSORS_MAX);
    if (given.tensor_count && !given.tensors)
        return FAIL(error, "the state's tensors are NULL");
    *state = (struct caller_state){span_of_bytes(given.metadata),
                                   {NEW_ARRAY(struct tensor, given.tensor_count + 1), given.tensor_count}};
    for (size_t i = 0; i < given.tensor_count; i++)
        if (!borrow(&state->tensors.items[i], &given.tensors[i], error))
            return FAIL_WITHIN(error, "tensor %zu of the state", i);
    return check_metadata(state->metadata, error);
}

bool caller_state_borrow(struct caller_state *state, const apiary_state *given, const struct caller_tensors *averaged,
                         struct error *error)
{
    if (!read_state(state, given, STATE_TENSORS_MAX - MIN(averaged->count, STATE_TENSORS_MAX), error))
        return false;
    for (size_t i = 0; i < state->tensors.count; i++) {
        size_t other = find_overlap(&state->tensors.items[i], averaged->items, averaged->count);
        if (other < averaged->count)
            return FAIL(error,
                        "further tensor %zu shares memory with averaged tensor %zu, which is in the state already", i,
                        other);
    }
    return check_apart(&state->tensors, error) || FAIL_WITHIN(error, "the further state");
}

bool caller_state_copy(struct caller_state *state, const apiary_state *given, struct error *error)
{
    if (!read_state(state, given, STATE_TENSORS_MAX, error))
        return false;
    for (struct tensor *each = state->tensors.items; each < state->tensors.items + state->tensors.count; each++) {
        size_t size = each->data->size;
        struct block *copy = block_try_allocate(size);
        if (!copy)
            return FAIL(error, "there is no memory for a copy of the state");
        payload_read(each->data, 0, copy->data, size);
        payload_release(each->data);
        each->data = payload_of_block(copy, size);
    }
    return true;
}

void caller_tensors_free(struct caller_tensors *tensors)
{
    for (size_t i = 0; i < tensors->count; i++)
        payload_release(tensors->items[i].data);
    free(tensors->items);
    free(tensors->views);
}

bool caller_tensors_copy_list(struct tensor_list *list, const apiary_state_tensor *given, size_t count,
                              struct error *error)
{
    if (count > TENSOR_LIST_MAX)
        return FAIL(error, "there are %zu tensors, and the most is %d", count, TENSOR_LIST_MAX);
    for (size_t i = 0; i < count; i++) {
        struct tensor *tensor = &list->items[list->count];
        *tensor = (struct tensor){0};
        if (!borrow(tensor, &given[i], error))
            return FAIL_WITHIN(error, "tensor %zu", i);
        list->count++;
        if (!tensor_make_contiguous(tensor, error))
            return false;
    }
    return true;
}

bool caller_codec_read(const char *name, const char *given, enum codec *codec, struct error *error)
{
    int choice = CODEC_NONE;
    if (given && !text_choose(CODEC_NAMES, given, &choice, error))
        return FAIL_WITHIN(error, "%s", name);
    *codec = (enum codec)choice;
    return true;
}

// A server reads a uid as printable ASCII, so it would not know any other again.
bool caller_uid_check(const char *uid, struct error *error)
{
    char printable[EXPERT_UID_MAX_BYTES];
    text_sanitize(printable, sizeof printable, span_of_text(uid ? uid : ""));
    return (uid && strcmp(uid, printable) == 0 && expert_uid_is_valid(uid) && !strchr(uid, '/')) ||
           FAIL(error, "\"%s\" is no uid; that is a word, and then numbers after dots", printable);
}
